"""Jobs that are too large for one rank to hold a connection to every other."""

import json
import re
import resource
import subprocess

import pytest

E_PARA, E_TIMEOUT, E_REMOTE = 1, 9, 21
FAN_OUT, WINDOW = 16, 64
WAITING = "waiting for the other ranks"


@pytest.fixture
def waiting(scripted_ranks):
    """Ranks 0 to 17 of 19 at the rendezvous. Rank 1 came first, and relays for 16 and 17."""
    ranks = scripted_ranks(19, ASCEND_GLOBAL_LOG_LEVEL=1)
    init = f"init size=19 rank={{}} info={ranks[0].run('rootinfo').text}"
    for arrivals in ([1], [0, *range(2, FAN_OUT)], [16, 17]):
        for rank in arrivals:
            ranks[rank].tell(init.format(rank))
        for rank in arrivals:
            ranks[rank].await_log(WAITING if rank < FAN_OUT else ", through rank 1 (")
    return ranks, init


@pytest.mark.parametrize("victim", [0, 1, 17])
def test_a_death_anywhere_in_the_tree_is_named(waiting, victim):
    ranks, _ = waiting
    ranks[victim].kill()
    replies = ranks.but(victim, 18).blame(ranks[victim], saying=["died during start-up"])
    assert {reply.code for reply in replies} == {E_REMOTE}


def test_a_duplicate_is_named_to_all_of_the_tree(waiting):
    ranks, init = waiting
    ranks[18].tell(init.format(17))
    replies = ranks.blame(ranks[17], ranks[18], saying=["duplicate rank"])
    assert {reply.code for reply in replies} == {E_PARA}


def test_a_stopped_relay_is_named(waiting, scripted_ranks):
    ranks, init = waiting
    ranks[1].stop()
    (late,) = scripted_ranks(1, HCCL_CONNECT_TIMEOUT=1)
    reply = late.run(init.format(18))
    assert reply.code == E_TIMEOUT and reply.blames(ranks[1]) and "stopped" in reply.text, reply


def test_a_missing_rank_is_named_to_all_of_the_tree(scripted_ranks):
    ranks = scripted_ranks(FAN_OUT + 1, ASCEND_GLOBAL_LOG_LEVEL=1)
    init = f"init size=19 rank={{rank}} info={ranks[0].run('rootinfo').text}"
    ranks.tell(init)
    for rank in ranks:
        rank.await_log(WAITING)
    ranks += scripted_ranks(1, HCCL_CONNECT_TIMEOUT=1)
    ranks[-1].tell(init.format(rank=18))
    for reply in ranks.replies():
        assert reply.code == E_TIMEOUT and "rank 17 did not arrive" in reply.text, reply


def test_the_tree_crosses_hosts(job, network):
    hosts = network(3)
    job([hosts[rank % 3] for rank in range(FAN_OUT + 5)]).succeed("mix times=6 count=10")


def test_no_rank_keeps_a_connection_to_every_other(job, hcclx):
    ranks = job(WINDOW + 6, HCCL_ALGO="level0:ring")
    ranks.but(68).tell("hostbarrier ms=2000")
    # A rank may also name those that had given up before it came.
    assert all(f"pid {ranks[68].pid})" in reply.text for reply in ranks.but(68).replies())
    ranks.succeed("hostbarrier")
    status = subprocess.check_output([hcclx, "status", "--json", "--pid", str(ranks[0].pid)])
    (found,) = json.loads(status)["jobs"]
    assert len(found["communicators"][0]["ranks"]) == len(ranks)
    ranks[0].kill()
    ranks[40].stop()
    survivors = ranks.but(0, 40)
    assert survivors.succeed("shrink ms=3000") == [f"{rank}/68" for rank in range(68)]
    survivors.succeed("allreduce comm=small count=10")
    assert max(rank.count("fd") for rank in survivors) < 40
    survivors.but(33).tell("allreduce comm=small count=10")
    survivors[33].tell("allreduce comm=small count=11")
    for reply in survivors.replies():
        assert "disagree on the count" in reply.text and f"pid {survivors[33].pid}" in reply.text


def test_a_rank_that_misses_its_release_passes_the_barrier_too(job, network, sanitized):
    here, there = network(2)
    ranks = job([here] * (WINDOW + 1) + [there])
    slow, prompt = ranks[-1], ranks.but(WINDOW + 1)
    slow.tell("hostbarrier ms=60000")
    assert not slow.has_output(5 if sanitized else 1)  # It has arrived.
    slow.stop()
    prompt.succeed("hostbarrier")
    prompt.finish()
    slow.resume()
    assert slow.reply().code == 0


@pytest.fixture
def large(slow, scripted_ranks):
    """As scripted_ranks, on a machine where each rank seldom gets a core."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 4096:
        pytest.skip("the test's own pipes need ulimit -Hn 4096")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def start(size, **env):
        ranks = scripted_ranks(size, **env)
        for rank in ranks:
            rank.patience = 300
        return ranks

    return start


def start_and_recover(ranks):
    ranks.join().succeed("allreduce count=10")
    ranks.succeed("hostbarrier ms=120000")
    victim = len(ranks) // 3
    ranks[victim].kill()
    survivors = ranks.but(victim)
    survivors.tell("allreduce count=10")
    survivors.blame(ranks[victim], saying=["died"])
    numbers = [f"{rank}/{len(survivors)}" for rank in range(len(survivors))]
    assert survivors.succeed("shrink ms=120000") == numbers
    survivors.succeed("allreduce comm=small count=10")
    return survivors


def test_a_thousand_ranks_start_sum_name_a_killed_rank_and_shrink(large):
    ranks = large(1024)
    survivors = start_and_recover(ranks)
    print(f"most descriptors: {max(rank.count('fd') for rank in survivors)}")
    survivors.finish()


def test_start_up_and_shrink_need_fewer_descriptors_than_ranks(large, transport):
    ranks = large(400, HCCL_ALGO="level0:H-D_R")
    ranks.limit_descriptors(256)
    start_and_recover(ranks)


def test_no_ranks_bytes_grow_faster_than_the_job(large):
    def most_bytes(size):
        ranks = large(size, ASCEND_GLOBAL_LOG_LEVEL=0).join()
        ranks[size // 3].kill()
        survivors = ranks.but(size // 3)
        survivors.succeed("shrink ms=120000")
        survivors.succeed("destroy")
        survivors.succeed("destroy comm=small")
        logs = "".join(rank.log.read_text() for rank in survivors)
        most = []
        for who in ("the rendezvous server", "at the rendezvous this rank", "the control service"):
            pattern = (
                rf"{who} sent (\d+) bytes in (\d+) messages, and received (\d+) bytes in (\d+)"
            )
            rows = [tuple(map(int, row)) for row in re.findall(pattern, logs)]
            print(f"{size} ranks, {who}: bytes and messages sent and received, at most", end=" ")
            print(*map(max, zip(*rows, strict=True)))
            most.append(max(sent + received for sent, _, received, _ in rows))
        return most

    # Four times the ranks would give sixteen times the bytes if each got a list of all from one.
    for small, big in zip(most_bytes(128), most_bytes(512), strict=True):
        assert big < 8 * small


def test_a_first_alltoall_loses_no_connection(large, transport):
    # UCX connects each pair twice. On two cores, a heartbeat then waits half a minute for its turn.
    patient = {"HCCLX_HEARTBEAT_TIMEOUT": 200} if transport == "ucx" else {}
    large(320, **patient).join().succeed("alltoall count=4")
