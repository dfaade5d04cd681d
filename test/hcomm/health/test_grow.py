"""New processes join a running communicator. SOAK_SEED chooses other random kills."""

import os
import random
import time

import pytest

E_PARA = 1
WAITING = "waiting for the other ranks"
FIRST = int(os.environ.get("SOAK_SEED", "0"))


class Attempt:
    """One attempt to add `new` to `old`. Calls of `grow` and `join` take indices."""

    def __init__(self, old, new, options=""):
        self.old, self.new, self.all = old, new, type(old)(old + new)
        self.words = f"size={len(self.all)} info={old[0].run('rootinfo').text} {options}"

    def grow(self, *ranks):
        (self.old.only(*ranks) if ranks else self.old).tell(f"grow {self.words}")
        return self

    def join(self, *indices):
        for index in indices or range(len(self.new)):
            self.new[index].tell(f"join rank={len(self.old) + index} {self.words}")
        return self


def go_on(ranks, key="large"):
    """These ranks, in this order and with no others, have got a communicator that works."""
    assert ranks.succeed() == [f"{rank}/{len(ranks)}" for rank in range(len(ranks))]
    ranks.succeed(f"mix comm={key} times=8")


def test_a_job_shrinks_and_grows_again_and_again(job, scripted_ranks, transport):
    ranks = job(3)
    for victim, added in [(0, 1), (2, 2), (1, 1)]:
        ranks[victim].kill()
        old, survivors = ranks, ranks.but(victim)
        survivors.shrink()
        places = [survivors[0].run(f"translate to=small rank={n}").text for n in range(len(old))]
        assert places == [str(survivors.index(rank) if rank in survivors else -1) for rank in old]
        survivors.succeed("destroy")
        ranks = Attempt(survivors, scripted_ranks(added), "comm=small as=world").join().grow().all
        go_on(ranks, "world")
        assert "grown already" in survivors[0].run("shrink comm=small").text
        survivors.succeed("destroy comm=small")
        ranks.succeed("hostbarrier")
    assert ranks[0].count("task") <= 4  # No service of an earlier job is left.
    ranks.finish()


def test_a_job_on_one_host_grows_to_another(job, scripted_ranks, network):
    hosts = network(2)
    go_on(Attempt(job([hosts[0]] * 2), scripted_ranks([hosts[1]] * 2)).grow().join().all)


def test_the_old_ranks_go_on_if_a_new_one_never_comes(job, scripted_ranks):
    attempt = Attempt(job(2), scripted_ranks(2), "ms=1500").join(0).grow()
    go_on(attempt.old)
    assert "rank 3 did not arrive" in attempt.new[0].reply().text
    assert all("rank 3 did not arrive" in rank.log.read_text() for rank in attempt.old)


def test_the_timeout_may_exceed_the_one_for_connecting(job, scripted_ranks):
    attempt = Attempt(job(2, HCCL_CONNECT_TIMEOUT=2), scripted_ranks(1), "ms=60000").grow()
    assert not attempt.old[0].has_output(2.5)
    go_on(attempt.join().all)


@pytest.mark.parametrize("victim", [0, 1, 3])
def test_a_death_at_the_rendezvous_leaves_the_old_survivors(job, scripted_ranks, victim):
    logged = {"ASCEND_GLOBAL_LOG_LEVEL": 1}
    attempt = Attempt(job(3, **logged), scripted_ranks(3, **logged))
    for rank in attempt.old:
        rank.log.write_text("")
    attempt.grow().join(0, 1)
    for rank in attempt.all[:5]:
        rank.await_log(WAITING)
    attempt.all[victim].kill()
    go_on(attempt.old.but(victim))
    for reply in attempt.new.but(2, victim - 3).replies():
        assert reply.code > 0 and f"pid {attempt.all[victim].pid}) died" in reply.text, reply


def test_a_rank_that_shrinks_instead_gets_the_same_communicator(job, scripted_ranks):
    attempt = Attempt(job(3), scripted_ranks(1), "ms=1000000").grow(0, 2).join()
    attempt.old[1].tell("shrink as=large")
    go_on(attempt.old)


def test_a_rank_that_dies_once_all_have_met_leaves_nobody_alone(job, scripted_ranks):
    attempt = Attempt(job(2), scripted_ranks(2, ASCEND_GLOBAL_LOG_LEVEL=1)).join(1)
    attempt.new[1].await_log(WAITING)
    attempt.new[1].stop()
    attempt.old.tell(f"grow thread=1 {attempt.words}")
    attempt.join(0)
    # The old ranks have decided, and wait for the stopped one.
    assert "HcclxCommGrow was called" in attempt.old[0].run("error ms=30000").text
    attempt.new[1].kill()
    assert attempt.new[0].reply().blames(attempt.new[1])
    assert attempt.old.succeed() == ["0/4", "1/4"]
    attempt.old.tell("allreduce comm=large")
    attempt.old.blame(attempt.new[1])
    attempt.old.shrink("comm=large")


def test_bad_arguments_lose_nothing(job, scripted_ranks):
    ranks, new = job(2), scripted_ranks(1)
    for rank, command, words in [
        (ranks[0], "grow size=2", "old and new ranks together"),
        (ranks[0], "grow size=3 ms=-2", "below -1"),
        (ranks[0], "translate to=world rank=2", "not below"),
        (new[0], "join size=3 rank=0", "after the old ones"),
        (new[0], "join size=3 rank=3", "not below"),
        (new[0], "join size=3 rank=2", "root info is truncated"),
    ]:
        reply = rank.run(command)
        assert reply.code == E_PARA and words in reply.text, reply
    ranks.succeed("allreduce")
    attempt = Attempt(ranks, new).grow()
    assert "duplicate rank" in new[0].run(f"join rank=1 {attempt.words}").text
    go_on(ranks)
    assert all("goes on without new ranks" in rank.log.read_text() for rank in ranks)


def kill_during_growth(job, scripted_ranks, seed):
    choose = random.Random(seed)
    env = {"HCCLX_TRANSPORT": choose.choice(["dma", "tcp"])}
    old, new = job(choose.randint(2, 5), **env), scripted_ranks(choose.randint(1, 3), **env)
    new.succeed("interrupts")  # They have started.
    attempt = Attempt(old, new, "ms=3000").join().grow()
    victim = choose.choice(attempt.all)
    time.sleep(choose.choice([0.004, 0.015, 0.05]) * choose.random())
    victim.kill()

    replies = {rank: rank.reply() for rank in attempt.all if rank is not victim}
    assert all(reply.code == 0 for rank, reply in replies.items() if rank in old), replies
    holders = type(old)(rank for rank, reply in replies.items() if reply.code == 0)
    (size,) = {int(replies[rank].text.split("/")[1]) for rank in holders}
    print(f"seed {seed}: {len(old)} + {len(new)} became {size}, held by {len(holders)}")
    if size == len(attempt.all):
        assert all(replies[rank].text == f"{attempt.all.index(rank)}/{size}" for rank in holders)
    else:
        assert not set(holders) & set(new)
    if size == len(holders):
        holders.succeed("mix comm=large times=8")
    else:
        assert all(reply.code > 0 for reply in holders.run("allreduce comm=large"))
        holders.shrink("comm=large")
    holders.finish()


@pytest.mark.parametrize("seed", range(FIRST, FIRST + 3))
def test_a_random_kill(job, scripted_ranks, seed):
    kill_during_growth(job, scripted_ranks, seed)


def test_many_random_kills(slow, job, scripted_ranks):
    for seed in range(FIRST + 3, FIRST + 150):
        kill_during_growth(job, scripted_ranks, seed)
