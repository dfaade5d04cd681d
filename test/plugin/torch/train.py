"""Under torchrun: trains a small transformer with DDP and FSDP2, and prints the losses as JSON."""

import json

import torch
import torch.distributed as dist
from torch import nn

WORDS, WIDTH, BATCH, LENGTH, STEPS = 50, 32, 8, 12, 8


def make_model():
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS))


def train(model, rank=0, size=1):
    """The loss of each step, on this rank's share of the batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    losses = []
    for _ in range(STEPS):
        words = torch.randint(WORDS, (BATCH, LENGTH), generator=generator).chunk(size)[rank]
        words = words.to(next(model.parameters()).device)
        loss = nn.functional.cross_entropy(model(words).transpose(1, 2), (words + 1) % WORDS)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def sharded(model, mesh=None):
    from torch.distributed.fsdp import fully_shard

    if mesh is None:
        mesh = dist.init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for block in model[1:-1]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def replicated(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)


if __name__ == "__main__":
    dist.init_process_group("hccl")
    report = {}
    for name, wrap in {"ddp": replicated, "fsdp2": sharded}.items():
        losses = train(wrap(make_model()), dist.get_rank(), dist.get_world_size())
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        report[name] = losses.tolist()
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()
