"""FOLDER HOW: rank 0 ends with a collective and a send in flight, which rank 1 has not begun."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def main(folder, how):
    child = os.fork()
    rank = 1 if child else 0
    dist.init_process_group("hccl", f"file://{folder}/store", timedelta(hours=1), 2, rank)
    values = torch.arange(100_000)
    total, sent = values + rank, values * (1 - rank)
    dist.barrier()
    if rank == 0:
        dist.all_reduce(total, async_op=True)
        dist.isend(sent, 1)
        if how == "exception":
            raise ZeroDivisionError
        if how == "ctrl_c":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.SIGINT)
        return
    if how == "return":
        time.sleep(3)  # Longer than work has in a program that is failing.
        dist.all_reduce(total)
        dist.recv(sent, 0)
        assert torch.equal(total, 2 * values + 1)
        assert torch.equal(sent, values)
    print("rank 0 ended with", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


main(*sys.argv[1:])
