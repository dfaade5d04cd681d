"""What the communicators of one process share, and how they stay within its descriptors."""

import itertools
import random

import pytest

LIMIT = 80


def test_communicators_of_the_same_processes_share_one_service(job):
    ranks = job(3)
    ranks.succeed("mix times=6")
    before = [(rank.count("fd"), rank.count("task")) for rank in ranks]
    members = [(2, 0, 1), (1, 2), (0,)]
    groups = {f"g{index}": ranks.only(*members[index % 3]) for index in range(30)}
    for key, group in groups.items():
        group.join(key).succeed(f"allreduce comm={key}")
    for rank, (descriptors, threads) in zip(ranks, before, strict=True):
        # A link may just be opening, and a stream's thread just ending.
        assert rank.count("fd") <= descriptors + 4 and rank.count("task") <= threads + 1

    # Each still fails alone, and outlives the communicator that started the service.
    groups["g0"].only(1).succeed("abort comm=g0")
    groups["g0"].but(1).tell("allreduce comm=g0")
    groups["g0"].but(1).blame(ranks[0], saying=["aborted", "rank 1 (", "rank 0 of the job"])
    ranks.succeed("destroy")
    groups["g3"].succeed("mix comm=g3 times=6")
    ranks[0].kill()
    groups["g3"].but(1).tell("allreduce comm=g3")
    groups["g3"].but(1).blame(ranks[0])
    groups["g1"].succeed("mix comm=g1 times=6")


def test_a_rank_that_was_given_up_can_be_in_a_new_communicator(job):
    ranks = job(3, HCCLX_HEARTBEAT_TIMEOUT=1.5)
    ranks[2].stop()
    ranks.but(2).tell("error ms=30000")
    ranks.but(2).blame(ranks[2], saying=["silent"])
    ranks[2].resume()
    ranks.join("again").succeed("mix comm=again times=6")


def groups_over_tcp(job, count, limited):
    ranks = job(3, HCCLX_TRANSPORT="tcp")
    ranks.only(*limited).limit_descriptors(LIMIT)
    keys = [f"g{index}" for index in range(count)]
    for index, key in enumerate(keys):
        ranks.succeed(f"split as={key} id={index} rank={{rank}} ranks=000102")
    return ranks, keys


@pytest.mark.parametrize("limited", [(0, 1, 2), (1,)])
def test_idle_sockets_close_and_connect_again(job, limited):
    ranks, keys = groups_over_tcp(job, 40, limited)
    choose = random.Random(1)
    for _ in range(2):
        # The ranks drift apart, so some requests to close meet bytes in flight.
        for key in choose.sample(keys, len(keys)):
            count = choose.choice([1, 1000, 100_000])
            ranks.tell(f"mix comm={key} times=4 count={count} seed={choose.randrange(1000)}")
        for _ in keys:
            ranks.succeed()
    assert max(ranks[rank].count("fd") for rank in limited) < LIMIT
    ranks[2].kill()
    ranks.but(2).tell(f"allreduce comm={keys[0]}")
    ranks.but(2).blame(ranks[2], saying=["died"])


def test_senders_may_run_ahead_on_more_groups_than_there_are_descriptors(job):
    ranks, keys = groups_over_tcp(job, 100, (0, 1, 2))
    for count in (7, 3000):
        for key in keys:
            ranks.but(1).succeed(f"send comm={key} root=1 count={count}")
    ranks.but(1).finish()
    for key in keys:
        for sender, count in itertools.product((0, 2), (7, 3000)):
            ranks.only(1).succeed(f"recv comm={key} root={sender} count={count}")


def test_a_group_that_a_peer_destroyed_long_ago_fails_at_once(job):
    ranks = job(2)
    for index in range(40):
        ranks.join(f"g{index}").succeed(f"allreduce comm=g{index}")
    for index in range(40):
        ranks.only(0).succeed(f"destroy comm=g{index}")
    ranks[1].tell("allreduce comm=g0")
    ranks.only(1).blame(ranks[0], saying=["destroyed"])


def test_a_peer_that_is_stopped_while_sockets_close_loses_nothing(job):
    ranks, keys = groups_over_tcp(job, 40, (0,))
    for key in keys[:15]:
        ranks.succeed(f"alltoall comm={key}")
    ranks[2].stop()
    for key in keys:
        ranks[0].tell(f"send comm={key} root=1")
        ranks[1].tell(f"recv comm={key} root=0")
        ranks.but(2).succeed()
    ranks.tell(f"alltoall comm={keys[0]}")
    assert not ranks[0].has_output(2.5)  # The request to close is repeated meanwhile.
    ranks[2].resume()
    ranks.succeed()
    for key in keys:
        ranks.succeed(f"alltoall comm={key}")
