"""Random faults in jobs that span three hosts. SOAK_FAULTS and SOAK_SEED choose a longer run."""

import os
import random
import time
from pathlib import Path

import pytest

E_UNAVAIL, E_REMOTE, ACL_INTERNAL_ERROR = 7, 21, 507000
KINDS = ["kill", "exit", "abort", "mismatch", "absent", "stop", "cut"]
FIRST = int(os.environ.get("SOAK_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("SOAK_FAULTS", len(KINDS))))


def inject(kind, ranks, victim, host, choose):
    """Has the ranks work until the fault stops them. Returns the time of the fault."""
    culprit, others = ranks[victim], ranks.but(victim)
    count = choose.choice([1, 300, 70000])
    work = f"mix count={count} root={choose.randrange(len(ranks))} seed={choose.randrange(1000)}"
    if kind in ("kill", "stop", "cut"):
        ranks.tell(f"{work} times=1000000000")
        time.sleep(choose.uniform(0, 0.1))
        injected = time.monotonic()
        {"kill": culprit.kill, "stop": culprit.stop, "cut": host.cut}[kind]()
        return injected
    ranks.succeed(f"{work} times={choose.randrange(12)}")
    if kind == "absent":
        ranks.succeed("limit ms=2000")
    injected = time.monotonic()
    others.tell(f"{choose.choice(['allreduce', 'allgather', 'alltoall'])} count={count}")
    if kind == "mismatch":
        odd = choose.choice(
            ["barrier", "allreduce count=0", "allgather count=77", "broadcast count=5"]
        )
        culprit.run(odd)
    elif kind == "abort":
        culprit.run("abort")
    elif kind == "exit":
        culprit.tell(choose.choice(["exit", "_exit"]))
    return injected


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_fault(job, network, seed):
    choose = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    hosts = network(3)
    size = choose.randint(3, 7)
    victim = choose.randrange(size)
    places = [choose.choice(hosts[:2] if kind == "cut" else hosts) for _ in range(size)]
    places[victim] = hosts[2]
    algo = choose.choice(["", "level0:ring;level1:ring", "level0:fullmesh;level1:H-D_R"])
    ranks = job(places, HCCL_ALGO=algo, HCCLX_HEARTBEAT_TIMEOUT=2)

    injected = inject(kind, ranks, victim, hosts[2], choose)
    replies = ranks.but(victim).blame(ranks[victim])
    print(f"{kind}: named by all in {max(reply.time for reply in replies) - injected:.3f} s")
    survivors = ranks.but(victim) if kind in ("kill", "exit", "stop", "cut") else ranks
    survivors.shrink()
    if kind == "cut":
        # The call fails on its stream, or is refused if the failure came between two calls.
        assert ranks[victim].reply().code in (ACL_INTERNAL_ERROR, E_REMOTE)
        assert ranks[victim].run("shrink ms=0").code == E_UNAVAIL
    survivors.finish()
    ranks[victim].kill()
    for host in hosts:
        assert "hcclx" not in Path(f"/proc/{host.pid}/net/unix").read_text()
