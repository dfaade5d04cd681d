"""Starts the ranks of rank.c, and watches the sockets of those processes."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

PARA, UNAVAIL, SYSCALL, TIMEOUT, TCP_CONNECT, REMOTE = 1, 7, 8, 9, 11, 21
PAUSED = {"env": {"PAUSE": 1}, "stdin": subprocess.PIPE}
LOGGED = {"ASCEND_GLOBAL_LOG_LEVEL": 1}


class Ranks:
    def __init__(self, program, spawn, folder):
        self.program, self.spawn, self.folder = program, spawn, folder
        self.tables = 0

    def start(self, *words, host=None, env=None, **options):
        command = [self.program, *words]
        return self.spawn(host.command(*command) if host else command, env, **options)

    def root(self, size, **options):
        """Rank 0 of a new job, and its root info."""
        process = self.start("root", 0, size, "new", **options)
        return process, read_line(process)

    def table(self, *servers, port=None):
        """Takes (host, ranks) pairs. Unless a host is a name, no other test has these ids."""
        listed, rank = [], 0
        for index, (host, count) in enumerate(servers):
            devices = [{"device_id": n, "rank_id": rank + n} for n in range(count)]
            devices[0]["host_port"] = port
            unique = {"server_id": f"{os.getpid()}-{self.folder.name}-{self.tables}-{index}"}
            where = unique | {"host_ip": host} if host[0].isdigit() else {"server_id": host}
            listed.append(where | {"device": devices})
            rank += count
        self.tables += 1
        path = self.folder / f"table{self.tables}.json"
        path.write_text(json.dumps({"version": 1, "status": "completed", "server_list": listed}))
        return path


def read_line(process):
    """Reads no further, so that communicate() gets the rest."""
    line = b""
    while (byte := os.read(process.stdout.fileno(), 1)) not in (b"", b"\n"):
        line += byte
    return line.decode()


def succeed(processes):
    """Lets paused ranks go on, and gives the reports of their job in rank order."""
    for process in processes:
        if process.stdin:
            os.write(process.stdin.fileno(), b"\n")
    reports = []
    for process in processes:
        output, errors = process.communicate(timeout=150)
        assert process.returncode == 0, output + errors
        reports += [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    reports.sort(key=lambda report: report["rank"])
    assert [report["rank"] for report in reports] == list(range(reports[0]["size"]))
    return reports


def fail(process, code):
    """The text of its error."""
    output, errors = process.communicate(timeout=60)
    assert process.returncode == code, output + errors
    return output


def _sockets(process, table):
    """Its own rows of a table in /proc/net."""
    assert process.poll() is None, process.communicate()
    owned = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            owned.add(os.readlink(descriptor))
    text = Path(f"/proc/{process.pid}/net/{table}").read_text(errors="replace")
    inode = {"tcp": 9, "unix": 6}[table]
    rows = [line.split() for line in text.splitlines()[1:]]
    return [row for row in rows if f"socket:[{row[inode]}]" in owned]


def tcp_listeners(process):
    places = [row[1].split(":") for row in _sockets(process, "tcp") if row[3] == "0A"]
    return [(socket.inet_ntoa(bytes.fromhex(ip)[::-1]), int(port, 16)) for ip, port in places]


def unix_listeners(process):
    return ["\0" + row[7][1:] for row in _sockets(process, "unix") if row[3] == "00010000"]


def wait_until_joined(processes):
    """For ranks that were started with PAUSED."""
    assert [read_line(process) for process in processes] == ["joined"] * len(processes)


def wait_until_waiting(process):
    """For a rank that was started with LOGGED, until it has joined the rendezvous."""
    assert any("waiting for the other ranks" in line for line in process.stderr)
