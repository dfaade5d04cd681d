"""Ranks that make different calls all get an error that shows both, and names the minority."""

import time

import pytest

INT32, FP16, FP32, BF16 = 2, 3, 4, 11
MAX = 2
E_PARA = 1


@pytest.mark.parametrize(
    ("odd", "usual", "saying"),
    [
        ("allreduce count=1000", "allreduce count=998", ["the count", "(1000 int32", "(998 int32"]),
        ("allreduce count=1", "allreduce count=1000000", ["(1 int32", "(1000000 int32"]),
        (f"allreduce type={BF16}", f"allreduce type={FP16}", ["data type", "bfp16", " fp16"]),
        (f"allreduce type={INT32}", f"allreduce type={FP32}", ["data type", "int32", "fp32"]),
        (f"allreduce op={MAX}", "allreduce", ["the reduction", "max", "sum"]),
        ("broadcast root=1", "allreduce", ["the operation", "broadcast 101", "allreduce 101"]),
        ("barrier", "allgather", ["the operation", "barrier 101", "allgather 101"]),
    ],
)
def test_the_odd_rank_is_named(job, transport, odd, usual, saying):
    ranks = job(4)
    ranks.succeed("allreduce times=100 count=8")
    ranks[0].tell(odd)
    ranks.but(0).tell(usual)
    ranks.blame(ranks[0], saying=[*saying, '"world"', "parted after allreduce 100"])
    assert [reply.code for reply in ranks.run("error")] == [E_PARA] * 4
    ranks.finish()
    assert [rank.log.read_text().count("disagree") for rank in ranks] == [1] * 4


def test_the_majority_is_awaited(job):
    ranks = job(5)
    ranks.succeed("allreduce")
    ranks[3].tell("allreduce count=7")
    ranks[4].tell("allreduce")
    time.sleep(0.25)
    ranks.only(0, 1, 2).tell("allreduce")
    ranks.blame(ranks[3])


def test_each_of_two_ranks_takes_itself_for_the_root(job, transport):
    ranks = job(2)
    ranks.tell("reduce root={rank}")
    ranks.blame(*ranks, saying=["the root", "root 0", "root 1", "reduce 1"])


def test_ranks_that_only_sent_learn_by_their_next_call(job, transport):
    ranks = job(2)
    ranks.succeed("allreduce")
    ranks.run("broadcast count=4 root={rank}")
    ranks.tell("allreduce")
    ranks.blame(*ranks, saying=["the root", "broadcast 2"])


@pytest.mark.parametrize("first", [0, 1])
def test_a_rank_that_an_error_stopped_may_have_made_fewer_calls(job, first):
    ranks = job(2)
    ranks.split("other", 0, 1)
    ranks.only(0).succeed("broadcast count=4 comm=other")
    ranks.tell("allreduce count=1{rank}")
    ranks.blame(*ranks, saying=["the count"])
    ranks.only(first).succeed("destroy comm=other")
    ranks.but(first).succeed("destroy comm=other")


@pytest.mark.parametrize("attempt", range(4))
def test_ranks_that_only_sent_and_exit_together_log_it(job, attempt):
    ranks = job(2)
    ranks.succeed("allreduce")
    ranks.run("broadcast count=4 root={rank}")
    ranks.finish()
    assert "disagree on the root" in "".join(rank.log.read_text() for rank in ranks)


@pytest.mark.parametrize("then", ["error", "destroy", "exit"])
def test_a_zero_count_is_a_disagreement_too(job, then):
    ranks = job(3)
    ranks.succeed("allreduce")
    ranks.only(1).succeed("allreduce count=0")
    ranks[1].tell(then)
    ranks.but(1).tell("allreduce")
    ranks.but(1).blame(ranks[1], saying=["0 elements", "1000 int32"])


def test_different_algorithms_are_reported(scripted_ranks, transport):
    ranks = scripted_ranks(3, HCCL_ALGO="level0:fullmesh")
    ranks += scripted_ranks(1, HCCL_ALGO="level0:ring")
    ranks.join().tell("allreduce count=100000")
    ranks.blame(ranks[3], saying=["HCCL_ALGO", "with ring", "with mesh"])


def test_a_send_and_its_receive_are_compared(job, transport):
    ranks = job(2)
    ranks[0].tell("send root=1 count=9")
    ranks[1].tell("recv root=0 count=5")
    ranks.only(1).blame(*ranks, saying=["send to rank 1 (9 int32", "receive from rank 0 (5 int32"])


def test_calls_before_the_faulty_one_still_succeed(job):
    ranks = job(3)
    ranks.succeed("allreduce")
    ranks.only(0, 1).succeed("broadcast count=4")
    ranks.only(0, 1).run("allreduce count=1{rank}")
    assert ranks[2].run("error ms=20000").code == E_PARA
    assert ranks[2].run("broadcast count=4").code == 0
    assert "disagree" in ranks[2].run("allreduce").text


def test_threads_that_issue_in_different_orders(job):
    ranks = job(2)
    ranks.split("a", 0, 1)
    ranks.split("b", 0, 1)
    ranks.tell("alltoall comm=a count=10 times=200 thread=1")
    ranks.tell("alltoall comm=b count=30000 times=20 thread=1")
    ranks.succeed()
    ranks.succeed()
    ranks.tell("alltoall count=1{rank} thread=1")
    ranks.tell("alltoall count=2{rank} thread=1")
    ranks.blame(*ranks, saying=["the count"])
    ranks.blame(*ranks, saying=["the count"])
