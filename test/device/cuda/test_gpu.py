"""Whole programs on the simulated driver, and what one is told where it cannot use a GPU."""

import contextlib
import ctypes
import json

import pytest

BENCH = ["bench", "all_reduce", "-p", "3", "-b", "6", "-e", "3M", "-f", "7", "-n", "2", "-w", "1"]


def finish(process):
    output, errors = process.communicate(timeout=300)
    return process.returncode, output + errors


@pytest.mark.parametrize("ranks", [[], ["--threads"]], ids=["processes", "threads"])
def test_the_benchmark_runs_on_simulated_gpus(spawn, hcclx, simulated_cuda, ranks):
    process = spawn([hcclx, *BENCH, "--json", *ranks], simulated_cuda)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    assert {row["check"] for row in json.loads(output)["rows"]} == {"success"}


def test_ranks_that_each_see_only_their_own_gpu_work_and_are_warned(spawn, hcclx, simulated_cuda):
    hide_others = ["sh", "-c", 'CUDA_VISIBLE_DEVICES=$RANK exec "$@"', "sh"]
    bench = [hcclx, *BENCH[:2], *BENCH[4:]]
    status, output = finish(
        spawn([hcclx, "run", "-n", "3", "--", *hide_others, *bench], simulated_cuda)
    )
    assert status == 0 and "success" in output, output
    assert output.count("make every rank's GPU visible to the others") == 3


def test_a_driver_that_cannot_compile_the_kernels_is_a_clear_error(spawn, hcclx, simulated_cuda):
    old = simulated_cuda | {"SIMULATED_OLD_DRIVER": 1}
    status, output = finish(spawn([hcclx, *BENCH, "--threads"], old))
    assert status == 1 and "or rebuild with -DHCCLX_CUDA_CODE=sm_90" in output, output


def test_no_driver_is_a_clear_error(spawn, hcclx):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("this machine has a CUDA driver")
    status, output = finish(spawn([hcclx, *BENCH, "--threads"], {"HCCLX_DEVICE": "cuda"}))
    assert status == 1 and "unset HCCLX_DEVICE to use host devices" in output


def test_no_visible_gpu_is_a_clear_error(spawn, hcclx, simulated_cuda):
    hidden = simulated_cuda | {"CUDA_VISIBLE_DEVICES": ""}
    status, output = finish(spawn([hcclx, *BENCH, "--threads"], hidden))
    assert status == 1 and "HCCLX_DEVICE=cuda, but CUDA cannot start" in output
