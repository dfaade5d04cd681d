"""Ranks that die, leave, fall silent or never make the call are named, and nobody else is."""

import time
from pathlib import Path

import pytest

E_UNAVAIL, E_TIMEOUT, E_REMOTE = 7, 9, 21
ACL_TASK_TIMEOUT, ACL_INTERNAL_ERROR = 107020, 507000
FOR_EVER = "times=1000000000"


@pytest.mark.parametrize("victim", [0, 3])
def test_a_rank_killed_in_mid_transfer(job, transport, victim):
    ranks = job(6, HCCL_ALGO="level0:ring")
    ranks.succeed("allreduce")
    ranks.tell(f"allreduce count=300000 {FOR_EVER}")
    time.sleep(0.1)
    ranks[victim].kill()
    survivors = ranks.but(victim)
    survivors.blame(ranks[victim], saying=[f"rank {victim} (host", "died", "allreduce"])
    survivors.succeed("destroy")
    survivors.finish()


def test_idle_survivors_hear_of_a_death(job):
    ranks = job(8)
    ranks.succeed("hostbarrier")
    ranks[5].kill()
    ranks.but(5).tell("error ms=20000")
    assert {reply.code for reply in ranks.but(5).blame(ranks[5])} == {E_REMOTE}


def test_a_death_before_any_link_exists(job, transport):
    ranks = job(4)
    ranks[0].kill()
    ranks.but(0).tell("allreduce")
    ranks.but(0).blame(ranks[0])


def test_a_death_before_the_rank_has_spoken_to_anyone(scripted_ranks, sanitized):
    ranks = scripted_ranks(3)
    init = f"init size=3 rank={{}} info={ranks[0].run('rootinfo').text}"
    ranks[1].tell(init.format(1))
    ranks[1].await_rest(sanitized)
    ranks[1].stop()
    for rank in (0, 2):
        ranks[rank].tell(init.format(rank))
    ranks.but(1).succeed()
    ranks[1].kill()
    ranks.but(1).tell("error ms=20000")
    ranks.but(1).blame(ranks[1], saying=["died"])


def test_ranks_that_leave_at_once_are_not_taken_for_dead(scripted_ranks):
    ranks = scripted_ranks(8)
    ranks.tell(f"init size=8 rank={{rank}} info={ranks[0].run('rootinfo').text}")
    ranks.only(1, 2, 3, 4).tell("destroy")
    ranks.only(5, 6, 7).tell("exit")
    ranks.succeed()
    ranks.only(0).succeed("error ms=800")


def test_a_death_is_not_hidden_by_a_late_rank(job):
    ranks = job(4)
    ranks.succeed("allreduce")
    ranks.only(0, 3).tell("allreduce")
    ranks[2].kill()
    ranks.only(0, 3).blame(ranks[2])


@pytest.mark.parametrize(("how", "saying"), [("exit", "exited"), ("destroy", "destroyed")])
def test_a_rank_that_leaves_too_soon(job, transport, how, saying):
    ranks = job(4)
    ranks.succeed("allreduce times=3")
    ranks.but(2).tell("allreduce")
    ranks[2].tell(how)
    ranks.but(2).blame(ranks[2], saying=[saying, "last call was allreduce 3"])


def test_a_death_in_a_mesh_fails_only_its_row_and_column(job):
    ranks = job(16)
    rows = [ranks.split("row", *range(row, row + 4)) for row in range(0, 16, 4)]
    columns = [ranks.split("column", *range(column, 16, 4)) for column in range(4)]
    ranks.succeed("allreduce comm=row")
    ranks.succeed("allreduce comm=column")
    ranks[6].kill()
    for key, groups, hit, place in (("row", rows, 1, 2), ("column", columns, 2, 1)):
        groups[hit].but(place).tell(f"allreduce comm={key}")
        groups[hit].but(place).blame(ranks[6])
        for group in groups[:hit] + groups[hit + 1 :]:
            group.succeed(f"allreduce comm={key}")


def test_a_rank_that_destroys_one_group_too_soon(job):
    ranks = job(3)
    group = ranks.split("a", 2, 0)
    group.only(0).succeed("destroy comm=a")
    group[1].tell("allreduce comm=a")
    group.only(1).blame(ranks[2], saying=["destroyed", "rank 0 (", "rank 2 of the job"])
    ranks.succeed("allreduce")


@pytest.mark.parametrize("how", ["exit", "_exit"])
def test_a_rank_that_has_done_its_part_may_go(job, transport, how):
    ranks = job(3)
    ranks.succeed("allreduce")
    ranks.only(0).succeed("broadcast count=4")
    ranks[0].tell(how)
    assert ranks[0].process.wait() == 0
    time.sleep(0.2)
    ranks.but(0).succeed("broadcast count=4")
    if how == "exit":
        ranks.but(0).succeed("error")
    ranks.but(0).finish()
    assert [rank.log.read_text() for rank in ranks] == [""] * 3


def test_a_rank_that_never_makes_the_call(job, transport):
    ranks = job(4, HCCL_ALGO="level0:ring")
    ranks.succeed("allreduce times=9")
    ranks.succeed("limit ms=2000")
    started = time.monotonic()
    others = ranks.but(2)
    others.tell("allreduce")
    saying = ["rank 2 (", '"world"', "has not entered allreduce 10", "last call was allreduce 9"]
    assert all(reply.time > started + 1.9 for reply in others.blame(ranks[2], saying=saying))
    assert {reply.code for reply in ranks.run("error ms=20000")} == {E_TIMEOUT}
    assert [rank.log.read_text().count("warning") for rank in ranks] == [1, 1, 0, 1]


@pytest.mark.parametrize("one_job", [True, False])
def test_a_chain_of_waits_is_followed_across_communicators(job, scripted_ranks, one_job):
    if one_job:
        ranks = job(3)
        first, second = ranks.split("A", 0, 1), ranks.split("B", 1, 2)
    else:
        ranks = scripted_ranks(3)
        first, second = ranks.only(0, 1).join("A"), ranks.only(1, 2).join("B")
    first.succeed("limit comm=A ms=1500")
    second[0].tell("allreduce comm=B")
    first[0].tell("allreduce comm=A")
    (reply,) = first.only(0).blame(ranks[1], ranks[2], saying=['communicator "B"'])
    assert f"pid {ranks[2].pid}" in reply.text.split("where")[-1]


def test_a_cause_outlives_the_rank_that_failed_of_it(job):
    ranks = job(3)
    ranks.split("A", 0, 1)
    ranks.split("B", 1, 2)
    ranks[0].tell("allreduce comm=A")
    ranks[2].kill()
    assert ranks[1].run("allreduce comm=B").blames(ranks[2])
    ranks[1].tell("exit")
    ranks.only(0).blame(ranks[1], ranks[2], saying=["its last error was"])


def test_a_deadlock_names_every_rank_in_the_cycle(job):
    ranks = job(2)
    ranks.succeed("limit ms=1500")
    ranks[0].tell("recv root=1")
    ranks[1].tell("allreduce")
    ranks.blame(*ranks, saying=["cycle"])


def test_a_stopped_rank_is_named_and_stays_out(job, transport):
    ranks = job(8, HCCLX_HEARTBEAT_TIMEOUT=2)
    ranks.succeed("allreduce")
    ranks[5].stop()
    others = ranks.but(5)
    others.tell("allreduce")
    others.blame(ranks[5], saying=["silent for 2.0 s", "HCCLX_HEARTBEAT_TIMEOUT"])
    others.shrink()
    others.finish()
    ranks[5].resume()
    assert ranks[5].run("shrink ms=100").code == E_UNAVAIL


def test_idle_ranks_name_two_stopped_neighbours(job):
    ranks = job(6, HCCLX_HEARTBEAT_TIMEOUT=2)
    ranks.succeed("error ms=1000")
    stopped_at = time.monotonic()
    ranks[2].stop()
    ranks[3].stop()
    others = ranks.but(2, 3)
    for reply in others.run("error ms=20000"):
        assert reply.blames(ranks[2]) or reply.blames(ranks[3]), reply
        assert reply.time > stopped_at + 1.9
    others.shrink()


def test_without_heartbeats_a_stopped_rank_may_come_back(job):
    ranks = job(3, HCCLX_HEARTBEAT_TIMEOUT=0)
    ranks[1].stop()
    ranks.but(1).tell("allreduce")
    time.sleep(1.5)
    ranks[1].resume()
    ranks[1].tell("allreduce")
    ranks.succeed()


def test_neither_a_slow_rank_nor_a_paused_job_counts_as_dead(job):
    ranks = job(3, HCCLX_HEARTBEAT_TIMEOUT=1.5)
    ranks.but(1).tell("allreduce")
    time.sleep(2)
    for rank in ranks:
        rank.stop()
    time.sleep(2)
    for rank in ranks:
        rank.resume()
    ranks[1].tell("allreduce")
    ranks.succeed()
    ranks.succeed("error ms=300")


def test_an_idle_job_is_quiet_whatever_its_size(job, unsanitized):
    ranks = job(16)
    ranks.succeed("error ms=200")
    before = sum(rank.cpu_seconds() for rank in ranks)
    time.sleep(1.5)
    assert sum(rank.cpu_seconds() for rank in ranks) - before < 0.01 * 1.5 * len(ranks)
    for rank in ranks:
        links = [path.readlink().name for path in Path(f"/proc/{rank.pid}/fd").iterdir()]
        assert sum(link.startswith("socket") for link in links) <= 8


def test_forks_and_signals_harm_nobody(job, transport):
    # In a child, what only the parent's service thread points to looks like a leak.
    ranks = job(3, ASAN_OPTIONS="detect_leaks=0")
    ranks.succeed("allreduce")
    ranks.succeed("fork")
    ranks.succeed("interrupts")
    ranks.succeed("mix times=30 count=50000")
    ranks.succeed("hostbarrier")
    ranks.succeed("error")
    ranks.only(1).succeed("fork linger=1")
    ranks[1].kill()
    ranks.but(1).tell("alltoall count=500000")
    ranks.but(1).blame(ranks[1])
    ranks.but(1).finish()


@pytest.mark.parametrize(
    ("kind", "limits", "saying"),
    [
        ("kill", {}, "died"),
        ("stall", {"HCCL_EXEC_TIMEOUT": 2}, "is not running allreduce 4"),
        ("disconnect", {"HCCLX_HEARTBEAT_TIMEOUT": 1.5}, "cut off"),
    ],
)
def test_injected_faults(job, kind, limits, saying):
    ranks = job(3, HCCLX_FAULT=f"delay:rank=0:call=2:ms=200, {kind}:call=4:rank=1", **limits)
    started = ranks.tell("allreduce times=3")
    assert all(reply.code == 0 and reply.time > started + 0.15 for reply in ranks.replies())
    ranks.tell("allreduce")
    ranks.but(1).blame(ranks[1], saying=[saying])
    assert f"HCCLX_FAULT injects {kind}" in ranks[1].log.read_text()
    if kind != "kill":
        assert ranks[1].reply().code == (
            ACL_TASK_TIMEOUT if kind == "stall" else ACL_INTERNAL_ERROR
        )
        ranks[1].tell("exit")
    ranks.but(1).shrink("ms=1000")


@pytest.mark.parametrize(
    "text", ["kill", "melt:rank=0:call=1", "delay:rank=0:call=1", "kill:rank=0:call=0"]
)
def test_a_bad_fault_is_refused(scripted_ranks, text):
    (rank,) = scripted_ranks(1, HCCLX_FAULT=text)
    reply = rank.run(f"init size=1 rank=0 info={rank.run('rootinfo').text}")
    assert reply.code == 1 and "HCCLX_FAULT" in reply.text and "kill:rank=R:call=N" in reply.text


def test_either_rank_sends_and_exits_before_the_other_makes_a_call(job, transport):
    for sender in (0, 1):
        ranks = job(2)
        ranks.only(sender).succeed(f"send count=8 root={1 - sender}")
        ranks.only(sender).finish()
        ranks.but(sender).succeed(f"recv count=8 root={sender}")
