"""Two jobs that start from one rank table never mix."""

import contextlib
import os
import socket
import threading

import pytest
from startup import (
    LOGGED,
    PARA,
    PAUSED,
    TIMEOUT,
    fail,
    succeed,
    wait_until_joined,
    wait_until_waiting,
)

HERE = "127.0.0.1"


def srun(step, tasks=2):
    place = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": tasks}
    return place | {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": step}


def torchrun(run):
    return {"TORCHELASTIC_RUN_ID": run, "RANK": 0, "WORLD_SIZE": 2}


def mpirun(job):
    return {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": job}


JOBS = [
    *(({name: 1}, {name: 2}) for name in ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID"]),
    *((launcher(1), launcher(2)) for launcher in [srun, torchrun, mpirun]),
]


@pytest.mark.parametrize(("ours", "theirs"), JOBS)
def test_a_rank_with_another_job_id_is_refused(ranks, port, ours, theirs):
    table = ranks.table((HERE, 1), (HERE, 1), port=port)
    root = ranks.start("table", table, 0, env=ours)
    assert "belongs to another job" in fail(ranks.start("table", table, 1, env=theirs), PARA)
    succeed([root, ranks.start("table", table, 1, env=ours)])


def test_jobs_with_different_ids_share_a_host(ranks):
    table = ranks.table((HERE, 2))
    envs = [{"SLURM_JOB_ID": job, "SALT": job} for job in (1, 2)]
    early = ranks.start("table", table, 1, env=envs[0])
    succeed([ranks.start("table", table, rank, env=envs[1]) for rank in range(2)])
    succeed([ranks.start("table", table, 0, env=envs[0]), early])


@pytest.mark.parametrize(
    "envs",
    [
        [{"SLURM_JOB_ID": 1}, {}],  # A batch script that reaches the other host by ssh.
        [srun(step, tasks=1) for step in range(2)],
        [{"SLURM_JOB_ID": job, "SLURM_JOB_NUM_NODES": 1} for job in range(2)],
    ],
)
def test_an_id_that_covers_only_one_host_does_not_split_a_job(ranks, port, envs):
    table = ranks.table((HERE, 1), (HERE, 1), port=port)
    succeed([ranks.start("table", table, rank, env=env) for rank, env in enumerate(envs)])


@pytest.mark.parametrize("servers", [[(HERE, 2)], [(HERE, 1), (HERE, 1)]])
@pytest.mark.parametrize("taken", [0, 1])
def test_a_late_duplicate_fails_the_running_job(ranks, port, servers, taken):
    table = ranks.table(*servers, port=port)
    running = [ranks.start("table", table, rank, **PAUSED) for rank in range(2)]
    wait_until_joined(running)
    duplicate = ranks.start("table", table, taken)
    words = f"pid {running[taken].pid}) has a duplicate, pid {duplicate.pid}"
    assert words in fail(duplicate, PARA)
    for process in running:
        os.write(process.stdin.fileno(), b"\n")
    for process in running:
        output = fail(process, PARA)
        assert words in output and "HCCLX_JOB_TOKEN" in output


def test_each_rank_calls_from_its_address_in_the_table(ranks, port):
    table = ranks.table((HERE, 1), ("127.0.0.2", 1), port=port)
    with socket.create_server((HERE, port)) as impostor:
        impostor.settimeout(60)
        rank = ranks.start("table", table, 1)
        connection, (ip, _) = impostor.accept()
        with connection:
            assert ip == "127.0.0.2"
            # A listener that cannot prove the secret is told nothing more.
            assert len(connection.recv(88, socket.MSG_WAITALL)) == 88
            connection.sendall(bytes(64))
            assert connection.recv(1) == b""
    assert "belongs to another job" in fail(rank, PARA)


def test_a_recorded_greeting_admits_nobody(ranks, port):
    table = ranks.table((HERE, 1), (HERE, 1), port=port)
    root = ranks.start("table", table, 0, env=LOGGED)
    wait_until_waiting(root)
    recorded = []

    def relay(listener):
        with listener.accept()[0] as caller, socket.create_connection((HERE, port)) as server:
            recorded.append(caller.recv(88, socket.MSG_WAITALL))
            server.sendall(recorded[0])
            caller.sendall(server.recv(64, socket.MSG_WAITALL))
            recorded.append(caller.recv(32, socket.MSG_WAITALL))
            recorded.append(caller.recv(4096))  # The request to join, which goes no further.

    with socket.create_server((HERE, 0)) as listener:
        listener.settimeout(60)
        thread = threading.Thread(target=relay, args=[listener])
        thread.start()
        env = {"HCCLX_ROOT_ADDR": f"{HERE}:{listener.getsockname()[1]}", "HCCL_CONNECT_TIMEOUT": 1}
        fail(ranks.start("table", table, 1, env=env), TIMEOUT)
        thread.join()
    hello, proof, join = recorded
    with socket.create_connection((HERE, port), timeout=60) as replay:
        replay.sendall(hello)
        assert len(replay.recv(64)) == 64
        replay.sendall(proof + join)
        with contextlib.suppress(ConnectionResetError):
            assert replay.recv(1) == b""
    succeed([root, ranks.start("table", table, 1)])
