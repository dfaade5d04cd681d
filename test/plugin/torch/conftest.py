"""Ranks are forks of the test process, so that PyTorch is imported once."""

import contextlib
import multiprocessing
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

_BUILD = Path(os.environ.get("HCCLX_BUILD_DIR", Path(__file__).parents[3] / "build")).resolve()
# Without a built copy, the tests use the installed package.
if (_BUILD / "python").is_dir():
    sys.path.insert(0, str(_BUILD / "python"))

import hcclx  # noqa: E402
import torch  # noqa: E402
import torch._dynamo  # noqa: E402  DDP would import it in every rank.
import torch.distributed as dist  # noqa: E402

hcclx.register()
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

_FORK = multiprocessing.get_context("fork")
_LIMIT = 180


@pytest.fixture(scope="session")
def python_env():
    """The variables with which a new interpreter finds the package under test."""
    return {"PYTHONPATH": Path(hcclx.__file__).parents[1], "OMP_NUM_THREADS": 1}


@pytest.fixture
def event():
    """event() is a flag that ranks share, to order their steps without the backend."""
    return _FORK.Event


@pytest.fixture
def processes(tmp_path):
    """@processes(n) runs the function at once in n processes, as function(rank)."""

    def rank_main(body, rank):
        try:
            body(rank)
        except BaseException:
            (tmp_path / f"failure{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
            os._exit(1)

    def run(body, size, killed):
        children = [_FORK.Process(target=rank_main, args=(body, rank)) for rank in range(size)]
        with contextlib.ExitStack() as cleanup:
            for child in children:
                child.start()
                cleanup.callback(child.kill)
            deadline = time.monotonic() + _LIMIT
            for child in children:
                child.join(max(deadline - time.monotonic(), 0))
            statuses = [child.exitcode for child in children]
        if failures := sorted(tmp_path.glob("failure*"), key=os.path.getmtime):
            pytest.fail("\n".join(path.read_text() for path in failures), pytrace=False)
        assert statuses == [-9 if rank in killed else 0 for rank in range(size)]

    return lambda size, killed=(): lambda body: run(body, size, killed)


@pytest.fixture
def ranks(processes, tmp_path):
    """@ranks(n) is @processes(n) within a process group."""

    def decorator(size, env=None, killed=(), **options):
        options = {"backend": "hccl", "timeout": timedelta(seconds=60)} | options

        def in_group(body, rank):
            os.environ.update(env or {})
            store = dist.FileStore(str(tmp_path / "store"), -1)
            dist.init_process_group(store=store, rank=rank, world_size=size, **options)
            body(rank)
            if dist.is_initialized():
                dist.destroy_process_group()

        return lambda body: processes(size, killed)(lambda rank: in_group(body, rank))

    return decorator
