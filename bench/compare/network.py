"""The namespaces that a comparison runs in. All of them end with the process."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# Exists only between the namespaces made here, which have no way out.
SUBNET = "10.77.0"
LAUNCHER_ADDRESS = f"{SUBNET}.254"
INTERFACE = "eth0"

# When the command ends or is killed, so is everything that it started.
CONTAINED = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")


def run(*words: str | Path) -> None:
    subprocess.run(words, check=True)


def ip(command: str) -> None:
    run("ip", *command.split())


def isolate() -> None:
    """Restarts this program where the only interface is loopback."""
    if os.environ.get("HCCLX_COMPARE_ISOLATED") is None:
        os.environ["HCCLX_COMPARE_ISOLATED"] = "1"
        as_root = ["--map-root-user"] if os.geteuid() != 0 else []
        os.execvp("unshare", [*CONTAINED, *as_root, "--net", "--uts", sys.executable, *sys.argv])
    socket.sethostname("localhost")
    ip("link set lo up")
    for folder in ("/run", "/dev/shm"):
        run("mount", "-t", "tmpfs", "tmpfs", folder)


def addresses(count: int) -> list[str]:
    """Each is also the name of its namespace, for remote_shell."""
    return [f"{SUBNET}.{index + 1}" for index in range(count)]


def delay(index: int, delay_ms: int, build: Path, stack: contextlib.ExitStack) -> None:
    """Puts a relay in a host's link. Unlike netem, it works on every kernel."""
    ip(f"link add near{index} up type bridge")
    ip(f"link set link{index} master near{index}")
    stack.callback(ip, f"link del near{index}")
    for tap, bridge in ((f"a{index}", f"near{index}"), (f"b{index}", INTERFACE)):
        ip(f"tuntap add {tap} mode tap")
        ip(f"link set {tap} up master {bridge}")
        stack.callback(ip, f"link del {tap}")
    wire = subprocess.Popen([build / "bin/delay_line", f"a{index}", f"b{index}", str(delay_ms)])
    stack.callback(wire.wait)
    stack.callback(wire.kill)


@contextlib.contextmanager
def hosts(count: int, delay_ms: int, build: Path) -> Iterator[None]:
    """Hosts on a bridge. A packet between two of them crosses two links."""
    with contextlib.ExitStack() as stack:
        ip(f"link add {INTERFACE} up type bridge")
        stack.callback(ip, f"link del {INTERFACE}")
        ip(f"address add {LAUNCHER_ADDRESS}/24 dev {INTERFACE}")
        for index, host in enumerate(addresses(count)):
            ip(f"netns add {host}")
            stack.callback(ip, f"netns del {host}")
            ip(f"link add link{index} type veth peer name {INTERFACE} netns {host}")
            stack.callback(ip, f"link del link{index}")
            ip(f"link set link{index} up master {INTERFACE}")
            ip(f"-n {host} address add {host}/24 dev {INTERFACE}")
            ip(f"-n {host} link set {INTERFACE} up")
            ip(f"-n {host} link set lo up")
            if delay_ms:
                delay(index, delay_ms, build, stack)
        yield
