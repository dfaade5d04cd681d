"""Times an allreduce of two ranks on one GPU, beside Gloo and the floor of one copy per rank.

Needs a PyTorch with CUDA:  PYTHONPATH=build/python python bench/gpu_bench.py
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn
from torch_harness import Case, medians, new_group, time_rounds

SIZES = {"1 KiB": 2**10, "1 MiB": 2**20, "16 MiB": 2**24, "256 MiB": 2**28}
# Threads: microseconds, and for the largest size a multiple of the floor. Processes: over Gloo.
THREAD_TARGETS = {"1 KiB": 15.0, "1 MiB": 20.0, "16 MiB": 45.0}
FLOOR_TARGET = 1.15
PROCESS_TARGETS = {"1 KiB": 3, "1 MiB": 5, "16 MiB": 50, "256 MiB": 300}
RANKS = 2


def time_c_interface(hcclx: Path, size: int, *flags: str) -> float:
    """On aclrtMalloc memory, with a synchronisation after each call. A wrong sum fails it."""
    sweep = ["-p", str(RANKS), "-b", str(size), "-e", str(size), "-n", "100"]
    command = [str(hcclx), "bench", "all_reduce", *sweep, "--sync", "--json", *flags]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return float(report["rows"][0]["time_us"])


def torch_case(size: int, group: dist.ProcessGroup) -> Case:
    """It takes only copies of PyTorch, which also run on the simulated driver."""
    base = torch.arange(size // 4).remainder(61).float()
    own = (base + group.rank()).cuda()
    tensor = own.clone()

    def reduce() -> None:
        dist.all_reduce(tensor, group=group)
        torch.cuda.synchronize()

    def rewrite() -> None:
        tensor.copy_(own)
        torch.cuda.synchronize()

    reduce()
    if not torch.equal(tensor.cpu(), 2 * base + 1):
        raise RuntimeError(f"{dist.get_backend(group)} gave a wrong sum")
    return reduce, rewrite


def time_floor(size: int) -> float:
    """Copies run back to back, so the time to launch them does not count."""
    source, target = (torch.ones(size, dtype=torch.uint8).cuda() for _ in range(2))
    copies = 50

    def copy() -> None:
        for _ in range(copies if dist.get_rank() == 0 else 0):
            target.copy_(source)
        torch.cuda.synchronize()

    times = time_rounds({"floor": (copy, dist.barrier)}, rounds=3, seconds=0)
    return RANKS * medians(times)["floor"] / copies


def rank_main(rank: int, folder: Path, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    groups = {name: new_group(name) for name in ("gloo", "hcclx")}
    results = {}
    for label, size in options.sizes.items():
        cases = {name: torch_case(size, group) for name, group in groups.items()}
        times = time_rounds(cases, options.rounds, options.seconds)
        results[label] = medians(times) | {"floor": time_floor(size)}
    if rank == 0:
        report = {"card": torch.cuda.get_device_name(), "microseconds": results}
        (folder / "results").write_text(json.dumps(report))
    dist.destroy_process_group()


def table(card: str, results: dict[str, dict[str, float]]) -> str:
    lines = [
        f"Allreduce of {RANKS} ranks on one {card}, in microseconds.\n",
        "| Size | Floor | Threads | Target | Gloo | Processes | Over Gloo | Target | In PyTorch |",
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for label, us in results.items():
        limit = THREAD_TARGETS.get(label, FLOOR_TARGET * us["floor"])
        ratio, wanted = us["gloo"] / us["processes"], PROCESS_TARGETS[label]
        lines.append(
            f"| {label} | {us['floor']:.1f} | {us['threads']:.1f} "
            f"| {limit:.0f} {'met' if us['threads'] <= limit else 'MISSED'} "
            f"| {us['gloo']:.0f} | {us['processes']:.0f} | {ratio:.1f} "
            f"| {wanted} {'met' if ratio >= wanted else 'MISSED'} | {us['hcclx']:.0f} |"
        )
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hcclx", type=Path, default=Path("build/bin/hcclx"))
    parser.add_argument("--dry-run", action="store_true", help="up to 1 MiB, and no miss fails")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each case in each round")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    options.sizes = {k: size for k, size in SIZES.items() if size <= 2**20 or not options.dry_run}
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.update(GLOO_SOCKET_IFNAME="lo", HCCL_SOCKET_IFNAME="lo")
    os.environ.update(HCCLX_DEVICE="cuda", CUDA_VISIBLE_DEVICES=first_card)
    with tempfile.TemporaryDirectory() as folder:
        spawn(rank_main, (Path(folder), options), RANKS)  # type: ignore[no-untyped-call]
        report = json.loads((Path(folder) / "results").read_text())
    for label, times in report["microseconds"].items():
        times["threads"] = time_c_interface(options.hcclx, SIZES[label], "--threads")
        times["processes"] = time_c_interface(options.hcclx, SIZES[label])
    text = table(report["card"], report["microseconds"])
    print(text)
    if options.json:
        options.json.write_text(json.dumps({"version": 1} | report, indent=1) + "\n")
    return int("MISSED" in text and not options.dry_run)


if __name__ == "__main__":
    raise SystemExit(main())
