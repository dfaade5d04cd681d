"""Jobs of real ranks that do what a test tells them, one line at a time."""

import os
import re
import resource
import select
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import pytest

# Only a hang takes this long.
PATIENCE = 60


class Reply(NamedTuple):
    code: int
    time: float  # On the clock of time.monotonic().
    text: str

    def blames(self, *ranks):
        """Whether it is an error that names these ranks and no other."""
        named = {int(pid) for pid in re.findall(r"pid (\d+)", self.text)}
        return self.code > 0 and named == {rank.pid for rank in ranks}


class ScriptedRank:
    def __init__(self, process, log):
        self.process, self.pid, self.log = process, process.pid, log
        self.patience = PATIENCE

    def tell(self, command):
        self.process.stdin.write(f"{command}\n".encode())

    def has_output(self, seconds):
        watch = select.poll()  # select() cannot take the descriptors of a thousand ranks.
        watch.register(self.process.stdout, select.POLLIN)
        return bool(watch.poll(1000 * seconds))

    def reply(self):
        assert self.has_output(self.patience), f"{self.pid} hangs"
        line = self.process.stdout.readline().decode(errors="replace")
        assert line, f"{self.pid} ended: {self.log.read_text()}"
        code, at, text = line.rstrip("\n").split(" ", 2)
        assert int(code) >= 0, text
        return Reply(int(code), float(at), text)

    def run(self, command):
        self.tell(command)
        return self.reply()

    def busy(self):
        return not self.has_output(0)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def cpu_seconds(self):
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def await_rest(self, sanitized):
        """Returns when it has done what it can without the others."""
        stat, used = Path(f"/proc/{self.pid}/stat"), 0
        idle = 5e-3 if sanitized else 1e-4  # TSan has a thread that never rests.
        while self.cpu_seconds() - used > idle or stat.read_text().split()[2] != "S":
            used = self.cpu_seconds()
            time.sleep(0.2)

    def await_log(self, words):
        deadline = time.monotonic() + self.patience
        while words not in self.log.read_text():
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)

    def count(self, what):
        """Its descriptors ("fd") or threads ("task")."""
        return len(os.listdir(f"/proc/{self.pid}/{what}"))

    def resident_bytes(self):
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )


class Ranks(list):
    def only(self, *ranks):
        return Ranks(self[rank] for rank in ranks)

    def but(self, *ranks):
        return Ranks(member for rank, member in enumerate(self) if rank not in ranks)

    def tell(self, command):
        """`command` may use {rank}. Returns the time."""
        for rank, member in enumerate(self):
            member.tell(command.format(rank=rank))
        return time.monotonic()

    def replies(self):
        return [member.reply() for member in self]

    def run(self, command):
        self.tell(command)
        return self.replies()

    def succeed(self, command=None):
        replies = self.run(command) if command else self.replies()
        assert [reply.code for reply in replies] == [0] * len(self), replies
        return [reply.text for reply in replies]

    def blame(self, *culprits, saying=()):
        """Takes a reply from each rank, which must name the culprits and say all these things."""
        replies = self.replies()
        for reply in replies:
            assert reply.blames(*culprits), ([rank.pid for rank in culprits], reply)
            assert all(words in reply.text for words in saying), reply
        return replies

    def join(self, key="world", name=None):
        """Makes these ranks a job of their own."""
        info = self[0].run("rootinfo").text
        named = f"name={name.hex()}" if name else ""
        self.succeed(f"init as={key} size={len(self)} rank={{rank}} info={info} {named}")
        return self

    def limit_descriptors(self, most):
        for member in self:
            resource.prlimit(member.pid, resource.RLIMIT_NOFILE, (most, most))

    def split(self, key, *ranks):
        group = self.only(*ranks)
        group.succeed(f"split as={key} id={ord(key[0])} rank={{rank}} ranks={bytes(ranks).hex()}")
        return group

    def shrink(self, options=""):
        """These ranks, and no others, must get a communicator that works."""
        self.tell(f"shrink {options}")
        self.finish_shrink()

    def finish_shrink(self):
        assert self.succeed() == [f"{rank}/{len(self)}" for rank in range(len(self))]
        self.succeed("mix comm=small times=8")

    def finish(self):
        """They leave main() without destroying anything."""
        for member in self:
            member.process.stdin.close()
        for member in self:
            assert member.process.wait(PATIENCE) == 0, member.log.read_text()


# Values of UCX_TLS. `ib` is for a machine with an RDMA device.
UCX_LAYERS = os.environ.get("TEST_UCX_LAYERS", "tcp sm").split()


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames:
        ucx = [f"ucx-{layers}" for layers in UCX_LAYERS if metafunc.config.getoption("slow")]
        metafunc.parametrize("transport", ["dma", "tcp", *ucx], indirect=True)


@pytest.fixture
def transport(request, monkeypatch):
    name, _, layers = request.param.partition("-")
    monkeypatch.setenv("HCCLX_TRANSPORT", name)
    if layers:
        request.getfixturevalue("ucx")
        monkeypatch.setenv("UCX_TLS", layers)
        monkeypatch.setenv("UCX_LOG_FILE", "stderr")  # Standard output carries the replies.
    return name


@pytest.fixture(params=UCX_LAYERS)
def ucx_layers(request, monkeypatch, ucx):
    monkeypatch.setenv("HCCLX_TRANSPORT", "ucx")
    monkeypatch.setenv("UCX_TLS", request.param)


@pytest.fixture
def slow(request):
    if not request.config.getoption("slow"):
        pytest.skip("takes minutes; run it with --slow")


@pytest.fixture
def scripted_ranks(spawn, build_dir, tmp_path):
    """scripted_ranks(n or hosts, VARIABLE=value) starts ranks that have joined no job yet."""
    logs = []

    def start(places, **env):
        ranks = Ranks()
        for host in [None] * places if isinstance(places, int) else places:
            program = build_dir / "bin" / "scripted_rank"
            logs.append(tmp_path / f"{len(logs)}.log")
            with logs[-1].open("w") as log:
                command = host.command(program) if host else [program]
                process = spawn(
                    command, env, stdin=subprocess.PIPE, stderr=log, text=False, bufsize=0
                )
            ranks.append(ScriptedRank(process, logs[-1]))
        return ranks

    return start


@pytest.fixture
def job(scripted_ranks):
    """Likewise, with a communicator called world."""
    return lambda places, **env: scripted_ranks(places, **env).join()
