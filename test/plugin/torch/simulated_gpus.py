"""CUDA tensors on two simulated GPUs. test_torch_programs.py runs these with the driver preloaded.

PyTorch's kernels do not run there, so tensors are computed on the CPU and copied.
"""

import contextlib
import ctypes
import os
import signal
import time
from datetime import timedelta

import hcclx
import pytest
import torch
import torch.distributed as dist

DRIVER = ctypes.CDLL("libcuda.so.1")
shrinks = pytest.mark.skipif(torch.__version__ < "2.10", reason="this PyTorch has no shrink_group")


def values(rank):
    return torch.arange(20_001.0) % 53 + 7**rank


def check_sum(device, members, own, group=None):
    tensor = values(own).to(device)
    dist.all_reduce(tensor, group=group)
    assert torch.equal(tensor.cpu(), sum(values(member) for member in members))


def gpus_with_a_context():
    flags, active = ctypes.c_uint(), ctypes.c_int()
    found = []
    for gpu in range(2):
        assert (
            DRIVER.cuDevicePrimaryCtxGetState(gpu, ctypes.byref(flags), ctypes.byref(active)) == 0
        )
        found += [gpu] * active.value
    return found


@contextlib.contextmanager
def held(*streams):
    """They run nothing meanwhile, as if behind a long kernel."""
    for stream in streams:
        DRIVER.SimulatedHoldStream(ctypes.c_void_p(stream.cuda_stream), True)
    yield
    for stream in streams:
        DRIVER.SimulatedHoldStream(ctypes.c_void_p(stream.cuda_stream), False)


@pytest.fixture(autouse=True)
def on_gpus(monkeypatch):
    monkeypatch.setenv("HCCLX_DEVICE", "cuda")


@pytest.fixture
def store(tmp_path):
    return lambda: dist.FileStore(str(tmp_path / "store"), -1)


@pytest.fixture
def init(store):
    def join(rank, size, backend="hccl", **options):
        options |= {"rank": rank, "world_size": size, "timeout": timedelta(seconds=20)}
        dist.init_process_group(backend, store=store(), **options)

    return join


@pytest.mark.parametrize("choice", ["device_id", "set_device", "LOCAL_RANK", "nothing"])
def test_a_rank_makes_a_context_only_on_its_own_gpu(processes, init, choice):
    @processes(2)
    def _(rank):
        gpu = rank if choice == "nothing" else 1 - rank
        options = {"device_id": torch.device("cuda", gpu)} if choice == "device_id" else {}
        if choice == "set_device":
            torch.cuda.set_device(gpu)
        if choice == "LOCAL_RANK":
            os.environ["LOCAL_RANK"] = str(gpu)
        init(rank, 2, **options)
        torch.cuda.set_device(gpu)
        # As in DDP, threads of the backend's own run the call and complete its future.
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            tensor = values(rank).cuda()
            with held(stream):
                future = dist.all_reduce(tensor, async_op=True).get_future()
        [result] = future.then(lambda done: done.value()).wait()
        assert torch.equal(result.cpu(), values(0) + values(1))
        dist.destroy_process_group()
        assert gpus_with_a_context() == [gpu]


def test_a_device_id_is_enough(processes, init):
    @processes(2)
    def _(rank):
        hcclx.load_operators()
        init(rank, 2, device_id=torch.device("cuda", 1))
        check_sum("cuda:1", range(2), rank)
        dist.destroy_process_group()
        assert gpus_with_a_context() == [1]


def test_tensors_on_another_gpu_work_with_a_warning(ranks, capfd):
    @ranks(2)
    def _(rank):
        for _ in range(2):
            check_sum(f"cuda:{1 - rank}", range(2), rank)

    assert capfd.readouterr().err.count("is slower; pass device_id") == 2


def test_a_mesh_of_two_dimensions_with_a_bound_device(processes, init):
    @processes(4)
    def _(rank):
        device = torch.device("cuda", rank % 2)
        torch.cuda.set_device(device)
        init(rank, 4, device_id=device)
        mesh = dist.init_device_mesh("cuda", (2, 2))
        check_sum(device, [rank % 2, rank % 2 + 2], rank, mesh.get_group(0))
        check_sum(device, [rank & 2, rank & 2 | 1], rank, mesh.get_group(1))
        halves = [[0, 3], [1, 2]]
        check_sum(device, halves[rank in (1, 2)], rank, dist.split_group(split_ranks=halves))
        dist.destroy_process_group()


def test_no_step_waits_behind_a_stream_of_the_program(ranks):
    @ranks(2)
    def _(rank):
        torch.cuda.set_device(rank)
        gathered = [values(9).cuda(), values(9).cuda()]  # A list takes a copy for each tensor.
        with held(*(torch.cuda.Stream(priority=p) for p in (0, -1, -100) for _ in range(32))):
            dist.all_gather(gathered, values(rank).cuda())
        assert all(torch.equal(gathered[peer].cpu(), values(peer)) for peer in range(2))


def test_a_call_in_flight_leaves_the_capture_of_a_graph_alone(ranks):
    @ranks(2)
    def _(rank):
        torch.cuda.set_device(rank)
        tensor, gathered = values(rank).cuda(), [values(9).cuda(), values(9).cuda()]
        stream, captured = torch.cuda.Stream(), ctypes.c_void_p(torch.cuda.Stream().cuda_stream)
        with held(stream), torch.cuda.stream(stream):
            work = dist.all_gather(gathered, tensor, async_op=True)
            future = work.get_future()
            assert DRIVER.cuStreamBeginCapture_v2(captured, 0) == 0
        deadline = time.monotonic() + 60
        while not future.done() and time.monotonic() < deadline:
            time.sleep(0.001)
        assert DRIVER.cuStreamEndCapture(captured, ctypes.byref(ctypes.c_void_p())) == 0
        work.wait()
        assert all(torch.equal(gathered[peer].cpu(), values(peer)) for peer in range(2))


@shrinks
@pytest.mark.parametrize(
    ("backend", "bound"),
    [("hccl", False), ("hccl", True), ("cuda:hccl", False), ("cpu:gloo,cuda:hccl", True)],
)
def test_a_group_keeps_its_devices_as_it_shrinks_and_grows(
    processes, init, store, event, backend, bound
):
    shrunk = event()

    @processes(5, killed=[0, 1])
    def _(process):
        device = torch.device("cuda", process % 2)
        torch.cuda.set_device(device)

        def check(members):
            assert dist.group.WORLD.bound_device_id == (device if bound else None)
            for kind in [device] if backend == "cuda:hccl" else [device, "cpu"]:
                check_sum(kind, members, process)

        if process == 4:
            assert shrunk.wait(60)
            hcclx.join(store())
        else:
            init(process, 4, backend, device_id=device if bound else None)
            for lost in range(2):
                check(range(lost, 4))
                store().set(f"checked/{lost}/{process}", "")
                if process == lost:
                    store().wait([f"checked/{lost}/{peer}" for peer in range(lost, 4)])
                    os.kill(os.getpid(), signal.SIGKILL)
                hcclx.shrink()
            shrunk.set()
            deadline = time.monotonic() + 60
            while not hcclx.grow(store()):
                assert time.monotonic() < deadline
                time.sleep(0.01)
        check([2, 3, 4])
        if "gloo" not in backend:  # 2.11's crashes when it splits a process's second default group.
            mesh = dist.init_device_mesh("cuda", (3, 1))
            check_sum(device, [process], process, mesh.get_group(1))
        dist.destroy_process_group()
