"""DDP over UCX, through the loss of a rank."""

import copy
import os
import signal

import hcclx
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def gradient(model, rank):
    generator = torch.Generator().manual_seed(rank)
    model.zero_grad()
    model(torch.randn(4, 700, generator=generator)).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def check_step(rank, members):
    torch.manual_seed(0)
    alone = torch.nn.Linear(700, 701)  # Several tiles.
    mean = sum(gradient(alone, member) for member in members) / len(members)
    torch.testing.assert_close(gradient(DistributedDataParallel(copy.deepcopy(alone)), rank), mean)


@pytest.mark.usefixtures("ucx")
@pytest.mark.parametrize("layers", ["tcp", "sm"])
def test_ddp_trains_and_shrinks(ranks, event, layers):
    if torch.__version__ < "2.10":
        pytest.skip("this PyTorch cannot shrink a group")
    ready = [event() for _ in range(3)]

    @ranks(3, env={"HCCLX_TRANSPORT": "ucx", "UCX_TLS": layers}, killed=[1])
    def _(rank):
        check_step(rank, [0, 1, 2])
        with open("/proc/self/maps") as maps:
            assert "libucp" in maps.read()
        ready[rank].set()
        if rank == 1:
            assert all(flag.wait(60) for flag in ready)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match=r"rank 1 \(.*\) (has exited or )?died"):
            dist.all_reduce(torch.ones(500_000))
        hcclx.shrink()
        check_step(rank, [0, 2])
