"""Many groups in one process, and new processes that join a job."""

import contextlib
import importlib.util
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import time
from datetime import timedelta

import hcclx
import pytest
import torch
import torch.distributed as dist

LONG = 120
shrinks = pytest.mark.skipif(torch.__version__ < "2.10", reason="this PyTorch has no shrink_group")


def check_sum(members, own, group=None):
    tensor = torch.arange(5) + 10**own
    dist.all_reduce(tensor, group=group)
    assert torch.equal(tensor, sum(torch.arange(5) + 10**member for member in members))


@pytest.mark.parametrize("transport", ["dma", "tcp"])
def test_a_thousand_groups_fit_under_1024_descriptors(processes, monkeypatch, transport):
    monkeypatch.setenv("HCCLX_TRANSPORT", transport)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = store.port

    @processes(2)
    def _(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("hccl", store=store, rank=rank, world_size=2)
        check_sum(range(2), rank)
        before = len(os.listdir("/proc/self/fd"))
        groups = [dist.new_group() for _ in range(1000)]
        for group in groups * 2:
            check_sum(range(2), rank, group)
        assert len(os.listdir("/proc/self/fd")) <= before + (8 if transport == "dma" else 600)
        deadline = time.monotonic() + LONG
        while len(os.listdir("/proc/self/task")) > 32:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        dist.destroy_process_group()


@shrinks
def test_new_processes_take_the_place_of_rank_zero(processes, event, tmp_path):
    started, withdrawn = event(), event()

    @processes(5, killed=[0])
    def _(process):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        if process >= 3:
            assert started.wait(LONG)
            if process == 3:
                with pytest.raises(dist.DistBackendError, match="no rank 0 called"):
                    hcclx.join(store, timedelta(milliseconds=10))
                withdrawn.set()
            hcclx.join(store)
        else:
            options = {"rank": process, "world_size": 3, "timeout": timedelta(seconds=77)}
            dist.init_process_group("cpu:hccl", store=store, **options)
            assert not hcclx.grow(store)
            with pytest.raises(ValueError, match="exists already"):
                hcclx.join(store)
            dist.barrier()
            if process == 0:
                started.set()
                assert withdrawn.wait(LONG)
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(dist.DistBackendError, match="died"):
                dist.barrier()
            hcclx.shrink()
        while dist.get_world_size() < 4:
            hcclx.grow(store, timedelta(seconds=LONG))

        order = [None] * 4
        dist.all_gather_object(order, process)
        assert order[:2] == [1, 2] and order[dist.get_rank()] == process
        assert dist.get_backend() == "cpu:hccl"
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert hcclx.extension().settings_of(backend) == (timedelta(seconds=77), True)
        check_sum(order, process)
        group = dist.new_group([1, 3])
        if dist.get_rank() in (1, 3):
            check_sum(order[1::2], process, group)
        # The order of a sum is the same on old and new ranks.
        total = torch.randn(5000, generator=torch.Generator().manual_seed(process))
        dist.all_reduce(total)
        totals = [torch.empty(5000) for _ in order]
        dist.all_gather(totals, total)
        assert all(torch.equal(total, other) for other in totals)
        dist.destroy_process_group()


class ExampleJob:
    """Runs examples/replace_rank.py in forks of this process, each with a log of its own."""

    def __init__(self, source_dir, folder, steps):
        spec = importlib.util.spec_from_file_location("x", source_dir / "examples/replace_rank.py")
        self.example = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.example)
        self.folder, self.steps, self.processes = folder, steps, []

    def start(self, *flags, **env):
        def run():
            os.environ.update(env, TORCH_FR_DUMP_TEMP_FILE=str(self.folder / "flight_recorder_"))
            sys.stdout = sys.stderr = (self.folder / f"{os.getpid()}.log").open("w", buffering=1)
            sys.argv = ["x", str(self.folder / "store"), f"--steps={self.steps}", *flags]
            self.example.main()

        self.processes.append(multiprocessing.get_context("fork").Process(target=run))
        self.processes[-1].start()

    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("*.log"))

    def reports(self):
        found = re.findall(r"rank \d+ of (\d+) \(pid (\d+)\): step (\d+), loss (.*)\n", self.logs())
        return [(int(size), int(pid), int(step), float(loss)) for size, pid, step, loss in found]

    def await_training(self, living):
        """Until these processes, and no others, have made a new step together."""
        deadline, known = time.monotonic() + LONG, set(self.reports())
        while not {(len(living), process.pid) for process in living} <= {
            report[:2] for report in set(self.reports()) - known
        }:
            assert all(process.exitcode is None for process in living), self.logs()
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.05)

    def check_losses(self):
        """Against one process that trains on whole batches."""
        reports, expected = self.reports(), {}
        model, optimizer = self.example.make_model()
        for step in range(max(step for _, _, step, _ in reports)):
            optimizer.zero_grad()
            self.example.loss_of(model, step).backward()
            optimizer.step()
            expected[step + 1] = self.example.loss_of(model, 0).item()
        for _, _, step, loss in reports:
            assert loss == pytest.approx(expected[step], abs=1e-8)


@pytest.fixture
def example(source_dir, tmp_path):
    with contextlib.ExitStack() as cleanup:

        def start(size, steps):
            job = ExampleJob(source_dir, tmp_path, steps)
            cleanup.callback(lambda: [process.kill() for process in job.processes])
            for rank in range(size):
                job.start(RANK=str(rank), WORLD_SIZE=str(size))
            return job

        yield start


def test_the_example_finishes(example):
    job = example(2, steps=20)
    for process in job.processes:
        process.join(LONG)
        assert process.exitcode == 0, job.logs()
    assert sorted(step for _, _, step, _ in job.reports()) == [10, 10, 20, 20]
    job.check_losses()


@shrinks
@pytest.mark.parametrize("rounds", [2, 25])
def test_the_example_survives_random_kills(example, pytestconfig, rounds):
    if rounds > 2 and not pytestconfig.getoption("slow"):
        pytest.skip("takes minutes; run it with --slow")
    choose = random.Random(int(os.environ.get("SOAK_SEED", "0")))
    job = example(3, steps=10**9)
    living = list(job.processes)
    job.await_training(living)
    for _ in range(rounds):
        # Some kills come while the last one's replacement joins. One rank always has the weights.
        victims = choose.sample(living, choose.randint(1, 2))
        for victim in victims:
            time.sleep(choose.uniform(0, 0.15))
            victim.kill()
            living.remove(victim)
            job.start("--join", "--steps=1")
            living.append(job.processes[-1])
        job.await_training(living)
    for process in living:
        process.kill()
    print(f"{len(job.processes) - 3} kills in {max(step for _, _, step, _ in job.reports())} steps")
    job.check_losses()
