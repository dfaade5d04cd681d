"""Unwanted callers, on the sockets of jobs that each test starts."""

import contextlib
import os
import random
import socket
import struct

import pytest
from startup import (
    PARA,
    PAUSED,
    fail,
    succeed,
    tcp_listeners,
    unix_listeners,
    wait_until_joined,
)

HERE = "127.0.0.1"
DATA, CONTROL, RENDEZVOUS, STATUS, DUPLICATE = 0, 0xFF00, 0xFF02, 0xFF03, 0xFF04


def hello(purpose, version=4):
    """A greeting from rank 0 that is well formed but for its proof."""
    return struct.pack("=4sHHQQ64x", b"HCLX", version, purpose, 0, 0)


def connect(address):
    connection = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    connection.connect(address)
    connection.settimeout(60)
    return connection


def reply_to(address, data):
    """All that comes back before the job hangs up."""
    reply = b""
    with connect(address) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        while block := connection.recv(4096):
            reply += block
    return reply


def pester(address, held):
    """Leaves idle connections in `held`: more than a listener keeps."""
    chance = random.Random(1)
    greetings = [hello(purpose) for purpose in (DATA, CONTROL, RENDEZVOUS)] + [
        hello(STATUS, 1)[:40]
    ]
    if not isinstance(address, str):
        greetings += [hello(STATUS), hello(DUPLICATE)]
    for data in [
        *greetings,
        *(greeting + b"\xff" * 100_000 for greeting in greetings),
        *(chance.randbytes(chance.randrange(40, 5000)) for _ in range(20)),
        b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n",
    ]:
        assert reply_to(address, data) in (b"", bytes(4))  # Nothing, or a bare refusal.
    for length in range(270):
        held.enter_context(connect(address)).sendall(hello(DATA)[: length % 88])


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_garbage_and_idle_connections_during_start_up(ranks, port, kind):
    root, info = ranks.root(2, env={"HCCL_HOST_SOCKET_PORT_RANGE": port})
    (local,) = (name for name in unix_listeners(root) if "rendezvous" in name)
    assert (HERE, port) in tcp_listeners(root)
    with contextlib.ExitStack() as held:
        pester((HERE, port) if kind == "tcp" else local, held)
        succeed([root, ranks.start("root", 1, 2, info)])


@pytest.mark.parametrize("listeners", [tcp_listeners, unix_listeners])
def test_garbage_and_idle_connections_before_links_are_made(ranks, port, listeners):
    table = ranks.table((HERE, 2), (HERE, 2), port=port)
    processes = [ranks.start("table", table, rank, **PAUSED) for rank in range(4)]
    wait_until_joined(processes)
    (address,) = (address for address in listeners(processes[3]) if ".lock." not in address)
    with contextlib.ExitStack() as held:
        pester(address, held)
        succeed(processes)


def test_ranks_of_another_job_are_turned_away(ranks, port):
    ours, theirs = (ranks.table((HERE, 1), (HERE, 1), port=port) for _ in range(2))
    env = {"HCCLX_JOB_TOKEN": "ours"}
    root = ranks.start("table", ours, 0, env=env)
    for table, token in [(theirs, "ours"), (ours, "theirs"), (ours, "")]:
        other_job = ranks.start("table", table, 1, env={"HCCLX_JOB_TOKEN": token})
        assert "turned this rank away" in fail(other_job, PARA)
    succeed([root, ranks.start("table", ours, 1, env=env)])


@pytest.fixture
def local_job(ranks):
    root, info = ranks.root(2, **PAUSED)
    processes = [root, ranks.start("root", 1, 2, info, **PAUSED)]
    wait_until_joined(processes)
    yield processes
    succeed(processes)


def test_a_running_job_on_one_host_has_no_tcp_port(local_job):
    assert [tcp_listeners(process) for process in local_job] == [[], []]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can call as a second user")
def test_another_user_is_not_even_refused(local_job):
    (address,) = unix_listeners(local_job[1])
    assert reply_to(address, hello(DATA)) == bytes(4)
    os.seteuid(65534)
    try:
        assert [reply_to(address, hello(purpose)) for purpose in (DATA, STATUS)] == [b"", b""]
    finally:
        os.seteuid(0)
