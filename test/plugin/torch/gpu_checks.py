"""Under torchrun with two ranks and HCCLX_DEVICE=cuda: checks tensors on the device in argv[1]."""

import contextlib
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


def check_order_and_lifetime(rank):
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


def check_training(rank):
    model = train.replicated(train.make_model().to(DEVICE))
    model.register_comm_hook(None, fp16_compress_hook)
    losses = train.train(model, rank, 2)
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    torch.testing.assert_close(losses, train.train(train.make_model()), rtol=0.02, atol=0)


if __name__ == "__main__":
    dist.init_process_group("hccl")
    for check in (check_collectives, check_order_and_lifetime, check_training):
        check(dist.get_rank())
    dist.destroy_process_group()
    print("all passed")
