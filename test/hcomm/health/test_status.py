"""hcclx status. It is only ever pointed at the test's own jobs."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest


@pytest.fixture
def status(hcclx):
    """status(host or rank, *flags) is what hcclx status prints."""

    def ask(where, *flags):
        command = [hcclx, "status", *flags]
        inside = hasattr(where, "command")
        command = where.command(*command) if inside else [*command, "--pid", str(where.pid)]
        output = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
        return json.loads(output) if "--json" in flags else output.decode(errors="replace")

    return ask


def eventually(ask, wanted):
    deadline = time.monotonic() + 30
    while wanted not in (text := ask()):
        assert time.monotonic() < deadline, text
        time.sleep(0.2)
    return text


def test_a_hung_job_is_found_and_explained_from_any_host(job, network, status):
    hosts = network(2)
    assert "no hcclx job" in status(hosts[0])
    ranks = job([hosts[0], hosts[0], hosts[1], hosts[1]], HCCL_ALGO="level0:ring;level1:ring")
    ranks.succeed("allreduce times=41")
    ranks.but(3).tell("allreduce")
    text = eventually(lambda: status(hosts[0]), "3 ranks have waited")
    assert f"rank 3 (host node1, pid {ranks[3].pid}) has not entered allreduce 42" in text

    (found,) = status(hosts[1], "--json", "--history", "255")["jobs"]
    assert [rank["pid"] for rank in found["ranks"]] == [rank.pid for rank in ranks]
    rows = found["communicators"][0]["ranks"]
    assert [row["state"] for row in rows] == ["waiting"] * 3 + ["idle"]
    assert [len(row["history"]) for row in rows] == [42, 42, 42, 41]
    assert all(row["seconds"] >= 0.2 for row in rows[:3])
    assert {link["transport"] for row in rows for link in row["links"]} == {"dma", "tcp"}

    ranks[3].tell("allreduce")
    ranks.succeed()
    ranks.finish()
    assert status(hosts[0], "--json")["jobs"] == []


def test_bytes_per_link_and_the_latest_calls(job, status):
    ranks = job(2)
    ranks.succeed("barrier times=300")
    ranks[0].tell("send root=1 count=2560")
    ranks[1].tell("recv root=0 count=2560")
    ranks.succeed()
    assert "sent 10 KiB to rank 1 (dma)" in status(ranks[1])
    (found,) = status(ranks[0], "--json", "--history", "255")["jobs"]
    barriers = [f"barrier {number}" for number in range(47, 301)]
    history = found["communicators"][0]["ranks"][0]["history"]
    assert history == [*barriers, "send to rank 1 (2560 int32)"]


def test_dead_and_stopped_ranks_are_shown(job, status):
    ranks = job(4)
    ranks.succeed("hostbarrier")
    ranks[0].kill()
    ranks[2].stop()
    text = status(ranks[1])
    assert f"pid {ranks[0].pid}) died" in text
    assert f"pid {ranks[2].pid}) does not answer" in text
    assert f"process {ranks[2].pid} does not answer" in status(ranks[2])


def test_a_rank_in_a_host_barrier_is_seen_there(job, status):
    ranks = job(2)
    ranks[0].tell("hostbarrier ms=60000")
    ranks[1].tell("allreduce")
    assert "s in a host barrier" in eventually(
        lambda: status(ranks[0]), "waits in HcclxHostBarrier"
    )


def test_a_straggler_is_named_but_not_a_rank_that_was_late_once(job, status):
    def straggler():
        return status(ranks[0], "--json")["jobs"][0]["communicators"][0]["straggler"]

    faults = "delay:rank=1:call=1:ms=500,delay:rank=2:call=2+:ms=80"
    ranks = job(3, HCCLX_FAULT=faults)
    ranks.succeed("allreduce")
    assert straggler() is None
    ranks.succeed("allreduce times=25")
    assert straggler() == 2
    assert f"pid {ranks[2].pid}) is a straggler" in status(ranks[0])


def test_names_stay_text(scripted_ranks, status):
    name = b'a"},\\\n\x1b[2J%s\xff'
    ranks = scripted_ranks(1).join(name=name)
    found = status(ranks[0], "--json")["jobs"][0]["communicators"][0]
    assert found["name"] == name.decode(errors="replace")
    text = status(ranks[0])
    assert "\x1b" not in text and len(text.splitlines()) == 3


def test_watch_repeats(job, hcclx, spawn):
    ranks = job(2)
    watcher = spawn([hcclx, "status", "--watch", "--json", "--pid", ranks[0].pid])
    assert json.loads(watcher.stdout.readline())["jobs"][0]["communicators"][0]["size"] == 2
    ranks.succeed("destroy")
    assert any(not json.loads(watcher.stdout.readline())["jobs"] for _ in range(30))


def test_another_user_sees_nothing(job, network, status, hcclx):
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("acting as another user needs root and setpriv")
    (host,) = network(1)
    job([host, host])
    assert "size 2" in status(host)
    # It may read any file, so that it can run the program wherever that was built.
    reader = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    command = host.command("setpriv", "--reuid=65534", *reader, hcclx, "status")
    assert "no hcclx job" in subprocess.check_output(command, text=True, timeout=60)


def test_a_data_connection_that_stops_moving(job, network, status):
    def ports():
        """The two of each established connection."""
        rows = map(str.split, Path(f"/proc/{hosts[0].pid}/net/tcp").read_text().splitlines())
        return {(int(row[1][-4:], 16), int(row[2][-4:], 16)) for row in rows if row[3] == "01"}

    hosts = network(2)
    ranks = job(hosts, HCCLX_HEARTBEAT_TIMEOUT=3)
    ranks.succeed("hostbarrier")
    control = ports()
    ranks.succeed("allreduce")
    # If both ends dialled, the connection that lost may not have closed yet.
    for ours, theirs in ports() - control:
        hosts[0].shell(f"ip rule add ipproto tcp sport {ours} dport {theirs} blackhole")
    ranks.tell("allreduce times=2")
    text = eventually(lambda: status(hosts[0]), "makes no progress")
    assert "tcp link between rank 0" in text
    ranks.blame(*ranks, saying=["tcp link", "HCCLX_HEARTBEAT_TIMEOUT"])
