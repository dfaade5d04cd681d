"""A rank whose call was refused, as its peers see it."""

import pytest

REFUSED = "broadcast root=9"
CAUSE = "HcclBroadcast was refused: root is 9"


@pytest.mark.parametrize("then", ["exit", "destroy", None])
def test_the_diagnosis_quotes_the_refusal(job, then):
    ranks = job(3, HCCL_EXEC_TIMEOUT=60 if then else 1)
    ranks.succeed("allreduce")
    assert ranks[1].run(REFUSED).code == 1
    if then:
        ranks[1].tell(then)
    ranks.but(1).tell("allreduce")
    ranks.but(1).blame(ranks[1], saying=[CAUSE])


def test_a_refusal_that_later_calls_followed_is_not_blamed(job):
    ranks = job(2)
    assert ranks[1].run(REFUSED).code == 1
    ranks.succeed("allreduce")
    ranks[1].run("destroy")
    reply = ranks[0].run("allreduce")
    assert reply.blames(ranks[1]) and "refused" not in reply.text


def test_calls_that_are_refused_with_the_diagnosis_do_not_log_it_again(job):
    ranks = job(2)
    ranks[1].kill()
    for verb in ["allreduce", "allgather", "barrier", "hostbarrier"]:
        assert ranks[0].run(verb).blames(ranks[1])
    assert len(ranks[0].log.read_text().splitlines()) == 1
