"""Ranks with the variables that Slurm and MPICH give them."""

import fcntl
import os
import termios

from startup import PARA, fail, succeed


def slurm_task(rank):
    return {
        "SLURM_PTY_PORT": 40405,
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": 1,
        "SLURM_STEP_NUM_NODES": 1,
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_PROCID": rank,
    }


def test_tasks_that_were_started_from_a_slurm_shell_are_ranks(ranks):
    assert len(succeed([ranks.start("env", env=slurm_task(rank)) for rank in range(2)])) == 2


def test_a_program_that_is_typed_into_a_slurm_shell_is_not(ranks):
    master, terminal = os.openpty()
    process = ranks.start(
        "env", env=slurm_task(0), preexec_fn=lambda: fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    )
    assert "no launcher" in fail(process, PARA)
    os.close(master)
    os.close(terminal)


def test_mpich_with_a_pmi_port_needs_only_the_size(ranks):
    def start(rank, **more):
        env = {"PMI_PORT": "127.0.0.1:1", "PMI_ID": rank, "MPI_LOCALRANKID": rank}
        job = {"MPI_LOCALNRANKS": 2, "I_MPI_HYDRA_UUID": os.getpid()}
        return ranks.start("env", env=env | job | more)

    assert "-pmi-port does not tell ranks how many" in fail(start(0), PARA)
    assert len(succeed([start(rank, WORLD_SIZE=2) for rank in range(2)])) == 2
