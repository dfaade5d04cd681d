"""Under torchrun and HCCLX_DEVICE=cuda: gpu_checks.py cuda|cpu CHECK...

The check of the mesh takes four ranks, and the others two.
"""

import contextlib
import os
import sys

import hcclx
import torch
import torch.distributed as dist
import train
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

DEVICE = torch.device(sys.argv[1])
COUNT = 300_001


def values(rank, dtype=torch.float32, count=COUNT):
    return (torch.arange(count, device=DEVICE) % 53 + 7 * rank).to(dtype)


def check_collectives(rank):
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
        tensor = values(rank, dtype)
        dist.all_reduce(tensor)
        assert torch.equal(tensor, values(0, dtype) + values(1, dtype)), dtype
    strided = values(rank, count=2 * COUNT)[::2]
    dist.all_reduce(strided, dist.ReduceOp.AVG)
    assert torch.equal(strided, values(0.5, count=2 * COUNT)[::2])

    gathered = [values(9), values(9)]
    dist.all_gather(gathered, values(rank))
    assert all(torch.equal(gathered[peer], values(peer)) for peer in range(2))
    part = values(9)
    dist.reduce_scatter(part, [values(rank), values(rank + 2)])
    assert torch.equal(part, values(2 * rank) + values(2 * rank + 1))

    message = values(rank)
    (dist.send if rank == 0 else dist.recv)(message, 1 - rank)
    assert torch.equal(message, values(0))

    shared = hcclx.empty(COUNT, torch.float32).copy_(values(rank))
    dist.all_reduce(shared)
    assert torch.equal(shared, (values(0) + values(1)).cpu())
    dist.barrier()


def check_order(rank):
    """Inputs are late on a side stream, and nothing but the operation keeps them alive."""
    on_gpu = DEVICE.type == "cuda"
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
        pending = []
        for turn in range(8):
            tensor = torch.zeros(COUNT, device=DEVICE)
            if on_gpu:
                torch.cuda._sleep(20_000_000)
            tensor += values(rank + turn)
            output = torch.empty(2 * COUNT, device=DEVICE)
            pending.append((output, dist.all_gather_into_tensor(output, tensor, async_op=True)))
            del tensor
            torch.full((COUNT,), -1.0, device=DEVICE)
            if on_gpu and turn % 4 == 3:
                torch.cuda.empty_cache()
        for turn, (output, work) in enumerate(pending):
            work.wait()
            assert torch.equal(output, torch.cat([values(turn), values(turn + 1)])), turn


def check_capture(rank):
    """A message arrives, and the backend's threads copy it, while rank 1 captures a graph."""
    if DEVICE.type != "cuda":
        return print("only a GPU captures graphs")
    store = dist.distributed_c10d._get_default_store()
    message, doubled = values(rank, count=2 * COUNT)[::2], values(rank)
    if rank == 0:
        store.wait(["capturing"])
        dist.send(message, 1)
        return store.set("sent", "")
    work, graph = dist.irecv(message, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled *= 2
        store.set("capturing", "")
        store.wait(["sent"])
    graph.replay()
    work.wait()
    assert torch.equal(message, values(0, count=2 * COUNT)[::2])
    assert torch.equal(doubled, 2 * values(rank))


def check_losses(model, rank, tolerance):
    """The reference is one process that trains on the whole batch, on the CPU."""
    losses = train.train(model, rank, dist.get_world_size())
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    torch.testing.assert_close(losses, train.train(train.make_model()), rtol=tolerance, atol=0)


def check_ddp(rank):
    model = train.replicated(train.make_model().to(DEVICE))
    model.register_comm_hook(None, fp16_compress_hook)
    check_losses(model, rank, 0.02)


def check_fsdp2(rank):
    check_losses(train.sharded(train.make_model().to(DEVICE)), rank, 0.002)


def check_mesh(rank):
    mesh = dist.init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    for dimension, peer in enumerate((rank ^ 2, rank ^ 1)):
        tensor = values(rank)
        dist.all_reduce(tensor, group=mesh.get_group(dimension))
        assert torch.equal(tensor, values(rank) + values(peer))
    check_losses(train.sharded(train.make_model().to(DEVICE), mesh), rank, 0.002)


if __name__ == "__main__":
    gpu = None
    if DEVICE.type == "cuda":
        gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(gpu)
    dist.init_process_group("hccl", device_id=gpu)
    for name in sys.argv[2:]:
        globals()[f"check_{name}"](dist.get_rank())
        print(f"{name} passed")
    dist.destroy_process_group()
