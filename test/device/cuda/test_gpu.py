"""The suites on a real GPU, and what a program is told where there is none."""

import contextlib
import ctypes
import json
import shutil

import pytest

BENCH = ["bench", "all_reduce", "-p", "3", "-b", "6", "-e", "3M", "-f", "7", "-n", "2", "-w", "1"]


def finish(process):
    output, errors = process.communicate(timeout=1800)
    return process.returncode, output + errors


@pytest.mark.parametrize(
    "program", ["cuda_test", "acl_test", "operators_test", "communicator_test"]
)
def test_suite(spawn, build_dir, gpu, program):
    # Cost counts the host's memory and descriptors, which the driver takes too.
    status, output = finish(spawn([build_dir / "bin" / program, "--gtest_filter=-Cost.*"], gpu))
    assert status == 0, output


def check_sanitized(spawn, gpu, tool, *command):
    assert shutil.which("compute-sanitizer"), "put the toolkit's compute-sanitizer on PATH"
    options = [f"--tool={tool}", "--target-processes=all", "--error-exitcode=9"]
    status, output = finish(spawn(["compute-sanitizer", *options, *command], gpu))
    assert status == 0 and "ERROR SUMMARY: 0 errors" in output, output


def test_memcheck_finds_nothing(spawn, build_dir, gpu):
    # Foreign buffers end where their allocation does, so an overrun shows.
    tests = "--gtest_filter=Kernels.*:Memory.ForeignPointersWork"
    check_sanitized(spawn, gpu, "memcheck", build_dir / "bin" / "cuda_test", tests)


def test_initcheck_finds_nothing(spawn, hcclx, gpu):
    check_sanitized(spawn, gpu, "initcheck", hcclx, *BENCH, "--threads", "-d", "fp16")


@pytest.mark.parametrize("ranks", [[], ["--threads"]], ids=["processes", "threads"])
def test_the_benchmark_runs_on_simulated_gpus(spawn, hcclx, simulated_cuda, ranks):
    process = spawn([hcclx, *BENCH, "--json", *ranks], simulated_cuda)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    assert {row["check"] for row in json.loads(output)["rows"]} == {"success"}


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
