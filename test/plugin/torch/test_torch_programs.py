"""Whole programs, in interpreters of their own."""

import json
import sys
from pathlib import Path

import pytest
import torch
import train

HERE = Path(__file__).parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TWO_RANKS = [*TORCHRUN, *RENDEZVOUS, "--nproc-per-node=2"]


def output_of(process):
    output, errors = process.communicate(timeout=900)
    assert process.returncode == 0, errors
    return output


def check_losses(output):
    expected = train.train(train.make_model())
    assert expected[-1] < expected[0] / 2
    report = json.loads(output)
    for name in ("ddp", "fsdp2"):
        torch.testing.assert_close(torch.tensor(report[name]), expected, rtol=1e-4, atol=0)


def test_training_on_one_node(spawn, python_env):
    check_losses(output_of(spawn([*TWO_RANKS, HERE / "train.py"], python_env)))


def test_training_on_two_nodes(spawn, network, python_env):
    hosts = network(2)
    command = [*TORCHRUN, "--nnodes=2", f"--master-addr={hosts[0].ip}"]
    nodes = [
        spawn(host.command(*command, f"--node-rank={index}", HERE / "train.py"), python_env)
        for index, host in enumerate(hosts)
    ]
    outputs = [output_of(node) for node in nodes]
    check_losses(outputs[0])


def test_cpu_tensors_when_the_runtime_uses_a_gpu(spawn, python_env, simulated_cuda):
    command = [*TWO_RANKS, HERE / "gpu_checks.py", "cpu", "collectives", "order", "ddp"]
    assert output_of(spawn(command, python_env | simulated_cuda)).count("ddp passed") == 2


def test_cuda_tensors_on_simulated_gpus(spawn, build_dir, simulated_cuda):
    driver = build_dir / "simulated-cuda" / "libcuda.so.1"
    if b"cudaStreamGetCaptureInfo" not in driver.read_bytes() or (torch.version.cuda or "") < "13":
        pytest.skip("needs both PyTorch and this build to be for CUDA 13")
    command = [sys.executable, "-m", "pytest", "-q", HERE / "simulated_gpus.py"]
    process = spawn(command, {"LD_PRELOAD": driver})
    output, errors = process.communicate(timeout=900)
    assert process.returncode == 0, output + errors


def test_an_old_pytorch_and_another_owner_of_hccl(spawn, python_env, tmp_path):
    (tmp_path / "torch_npu.py").touch()
    program = """if True:
        import torch, torch.distributed as dist
        assert "hccl" not in dist.Backend.backend_list
        torch.__version__ = "2.6.0+cpu"
        try:
            dist.init_process_group("hcclx", store=dist.HashStore(), rank=0, world_size=1)
        except ImportError as error:
            print(error)
    """
    path = f"{python_env['PYTHONPATH']}:{tmp_path}"
    output = output_of(spawn([sys.executable, "-c", program], {"PYTHONPATH": path}))
    assert (
        output == "hcclx needs PyTorch 2.7 or later, but 2.6.0+cpu is installed: upgrade PyTorch\n"
    )


def test_only_a_group_needs_the_compiler(spawn, python_env, tmp_path):
    program = """if True:
        import sys, torch.distributed as dist
        assert "hccl" in dist.Backend.backend_list
        assert "_hcclx_build" not in sys.modules
        assert "libhcomm" not in open("/proc/self/maps").read()
        try:
            dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
        except ImportError as error:
            print(error)
    """
    env = python_env | {"CXX": "./absent", "HCCLX_CACHE_DIR": tmp_path / "cache"}
    output = output_of(spawn([sys.executable, "-c", program], env))
    assert f"compiler once for PyTorch {torch.__version__}, and cannot find './absent'" in output


def test_the_package_imports_without_pytorch(spawn, python_env):
    program = "import hcclx, importlib.util as u; print(u.find_spec('torch'), hcclx.Options())"
    output = output_of(spawn([sys.executable, "-S", "-c", program], python_env))
    assert output == "None Options(overlap=True)\n"
