"""A DDP job that goes on when it loses a rank, and takes a replacement whenever one comes.

    hcclx run -n 3 --keep-going -- python replace_rank.py /tmp/job.store &
    kill -9 PID                                     # of any rank
    python replace_rank.py /tmp/job.store --join

The ranks share each step's batch, so the result does not depend on how many they are.
"""

import argparse
import copy
import os
import sys
from typing import Any

import hcclx
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

BATCH = 64


def make_model() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    model = torch.nn.Sequential(*layers).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def loss_of(model: torch.nn.Module, step: int, share: slice = slice(None)) -> torch.Tensor:
    """The part of the loss of a step's batch that comes from some of its samples."""
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(BATCH, 16, generator=generator, dtype=torch.double)[share]
    errors: torch.Tensor = model(inputs) - inputs.sum(1, keepdim=True).sin()
    return errors.square().sum() / BATCH


def adopt_latest(state: dict[str, Any]) -> None:
    """A failed step may have ended on some ranks, and a new rank has none. The furthest sends."""
    latest = torch.tensor(state["step"] * dist.get_world_size() + dist.get_rank())
    dist.all_reduce(latest, dist.ReduceOp.MAX)
    message = [state]
    dist.broadcast_object_list(message, int(latest) % dist.get_world_size())
    state.update(message[0])


def train(state: dict[str, Any], store: Any) -> bool:
    """Trains until the end, or until the ranks change. True at the end."""
    adopt_latest(state)
    if state["step"] < 0:
        sys.exit("Every rank that had the weights is lost.")
    # A new model each time, since the old wrapper's hooks lead to the old group.
    model, optimizer = make_model()
    if state["step"] > 0:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
    wrapped = DistributedDataParallel(model)
    rank, size = dist.get_rank(), dist.get_world_size()
    while (step := state["step"]) < state["steps"]:
        optimizer.zero_grad()
        loss = loss_of(wrapped, step, slice(rank, None, size)) * size  # DDP averages.
        torch.autograd.backward(loss)
        optimizer.step()
        state.update(step=step + 1, model=model.state_dict(), optimizer=optimizer.state_dict())
        if state["step"] % 10 == 0:
            with torch.no_grad():
                report = f"step {step + 1}, loss {loss_of(model, 0):.12f}"
            print(f"rank {rank} of {size} (pid {os.getpid()}): {report}", flush=True)
            if hcclx.grow(store):
                return False
    dist.barrier()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", help="a new file that all ranks can reach")
    parser.add_argument("--join", action="store_true", help="join the running job")
    parser.add_argument("--steps", type=int, default=20000, help="a new rank takes the job's")
    arguments = parser.parse_args()

    # A store that rank 0 serves would die with it.
    store = dist.FileStore(arguments.store, -1)  # type: ignore[attr-defined]
    if arguments.join:
        hcclx.join(store)
    else:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("hccl", store=store, rank=rank, world_size=size)

    # A new rank is behind even a job that has made no step.
    state: dict[str, Any] = {"step": -1 if arguments.join else 0, "steps": arguments.steps}
    finished = False
    while not finished:
        try:
            finished = train(state, store)
        except dist.DistBackendError as error:
            print(f"pid {os.getpid()} shrinks: {error}", flush=True)
            size = dist.get_world_size()
            if hcclx.shrink().size() == size:
                raise  # No rank was lost, so the same error would come again.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
