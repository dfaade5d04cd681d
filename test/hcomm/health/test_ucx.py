"""What is particular to UCX. With --slow, the other fault tests run on its layers too."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

E_UNAVAIL, E_NETWORK = 7, 19
LARGE = "count=700000"  # Several tiles, of which the last is short.


def links(hcclx, rank, host=None):
    command = [hcclx, "status", "--json", "--pid", str(rank.pid)]
    output = subprocess.check_output(host.command(*command) if host else command, timeout=60)
    rows = json.loads(output)["jobs"][0]["communicators"][0]["ranks"]
    return {
        (at, link["peer"]): link["transport"]
        for at, row in enumerate(rows)
        for link in row["links"]
        if link["bytes_sent"]
    }


def listening_addresses(rank):
    owned = {path.readlink().name for path in Path(f"/proc/{rank.pid}/fd").iterdir()}
    rows = [line.split() for line in Path(f"/proc/{rank.pid}/net/tcp").read_text().splitlines()]
    places = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in owned]
    return [".".join(map(str, bytes.fromhex(place[:8])[::-1])) for place in places]


def caught_signals(rank):
    mask = int(re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{rank.pid}/status").read_text())[1], 16)
    return {number for number in range(1, 32) if mask >> (number - 1) & 1}


def has_loaded_ucx(rank):
    return "libucp" in Path(f"/proc/{rank.pid}/maps").read_text()


def patched_kib_of_libc(rank):
    smaps = Path(f"/proc/{rank.pid}/smaps").read_text()
    return int(re.search(r"r-xp[^\n]*/libc\.so.*?Anonymous:\s*(\d+)", smaps, re.DOTALL)[1])


def try_alone(rank):
    return rank.run(f"init size=1 rank=0 info={rank.run('rootinfo').text}")


def test_every_size_travels_and_a_death_is_named(job, ucx_layers, hcclx):
    ranks = job(3)
    for count in (1, 2047, 5000, 40000):
        ranks.succeed(f"mix times=12 count={count} seed={count}")
    ranks.succeed(f"mix times=8 {LARGE}")
    ranks[0].tell(f"send root=1 {LARGE}")
    ranks[1].tell(f"recv root=0 {LARGE}")
    ranks.but(2).succeed()
    assert set(links(hcclx, ranks[0]).values()) == {"ucx"}
    assert [rank.log.read_text() for rank in ranks] == [""] * 3

    ranks.tell(f"allreduce {LARGE} times=1000000000")
    ranks[1].kill()
    ranks.but(1).blame(ranks[1], saying=["died"])
    ranks.but(1).shrink()
    ranks.but(1).succeed("destroy")
    ranks.but(1).finish()


@pytest.mark.parametrize("call", ["allreduce", "allgather"])
def test_a_call_that_fails_in_mid_transfer_needs_no_peer_and_keeps_its_buffers(
    job, ucx_layers, call
):
    """A rank frees its buffers as its call fails, and checks every result that it is given."""
    ranks = job(2, HCCLX_HEARTBEAT_TIMEOUT=0)
    other = ranks.split("other", 0, 1)
    ranks.succeed(f"{call} {LARGE}")
    ranks.tell(f"{call} {LARGE} times=1000000000 thread=1")
    other.succeed("allreduce comm=other times=20")
    ranks[1].stop()
    ranks[0].tell("abort")
    done, failed = sorted([ranks[0].reply(), ranks[0].reply()])
    assert done.code == 0 and "aborted" in failed.text
    # This call gets those buffers, and should have filled them when the peer goes on.
    ranks[0].tell(f"{call} comm=other {LARGE}")
    time.sleep(0.5)
    ranks[1].resume()
    assert "aborted" in ranks[1].reply().text
    ranks[1].tell(f"{call} comm=other {LARGE}")
    other.succeed()
    ranks.finish()


@pytest.mark.usefixtures("ucx")
def test_between_hosts_only_and_on_the_chosen_interface(job, network, hcclx):
    hosts = network(2)
    for host in hosts:
        host.shell("ip link add a0 up type veth; ip address add 10.78.0.1/24 dev a0")
        host.shell("ip link set veth0 up")
    ranks = job([hosts[0], hosts[0], hosts[1]], HCCLX_TRANSPORT="dma+ucx", UCX_TLS="tcp")
    ranks.succeed("alltoall count=200000")
    ranks.succeed(f"allreduce {LARGE}")
    assert links(hcclx, ranks[2], hosts[1]) == {
        (a, b): "ucx" if 2 in (a, b) else "dma" for a in range(3) for b in range(3) if a != b
    }
    # One is hcclx's, and one is UCX's.
    assert listening_addresses(ranks[2]) == [hosts[1].ip] * 2
    ranks.finish()


@pytest.mark.usefixtures("ucx")
def test_ucx_is_loaded_only_if_asked_for_and_leaves_signals_and_libc_alone(job):
    plain, asking = job(2, HCCLX_TRANSPORT="tcp"), job(2, HCCLX_TRANSPORT="ucx", UCX_TLS="tcp")
    for ranks in (plain, asking):
        ranks.succeed("allreduce")
    assert not has_loaded_ucx(plain[0]) and has_loaded_ucx(asking[0])
    assert caught_signals(asking[0]) == caught_signals(plain[0])
    assert patched_kib_of_libc(asking[0]) == 0
    os.kill(asking[0].pid, signal.SIGHUP)
    assert asking[0].process.wait(60) == -signal.SIGHUP


@pytest.mark.usefixtures("ucx")
def test_a_ucx_that_is_unusable_is_explained(scripted_ranks, tmp_path):
    (tmp_path / "libucp.so.0").touch()
    (rank,) = scripted_ranks(1, HCCLX_TRANSPORT="ucx", LD_LIBRARY_PATH=tmp_path)
    reply = try_alone(rank)
    assert reply.code == E_UNAVAIL and "libucp.so.0" in reply.text and "install UCX" in reply.text

    (rank,) = scripted_ranks(1, HCCLX_TRANSPORT="ucx", UCX_TLS="none", UCX_LOG_LEVEL="fatal")
    reply = try_alone(rank)
    assert reply.code == E_NETWORK and "UCX_TLS" in reply.text
