#!/usr/bin/env python3
"""Reports how a job's start-up, footprint, idle CPU and recovery grow with its ranks."""

import argparse
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

HEADING = """\
Start-up runs from the launch until every rank has finished an 8 B allreduce. Descriptors, threads
and memory (PSS) are the mean per rank, then in brackets the largest. The second figures follow a
1 MiB allreduce and include its buffer. Idle CPU is the whole job's, as a share of one core.
Naming runs from the kill of a rank until the next allreduce of every other has failed and said so.
Shrinking ends with an allreduce among the survivors.

| Ranks | Start-up (ms) | Naming (ms) | Shrinking (ms) | Threads | Descriptors | MiB \
| Descriptors, later | MiB, later | Idle CPU |
|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|"""


def entries(pid: int, folder: str) -> int:
    return len(os.listdir(f"/proc/{pid}/{folder}"))


def memory_mib(pid: int) -> float:
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.findall(r"^Pss: +(\d+)", rollup, re.MULTILINE)[0]) / 1024


def cpu_seconds(pids: list[int]) -> float:
    files = [file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def spread(values: Iterable[float]) -> str:
    listed = list(values)
    return f"{round(statistics.mean(listed), 1):g} ({round(max(listed), 1):g})"


def footprint(pids: list[int]) -> list[str]:
    return [spread(entries(pid, "fd") for pid in pids), spread(map(memory_mib, pids))]


def await_reports(job: subprocess.Popen[str], ranks: int) -> list[int]:
    assert job.stdout is not None
    reports = [job.stdout.readline().split() for _ in range(ranks)]
    if any(report[1:] != ["ok"] for report in reports):
        sys.exit(f"The job of {ranks} ranks failed, or gave a wrong sum.")
    return [int(report[0]) for report in reports]


def release(pids: list[int]) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGUSR1)


def time_stage(job: subprocess.Popen[str], pids: list[int]) -> float:
    began = time.monotonic()
    release(pids)
    await_reports(job, len(pids))
    return time.monotonic() - began


def measure(build: Path, ranks: int, servers: int, idle: float) -> tuple[list[float], list[str]]:
    """Runs one job, and gives its times and the other cells of its row."""
    command = [f"{build}/bin/hcclx", "run", "-n", str(ranks), "--servers", str(servers)]
    command += ["--keep-going", "--", f"{build}/bin/scale_rank"]
    environment = os.environ | {"HCCL_SOCKET_IFNAME": "lo", "ASCEND_GLOBAL_LOG_LEVEL": "4"}
    launched = time.monotonic()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            pids = await_reports(job, ranks)
            times = [time.monotonic() - launched]
            cells = [spread(entries(pid, "task") for pid in pids), *footprint(pids)]
            time_stage(job, pids)
            cells += footprint(pids)

            time.sleep(min(1.2 * idle, 12))  # Heartbeats slow down once a job is seen to be idle.
            began, before = time.monotonic(), cpu_seconds([job.pid, *pids])
            time.sleep(idle)
            share = (cpu_seconds([job.pid, *pids]) - before) / (time.monotonic() - began)

            os.kill(pids.pop(), signal.SIGKILL)
            times += [time_stage(job, pids), time_stage(job, pids)]
            release(pids)
            if job.wait() != 128 + signal.SIGKILL:
                sys.exit(f"The job of {ranks} ranks ended with status {job.returncode}.")
        finally:
            job.terminate()
    return times, [*cells, f"{share:.2%}" if idle else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("ranks", type=int, nargs="*", default=[8, 64, 256], help="(default: 8 64 256)")
    add("--build", type=Path, default=Path(__file__).parents[1] / "build", help="of tools/test")
    add("--servers", type=int, default=1, help="to split each job into (1)")
    add("--rounds", type=int, default=3, help="launches, for the median times (3)")
    add("--idle", type=float, default=10, help="seconds to watch the idle job for (10)")
    arguments = parser.parse_args()
    if min(arguments.ranks) < 2:
        parser.error("a job needs 2 ranks, as one is killed")
    if not (arguments.build / "bin/scale_rank").exists():
        parser.error(f"{arguments.build} has no scale_rank: build it with BUILD_TESTING=ON")

    print(HEADING)
    for ranks in arguments.ranks:
        waits = [0] * (arguments.rounds - 1) + [arguments.idle]
        jobs = [measure(arguments.build, ranks, arguments.servers, idle) for idle in waits]
        stages = zip(*(times for times, _ in jobs), strict=True)
        medians = [f"{1000 * statistics.median(stage):.1f}" for stage in stages]
        print(f"| {ranks} | {' | '.join(medians + jobs[-1][1])} |", flush=True)


if __name__ == "__main__":
    main()
