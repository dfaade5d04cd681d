"""FOLDER JOBS: runs jobs of two ranks that end with work in flight, and with no destroy."""

import atexit
import gc
import os
import sys
import threading
import time

import torch
import torch.distributed as dist


def rank_main(rank, job):
    dist.init_process_group("hccl", f"file://{sys.argv[1]}/{job}", rank=rank, world_size=2)
    if job == 0:  # The program's own exit handlers still have the group.
        atexit.register(lambda: print("barrier", dist.barrier(), flush=True))
        return
    if job == 1:  # These never end.
        dist.irecv(torch.ones(1), 1 - rank).get_future().then(lambda future: time.sleep(0.1))
        threading.Thread(target=dist.irecv(torch.ones(1), tag=1).wait, daemon=True).start()
    work = dist.all_reduce(torch.ones(100 ** (job % 4)), async_op=True)
    work.get_future().then(lambda future: future.value()[0] * 2)


def main():
    gc.freeze()  # Spares each rank the collection of all that `import torch` made.
    for job in range(int(sys.argv[2])):
        children = []
        for rank in range(2):
            children.append(os.fork())
            if children[-1] == 0:
                return rank_main(rank, job)
        statuses = [os.waitpid(child, 0)[1] for child in children]
        assert statuses == [0, 0], (job, statuses)


main()
