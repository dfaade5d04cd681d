"""Jobs under a real Slurm, whose two nodes are network namespaces. `.ci/run slurm` runs these."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import sys
import termios
import time
from pathlib import Path

import pytest

PATIENCE = 300
FOUR_RANKS = ["--nodes=2", "--ntasks-per-node=2"]
# The nodes claim more cores than they have, so that two jobs fit. Nothing uses a control group.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={0}/munge
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
MessageTimeout=60
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
TRAIN = """
import json, os, torch, torch.distributed as dist

dist.init_process_group("hccl")
rank, size = dist.get_rank(), dist.get_world_size()
terms = [torch.arange(100_000) * (other + 1) % 1009 for other in range(size)]
total = terms[rank].clone()
dist.all_reduce(total)
assert torch.equal(total, sum(terms))
dist.destroy_process_group()
os.write(1, json.dumps({"rank": rank, "size": size, "node": os.uname()[1]}).encode() + b"\\n")
"""
WITH_TORCH_VARIABLES = (
    "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=node1 MASTER_PORT=29500 "
    "python train.py"
)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Cluster:
    """node0 is the controller and the login node. Each daemon has process ids of its own."""

    def __init__(self, hosts, folder, spawn, env):
        self.login, self.nodes, self.folder, self.spawn = hosts[0], hosts[1:], folder, spawn
        self.env = env | {"SLURM_CONF": folder / "slurm.conf"}
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        self.daemon(self.login, "munged", "--foreground", "--force", "-S", folder / "munge", *files)
        until((folder / "munge").exists)
        self.daemon(self.login, "slurmctld", "-D")
        for node in self.nodes:
            self.daemon(node, "slurmd", "-D")
        until(lambda: self.run("sinfo", "--noheader", "--format=%D %t") == "2 idle\n")

    def daemon(self, host, name, *words):
        contained = ["unshare", "--pid", "--ipc", "--kill-child", "--mount-proc"]
        # The shell stays, as process 1, to reap orphans.
        command = host.command(*contained, "sh", "-c", '"$@"; exit', "sh", name, *words)
        with (self.folder / f"{host.name}-{name}.log").open("w") as log:
            self.spawn(command, self.env, stdout=log, stderr=log)

    def start(self, *words, **options):
        return self.spawn(self.login.command("env", "-C", self.folder, *words), self.env, **options)

    def run(self, *words):
        return finish(self.start(*words))

    def processes(self):
        """The names of all that run on the compute nodes."""
        networks = {os.readlink(f"/proc/{node.pid}/ns/net") for node in self.nodes}
        names = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") in networks:
                    names.append((process / "comm").read_text().strip())
        return sorted(names)

    def leftovers(self):
        """Processes, hcclx's Unix sockets, TCP listeners and shared memory."""
        found = [self.processes(), sorted(Path("/dev/shm").glob("*hcclx*"))]
        for node in self.nodes:
            tables = Path(f"/proc/{node.pid}/net")
            found.append(re.findall(r"@hcclx\S*", (tables / "unix").read_text()))
            found.append(re.findall(r"(\S+) \S+ 0A ", (tables / "tcp").read_text()))
        return found


def finish(process):
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, output + errors
    return output


def four_reports(output):
    reports = [json.loads(line) for line in re.findall(r'\{"rank".*?\}', output)]
    reports.sort(key=lambda report: report["rank"])
    assert [(report["rank"], report["size"]) for report in reports] == [(n, 4) for n in range(4)], (
        output
    )
    return reports


def check_c_job(output):
    reports = four_reports(output)
    assert [report["device"] for report in reports] == [0, 1, 0, 1]
    assert all(report["dma"] and report["tcp"] for report in reports)


def check_torch_job(output):
    assert [report["node"] for report in four_reports(output)] == ["node1"] * 2 + ["node2"] * 2


@pytest.fixture
def cluster(request, tmp_path_factory, build_dir):
    if not request.config.getoption("slow"):
        pytest.skip("starts Slurm's daemons: run .ci/run slurm")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    assert os.geteuid() == 0 and shutil.which("slurmd", path=path), "needs root, and Slurm"
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "train").symlink_to(build_dir / "bin" / "startup_rank")
    (folder / "train.py").write_text(TRAIN)
    env = {"PATH": path, "PYTHONPATH": build_dir / "python", "OMP_NUM_THREADS": 1}
    hosts = request.getfixturevalue("network")(3)
    return Cluster(hosts, folder, request.getfixturevalue("spawn"), env)


@pytest.fixture
def documented_batch_job(cluster, source_dir):
    """Runs the batch script of the docs that has this word, and gives its output."""

    def run(word, arguments=""):
        page = (source_dir / "docs/launching.md").read_text()
        [script] = [s for s in re.findall(r"```sh\n(#!.*?)\n```", page, re.DOTALL) if word in s]
        (cluster.folder / "job.sh").write_text(f"{script} {arguments}\n")
        job = cluster.start("sbatch", "--wait", "--output=job.out", "job.sh")
        submitted, errors = job.communicate(timeout=PATIENCE)
        assert "Submitted" in submitted, errors
        output = (cluster.folder / "job.out").read_text()
        assert job.returncode == 0, output
        return output

    return run


def test_sbatch_runs_a_c_job(documented_batch_job):
    check_c_job(documented_batch_job("./train", "env"))


def test_sbatch_runs_a_pytorch_job(documented_batch_job):
    check_torch_job(documented_batch_job("torchrun"))


def test_srun_runs_both(cluster):
    check_c_job(cluster.run("srun", *FOUR_RANKS, "./train", "env"))
    check_torch_job(cluster.run("srun", *FOUR_RANKS, "sh", "-c", WITH_TORCH_VARIABLES))


def test_the_shell_of_salloc_is_no_rank_and_runs_both(cluster):
    master, terminal = os.openpty()
    shell = cluster.start(
        *("env", "SHELL=/bin/sh", "salloc", *FOUR_RANKS),
        stdin=terminal,
        stdout=terminal,
        preexec_fn=lambda: fcntl.ioctl(terminal, termios.TIOCSCTTY, 0),
    )
    until(lambda: "interactive" in cluster.run("squeue", "--steps", "--format=%j"))
    lines = ["./train env >alone", "srun ./train env >c </dev/null"]
    lines.append(f"srun sh -c '{WITH_TORCH_VARIABLES}' >torch </dev/null")
    os.write(master, f"{'; '.join(lines)}; exit\n".encode())
    assert shell.wait(PATIENCE) == 0, os.read(master, 10000)
    os.close(master)
    os.close(terminal)
    assert "no launcher" in (cluster.folder / "alone").read_text()
    check_c_job((cluster.folder / "c").read_text())
    check_torch_job((cluster.folder / "torch").read_text())


def test_two_jobs_at_once_stay_apart(cluster):
    """Neither has a token. Each has its own data, and its last rank waits until both have begun."""
    late = "while [ $SLURM_PROCID = 3 ] && [ ! -e go ]; do sleep 0.1; done; exec ./train env"
    jobs = [
        cluster.start("env", f"SALT={salt}", "srun", *FOUR_RANKS, "sh", "-c", late)
        for salt in (1, 2)
    ]
    until(lambda: cluster.processes().count("train") == 6)
    (cluster.folder / "go").touch()
    for job in jobs:
        check_c_job(finish(job))


@pytest.mark.parametrize("signal", [[], ["--signal=KILL"]], ids=["default", "kill"])
def test_scancel_leaves_nothing(cluster, hcclx, signal):
    before = cluster.leftovers()
    # The first sizes are printed while the last would take many minutes.
    bench = f"srun {hcclx} bench all_reduce -b 8 -e 128M -f 4096 -n 2000 -w 1"
    job = cluster.run("sbatch", "--parsable", "--output=job.out", *FOUR_RANKS, "--wrap", bench)
    output = cluster.folder / "job.out"
    until(lambda: output.exists() and re.search(r"(?m)^ *8 ", output.read_text()))
    assert cluster.processes().count("hcclx") == 4 and cluster.leftovers() != before
    cluster.run("scancel", *signal, job.strip())
    until(lambda: cluster.run("squeue", "--noheader") == "")
    until(lambda: cluster.leftovers() == before)
    check_c_job(cluster.run("srun", *FOUR_RANKS, "./train", "env"))
