"""Fixtures that all Python tests share."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

# The caller's settings and launcher must not reach the jobs under test.
_FOREIGN = ("HCCL", "ASCEND_", "NPU_", "RANK", "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_", "PMI")
_FOREIGN += ("PBS_", "LSB_", "JOB_ID")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


def pytest_configure():
    for name in list(os.environ):
        if name.startswith(_FOREIGN) and name != "HCCLX_BUILD_DIR":
            del os.environ[name]
    os.environ["HCCL_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session")
def source_dir():
    return Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def build_dir(source_dir):
    path = Path(os.environ.get("HCCLX_BUILD_DIR", source_dir / "build")).resolve()
    assert path.is_dir(), f"{path} does not exist: build first, or set HCCLX_BUILD_DIR"
    return path


@pytest.fixture(scope="session")
def sanitized(build_dir):
    cache = build_dir / "CMakeCache.txt"
    return cache.exists() and "HCCLX_SANITIZE:STRING=\n" not in cache.read_text()


@pytest.fixture
def unsanitized(sanitized):
    if sanitized:
        pytest.skip("measures memory or CPU time, which a sanitizer adds to")


@pytest.fixture(autouse=True)
def sanitizer_reports(tmp_path_factory, monkeypatch):
    """A report in any process fails the test, whatever became of its stderr and exit status."""
    folder = tmp_path_factory.mktemp("sanitizer")
    # Beside ASan, GCC's UBSan writes only to stderr. So it aborts, and ASan reports that.
    for tool, option in [
        ("ASAN", "handle_abort=1"),
        ("UBSAN", "abort_on_error=1"),
        ("TSAN", "halt_on_error=1"),
    ]:
        options = f"{os.environ.get(f'{tool}_OPTIONS', '')}:{option}:log_path={folder}/report"
        monkeypatch.setenv(f"{tool}_OPTIONS", options)
    yield
    reports = "".join(path.read_text(errors="replace") for path in folder.iterdir())
    assert not re.search(r"(ERROR|WARNING|FATAL): \w+Sanitizer|runtime error:", reports), reports


@pytest.fixture(scope="session")
def hcclx(build_dir):
    """The path of the hcclx command."""
    return str(build_dir / "bin" / "hcclx")


@pytest.fixture(scope="session")
def simulated_cuda(build_dir):
    """The variables that put a program on the simulated driver."""
    folder = build_dir / "simulated-cuda"
    if not folder.is_dir():
        pytest.skip("this build has no CUDA device: put nvcc on PATH")
    path = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {"HCCLX_DEVICE": "cuda", "LD_LIBRARY_PATH": ":".join(path)}


@pytest.fixture
def ucx(build_dir):
    if "HCCLX_HAS_UCX:INTERNAL=1" not in (build_dir / "CMakeCache.txt").read_text():
        pytest.skip("this build has no UCX: it lacks libucx-dev, or has a sanitizer")


@pytest.fixture
def spawn():
    """spawn(command, env={...}) is Popen with text pipes and `env` added to the environment.

    Whatever still runs in its process group when the test ends is killed.
    """
    started = []

    def start(command, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            start_new_session=True,
            **(pipes | {"text": True} | options),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        # Once a process is reaped, its id may be another's.
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), process:
            pass


class Namespace:
    """Network, mount and host name namespaces. They have no name, and end with the test process."""

    def __init__(self, command):
        self._holder = subprocess.Popen(
            [*command, "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        if not self._holder.stdout.readline():
            pytest.skip(f"cannot make network namespaces: {self._holder.communicate()[1].strip()}")
        self.pid = self._holder.pid
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self.prefix = ["nsenter", f"--target={self.pid}", *user, "--net", "--mount", "--uts", "-w"]

    def command(self, *words):
        """The command line that runs `words` in here, in the same process."""
        return [*self.prefix, *map(str, words)]

    def shell(self, script):
        subprocess.run(self.command("sh", "-ec", f"PATH=$PATH:/usr/sbin; {script}"), check=True)

    def close(self):
        self._holder.communicate()


class Host(Namespace):
    """One machine of a test network: `name` is its host name and `ip` the address of its eth0."""

    def __init__(self, switch, index, hosts_file):
        super().__init__(switch.command("unshare"))
        self.name, self.ip = f"node{index}", f"10.77.0.{index + 1}"
        self.hosts_file = hosts_file  # Its /etc/hosts. Rewrite it in place.
        self.switch, self.port = switch, f"port{index}"
        self.prefix += ["env", "HCCL_SOCKET_IFNAME=eth0"]

    def cut(self):
        """Drops all its traffic silently, as a failed switch would."""
        self.switch.shell(f"ip link set {self.port} nomaster")

    def restore(self):
        self.switch.shell(f"ip link set {self.port} master bridge0")


@pytest.fixture
def network(tmp_path_factory):
    """network(n) gives n Hosts on a bridge that leads nowhere else. They know each other's names.

    They share the file system and process ids: spawn(hosts[0].command(program, argument)).
    """
    made = []

    def make(count):
        switch = Namespace(["unshare", *(["--map-root-user"] if os.geteuid() else [])])
        made.append(switch)
        try:
            switch.shell("ip link add bridge0 up type bridge; ip link add probe type veth")
        except subprocess.CalledProcessError:
            pytest.skip("cannot make a bridge and veth pairs in a network namespace")
        folder = tmp_path_factory.mktemp("network")
        for index in range(count):
            made.append(Host(switch, index, folder / f"hosts{index}"))
        hosts = made[-count:]
        names = "".join(f"{host.ip} {host.name}\n" for host in hosts)
        for host in hosts:
            host.hosts_file.write_text(f"127.0.0.1 localhost\n{names}")
            switch.shell(
                f"ip link add {host.port} up master bridge0 type veth"
                f" peer name eth0 netns {host.pid}"
            )
            host.shell(
                f"hostname {host.name}; mount --bind '{host.hosts_file}' /etc/hosts;"
                f" ip link set lo up; ip address add {host.ip}/24 dev eth0; ip link set eth0 up"
            )
        return hosts

    yield make
    for namespace in made:
        namespace.close()
