"""How jobs start on one machine, and how they fail to."""

import os
import random
import signal
import socket
import time

import pytest
from startup import (
    LOGGED,
    PARA,
    REMOTE,
    SYSCALL,
    TCP_CONNECT,
    TIMEOUT,
    UNAVAIL,
    fail,
    succeed,
    unix_listeners,
    wait_until_waiting,
)

HERE = "127.0.0.1"


@pytest.fixture(params=["one server", "two servers", "root info"])
def job(request, ranks, port):
    """job(size) gives a function that starts a rank. With root info, start rank 0 first."""

    def make(size):
        servers = [(HERE, size)] if request.param == "one server" else [(HERE, 1), (HERE, size - 1)]
        table, info = ranks.table(*servers, port=port), []

        def start(rank, **options):
            if request.param != "root info":
                return ranks.start("table", table, rank, **options)
            if info:
                return ranks.start("root", rank, size, info[0], **options)
            process, text = ranks.root(size, **options)
            info.append(text)
            return process

        return start

    return make


def name(rank, process):
    return f"rank {rank} (host {socket.gethostname()}, pid {process.pid})"


@pytest.mark.parametrize(("size", "servers"), [(1, 1), (3, 1), (5, 2), (3, 3)])
def test_hcclx_run(hcclx, ranks, spawn, size, servers):
    command = [hcclx, "run", "-n", size, "--servers", servers, "--", ranks.program, "env"]
    reports = succeed([spawn(command)])
    assert len(reports) == size
    assert any(report["tcp"] for report in reports) == (servers > 1)
    assert any(report["dma"] for report in reports) == (size > servers)


def test_jobs_at_once_keep_apart(hcclx, ranks, spawn):
    jobs = []
    for salt in range(3):
        env = {"SALT": salt}
        root, info = ranks.root(2, env=env)
        jobs.append([root, ranks.start("root", 1, 2, info, env=env)])
        command = [hcclx, "run", "-n", 2, "--servers", 1 + salt // 2, "--", ranks.program, "env"]
        jobs.append([spawn(command, {"SALT": 10 + salt})])
    table = ranks.table((HERE, 2))
    for salt in [20, 21]:
        env = {"SALT": salt, "HCCLX_JOB_TOKEN": salt}
        jobs.append([ranks.start("table", table, rank, env=env) for rank in range(2)])
    assert [len(succeed(job)) for job in jobs] == [2] * 8


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_rank_is_waited_for(ranks, port, late):
    table = ranks.table((HERE, 1), (HERE, 1), port=port)
    early = ranks.start("table", table, 1 - late)
    time.sleep(0.3)
    assert len(succeed([early, ranks.start("table", table, late)])) == 2


def test_a_rank_that_never_comes_is_named(job):
    start = job(4)
    waiting = [start(rank, env=LOGGED) for rank in range(2)]
    for process in waiting:
        wait_until_waiting(process)
    # The first rank to run out of time ends the wait for all.
    waiting.append(start(3, env={"HCCL_CONNECT_TIMEOUT": 1}))
    for process in waiting:
        text = fail(process, TIMEOUT)
        assert "rank 2 did not arrive" in text and "HCCL_CONNECT_TIMEOUT" in text


def test_an_absent_rank_zero_is_named_with_its_address(ranks, port):
    table = ranks.table((HERE, 1), (HERE, 1), port=port)
    text = fail(ranks.start("table", table, 1, env={"HCCL_CONNECT_TIMEOUT": 1}), TIMEOUT)
    assert f"rank 0 did not answer within 1 s (HCCL_CONNECT_TIMEOUT) at {HERE}:{port}" in text


def test_a_stopped_rank_zero_is_named(ranks):
    root, info = ranks.root(2)
    root.send_signal(signal.SIGSTOP)
    late = ranks.start("root", 1, 2, info, env={"HCCL_CONNECT_TIMEOUT": 1})
    assert "rank 0 did not answer" in fail(late, TIMEOUT)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_during_start_up_is_named(job, victim):
    start = job(4)
    processes = [start(rank, env=LOGGED) for rank in range(3)]
    for process in processes:
        wait_until_waiting(process)
    dead = processes.pop(victim)
    dead.kill()
    for process in processes:
        text = fail(process, REMOTE)
        assert f"rank {victim} " in text and f"pid {dead.pid}) died during start-up" in text


def test_a_duplicate_rank_is_named(job):
    start = job(3)
    processes = [start(0, env=LOGGED)]
    wait_until_waiting(processes[0])
    processes += [start(1), start(1)]
    for process in processes:
        text = fail(process, PARA)
        assert "duplicate rank" in text and all(name(1, twin) in text for twin in processes[1:])


def test_unequal_sizes_are_both_shown(ranks):
    root, info = ranks.root(2)
    for process in [root, ranks.start("root", 1, 3, info)]:
        text = fail(process, PARA)
        assert "pass the same number" in text and "rank 0" in text and "rank 1" in text


def test_bad_root_info_is_explained(ranks):
    root, info = ranks.root(2)
    assert "truncated" in fail(ranks.start("root", 1, 2, info[:256]), PARA)
    assert "rank 2 is not below" in fail(ranks.start("root", 2, 2, info), PARA)
    succeed([root, ranks.start("root", 1, 2, info)])
    assert "already used" in fail(ranks.start("root", 1, 2, info), TCP_CONNECT)


def test_bad_tables_and_variables_are_explained(ranks):
    table = ranks.table((HERE, 1))
    assert "rank 1 is not in rank table" in fail(ranks.start("table", table, 1), PARA)
    assert "HCCL_ALGO" in fail(ranks.start("table", table, 0, env={"HCCL_ALGO": "ring"}), PARA)
    assert "no launcher" in fail(ranks.start("env"), PARA)


def test_a_port_that_is_taken_is_named(ranks):
    with socket.create_server((HERE, 0)) as other:
        port = other.getsockname()[1]
        table = ranks.table((HERE, 1), (HERE, 1), port=port)
        assert f"{HERE}:{port} is in use" in fail(ranks.start("table", table, 0), UNAVAIL)


def test_a_rendezvous_that_gets_no_thread_tells_the_ranks(ranks, spawn, port, sanitized):
    if sanitized:
        pytest.skip("the sanitizers need threads of their own")
    # Root has no limit on threads.
    user = ["--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    limited = [*(["setpriv", *user] if os.geteuid() == 0 else []), "prlimit", "--nproc=1"]
    table = ranks.table((HERE, 1), (HERE, 1), port=port)
    other = ranks.start("table", table, 1)
    while not any(".lock." in name for name in unix_listeners(other)):
        time.sleep(0.01)
    root = spawn([*limited, ranks.program, "table", table, 0])
    text = fail(other, SYSCALL)
    assert f"pid {root.pid})" in text and "ulimit -u" in text
    assert "ulimit -u" in root.communicate(timeout=60)[0]


def test_jobs_back_to_back_reuse_a_port_even_after_a_kill(ranks, port):
    table = ranks.table((HERE, 1), (HERE, 1), port=port)
    chance = random.Random(1)
    for number in range(20):
        processes = [ranks.start("table", table, rank) for rank in range(2)]
        if number % 4 != 0:
            succeed(processes)
            continue
        time.sleep(chance.uniform(0, 0.02))
        for process in processes:
            process.kill()
            process.communicate()
