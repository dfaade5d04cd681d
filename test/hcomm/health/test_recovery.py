"""Abort, shrink and the two barriers."""

import subprocess
import time

import pytest

E_UNAVAIL, E_TIMEOUT = 7, 9


def test_abort_needs_no_peer_and_reaches_all(job, transport):
    ranks = job(4)
    ranks.succeed("allreduce")
    ranks[3].stop()
    ranks.but(3).tell("allreduce thread=1")
    time.sleep(0.1)
    ranks[0].tell("abort")
    done, failed = sorted([ranks[0].reply(), ranks[0].reply()])
    assert done.code == 0 and "aborted" in failed.text
    ranks.only(1, 2).blame(ranks[0], saying=["aborted"])
    ranks.but(3).succeed("destroy")
    ranks.but(3).finish()


def test_abort_after_a_death_still_names_the_dead(job):
    ranks = job(4)
    ranks.succeed("hostbarrier")
    ranks[1].kill()
    others = ranks.but(1)
    others.run("error ms=20000")
    others.succeed("abort")
    others.tell("allreduce")
    others.blame(ranks[1])


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_shrink_and_release_the_parent_as_they_like(job, transport, victim):
    ranks = job(4)
    ranks.tell("mix times=1000000000")
    ranks[victim].kill()
    others = ranks.but(victim)
    others.blame(ranks[victim])
    others.shrink()
    others.only(0).succeed("destroy")
    others.only(1).succeed("abort")
    assert "shrunk already" in others[2].run("shrink as=again").text
    others.succeed("mix comm=small times=8")
    others.succeed("hostbarrier comm=small")
    others.succeed("error comm=small")
    others.finish()


@pytest.mark.parametrize("second", [0, 1, 4])
def test_shrink_survives_another_death(job, second):
    """Rank 0 leads the others, rank 1 follows it, and rank 4 is still awaited."""
    ranks = job(6)
    ranks[2].kill()
    ranks.but(2, 4, 5).tell("shrink")
    time.sleep(0.2)
    ranks[second].kill()
    ranks.only(*{4, 5} - {second}).tell("shrink")
    ranks.but(2, second).finish_shrink()


def test_a_job_shrinks_down_to_its_last_rank(job):
    ranks = job(3)
    ranks[0].kill()
    ranks.but(0).succeed("shrink as=two")
    ranks[1].kill()
    ranks.only(2).shrink("comm=two")


def test_a_rank_that_comes_too_late_is_left_out(job):
    ranks = job(3)
    ranks.but(0).shrink("ms=1000")
    assert "gone on without this one" in ranks[0].run("shrink").text


def test_a_minority_does_not_go_on_alone(job):
    ranks = job(3)
    ranks[0].tell("shrink ms=100")
    ranks.only(0).blame(ranks[1], ranks[2], saying=["only 1 of the 3"])
    ranks.shrink()


@pytest.mark.parametrize(("places", "winners"), [((0, 1, 1), (1, 2)), ((0, 1, 0, 1), (0, 2))])
def test_one_side_of_a_partition_goes_on(job, network, places, winners):
    hosts = network(2)
    ranks = job([hosts[place] for place in places])
    ranks.succeed("allreduce")
    hosts[1].cut()
    ranks.tell("shrink ms=500")
    ranks.only(*winners).finish_shrink()
    for reply in ranks.but(*winners).replies():
        assert reply.code == E_UNAVAIL
        assert all(f"pid {ranks[rank].pid})" in reply.text for rank in winners)
    hosts[1].restore()
    assert {reply.code for reply in ranks.but(*winners).run("shrink ms=0")} == {E_UNAVAIL}


@pytest.mark.parametrize("absent", [0, 2])
def test_a_host_barrier_names_who_is_missing_and_can_be_retried(job, absent):
    ranks = job(4)
    ranks.but(absent).tell("hostbarrier ms=500")
    replies = ranks.but(absent).blame(ranks[absent], saying=["is missing"])
    assert {reply.code for reply in replies} == {E_TIMEOUT}
    ranks.succeed("hostbarrier")
    ranks.succeed("allreduce")


@pytest.mark.parametrize("how", ["_exit", "destroy comm=a"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_host_barrier_does_not_wait_for_the_departed(job, how, victim):
    ranks = job(4)
    ranks.split("a", 0, 1, 2, 3)
    ranks.but(victim).tell("hostbarrier comm=a ms=1000000")
    ranks[victim].tell(how)
    ranks.but(victim).blame(ranks[victim])


@pytest.mark.parametrize("barrier", ["hostbarrier", "barrier"])
def test_no_rank_leaves_a_barrier_early(job, barrier):
    ranks = job(4)
    ranks.split("a", 0, 1, 2, 3)
    ranks.tell("allreduce times=300 thread=1" + (" comm=a" if barrier == "barrier" else ""))
    ranks.but(2).tell(barrier)
    ranks.succeed()
    time.sleep(0.1)
    assert all(rank.busy() for rank in ranks)
    ranks[2].tell(barrier)
    ranks.succeed()


def test_barriers_on_another_stream_disturb_no_allreduce(job, transport):
    job(3).succeed("interleave times=500 count=300")


def test_memory_does_not_grow_with_the_number_of_calls(job, unsanitized):
    ranks = job(2)
    ranks.succeed("mix times=1000 count=4")
    before = ranks[0].resident_bytes()
    ranks.succeed("mix times=10000 count=4")
    assert ranks[0].resident_bytes() - before < 100_000


def test_the_example_loses_a_rank_and_finishes(hcclx, build_dir, spawn):
    command = [hcclx, "run", "-n", 4, "--keep-going", "--", build_dir / "bin" / "survive"]
    process = spawn(command, {"HCCLX_FAULT": "kill:rank=2:call=6"}, stderr=subprocess.DEVNULL)
    output = process.communicate(timeout=60)[0]
    # Step s sums s * (1 + 2 + ... + 1000), however many ranks share the work.
    total = sum(range(1, 11)) * sum(range(1, 1001))
    assert output.count(f"of 3 finished with {total}") == 3, output
