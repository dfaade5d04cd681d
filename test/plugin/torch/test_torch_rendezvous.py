"""How ranks meet in a store that outlives their groups and their processes."""

import ctypes
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import hcclx
import pytest
import torch
import torch.distributed as dist

LONG = 60
lists_keys = pytest.mark.skipif(
    not hasattr(dist.Store, "list_keys"), reason="this PyTorch cannot list a store's keys"
)


def check_job(store, rank, size, salt=0):
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=LONG)}
    dist.init_process_group("cpu:hccl", store=store, **options)
    tensor = torch.arange(4) + 10**rank + salt
    dist.all_reduce(tensor)
    assert torch.equal(tensor, sum(torch.arange(4) + 10**peer + salt for peer in range(size)))
    dist.destroy_process_group()


def keys(path, word):
    return [key for key in dist.FileStore(path, -1).list_keys() if word in key]


def wait_for_key(path, word):
    deadline = time.monotonic() + LONG
    while not keys(path, word):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@lists_keys
def test_a_store_serves_one_job_after_another_and_keeps_no_key(processes, tmp_path):
    path = str(tmp_path / "store")

    @processes(2)
    def _(rank):
        for job in range(4):
            check_job(dist.FileStore(path, -1), rank, 2, job)

    assert keys(path, "hcclx") == []


@lists_keys
@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize(("started", "last_key"), [([1], "arrival"), ([0, 1], "response")])
def test_the_keys_of_a_killed_attempt_do_no_harm(processes, tmp_path, started, last_key, late):
    path = str(tmp_path / "store")

    def die_at_key():
        wait_for_key(path, last_key)
        os.kill(os.getpid(), signal.SIGKILL)

    @processes(3, killed=started)
    def _(rank):
        if rank in started:
            threading.Thread(target=die_at_key).start()
            check_job(dist.FileStore(path, -1), rank, 3)

    assert keys(path, last_key)

    @processes(3)
    def _(rank):
        time.sleep(0.5 * (rank == late))  # The others then see the stale keys first.
        check_job(dist.FileStore(path, -1), rank, 3)


def test_a_stale_key_does_not_hide_an_absent_rank(processes, tmp_path):
    path = str(tmp_path / "store")

    def join(rank):
        store = dist.FileStore(path, -1)
        dist.init_process_group("hccl", None, timedelta(seconds=1), 2, rank, store)

    @processes(1)
    def _(_):
        with pytest.raises(RuntimeError, match=r"(?i)timeout"):
            join(1)

    @processes(1)
    def _(_):
        with pytest.raises(dist.DistBackendError, match=r"ranks \[1\] did not join"):
            join(0)


def test_the_device_is_the_selected_gpu_or_else_that_of_local_rank(processes):
    @processes(2)
    def _(rank):
        torch.cuda.is_initialized, torch.cuda.current_device = lambda: True, lambda: [3, 0][rank]
        os.environ["LOCAL_RANK"] = "1"
        hcclx.empty(1)
        runtime = ctypes.CDLL(str(Path(hcclx.__file__).parent / "lib64" / "libhcomm.so"))
        device = ctypes.c_int32(-1)
        assert runtime.aclrtGetDevice(ctypes.byref(device)) == 0
        assert device.value == [3, 1][rank]
