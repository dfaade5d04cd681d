"""The backend's own arithmetic, on ranks whose floating-point modes differ. NumPy is the judge."""

import ctypes
import platform

import numpy as np
import pytest
import torch
import torch.distributed as dist

SIZE = 3
FE_UPWARD = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]


def part(rank, length, dtype):
    """Small whole numbers, so that sums are exact. Every other one is scaled to a subnormal."""
    values = np.random.default_rng(rank).integers(1, 200, length).astype(dtype)
    values[::2] *= np.finfo(dtype).smallest_subnormal
    return values


def set_mode(rank):
    if rank == 1:
        assert torch.set_flush_denormal(True)
    if rank == 2:
        assert ctypes.CDLL("libm.so.6").fesetround(FE_UPWARD) == 0


def mode_probe(length):
    smallest = torch.ones(length, dtype=torch.int32).view(torch.float32)
    return (smallest * 1.25).view(torch.int32).unique().tolist()


@pytest.mark.parametrize(("length", "threads"), [(100, 1), (200_001, 1), (200_001, 2)])
def test_every_rank_gets_the_bits_of_the_default_mode(ranks, length, threads):
    cases = []
    for dtype, wide in [(np.float16, np.float32), (np.float32,) * 2, (np.float64,) * 2]:
        parts = [part(rank, length, dtype) for rank in range(SIZE)]
        mean = sum(values.astype(wide) for values in parts) / wide(SIZE)
        cases.append((parts, lambda: dist.ReduceOp.AVG, mean.astype(dtype)))
    # One rank's products round, and the others add zeros to them.
    for owner in range(SIZE):
        parts = [part(rank, length, np.float32) * (rank == owner) for rank in range(SIZE)]
        cases.append((parts, lambda: dist._make_nccl_premul_sum(0.3), sum(parts) * np.float32(0.3)))
    dense = [part(rank, length, np.float32).reshape(1, -1) for rank in range(SIZE)]
    dense_sum = sum(dense)

    @ranks(SIZE)
    def _(rank):
        sparse = torch.from_numpy(dense[rank]).to_sparse(1)
        torch.set_num_threads(threads)
        set_mode(rank)
        own_mode = [[1], [0], [2]][rank]
        assert mode_probe(length) == own_mode  # The intra-op threads start here, in that mode.
        for parts, op, expected in cases:
            tensor = torch.from_numpy(parts[rank].copy())
            dist.all_reduce(tensor, op())
            assert tensor.numpy().tobytes() == expected.tobytes(), (expected.dtype, op())
        dist.all_reduce(sparse)
        assert sparse._values().numpy().tobytes() == dense_sum.tobytes()
        assert mode_probe(length) == own_mode
