"""HCCLX_TRACE and hcclx trace, on real jobs and on files written from the documented format."""

import gzip
import json
import random
import struct
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

HEADER = struct.Struct("<8sIIQQqq64s")
MEMBER = struct.Struct("<QQQIIIIq128s")
RECORD = struct.Struct("<QqqqQQIIIIBBBBBBH")
RECORDS_AT = HEADER.size + 1024 * MEMBER.size
DONE, WAIT, NO_PEER = 1, 3, 2**32 - 1
MS = 10**6


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "made" / "on demand"


@pytest.fixture
def job(hcclx, build_dir, spawn, folder):
    def run(ranks, *scenario, servers=1, fails=False, **env):
        program = Path(__file__).with_name("traced_rank.py"), build_dir / "lib64/libhcomm.so"
        launch = hcclx, "run", "-n", ranks, "--servers", servers, "--keep-going", "--"
        process = spawn(
            [*launch, sys.executable, *program, *scenario], {"HCCLX_TRACE": folder} | env
        )
        errors = process.communicate(timeout=120)[1]
        assert (process.returncode != 0) == fails, errors
        return errors

    return run


class Merged:
    def __init__(self, text, path):
        self.text = text
        trace = json.loads(path.read_text())
        self.events = trace["traceEvents"]
        self.totals = {totals["rank"]: totals for totals in trace["hcclx"]["ranks"]}
        # Viewers drop a slice that overlaps another of its track without nesting in it.
        ends = defaultdict(list)
        for event in (event for event in self.events if event["ph"] == "X"):
            begin, stack = round(event["ts"] * 1000), ends[event["pid"], event["tid"]]
            end = begin + round(event["dur"] * 1000)
            while stack and stack[-1] <= begin:
                stack.pop()
            assert not stack or end <= stack[-1], event
            stack.append(end)

    def slices(self, category, rank):
        return [e for e in self.events if e.get("cat") == category and e["pid"] == rank]

    def sequences(self, rank):
        return [call["args"]["sequence"] for call in self.slices("call", rank)]

    def assert_causal(self, ranks):
        """Nobody leaves an allreduce before everybody has entered it."""
        for calls in zip(*(self.slices("call", rank) for rank in range(ranks)), strict=True):
            assert max(c["ts"] for c in calls) <= min(c["ts"] + c["dur"] for c in calls) + 0.002


@pytest.fixture
def command(hcclx, tmp_path):
    def run(*inputs):
        words = [hcclx, "trace", *inputs, "-o", tmp_path / "merged.json"]
        return subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=60)

    return run


@pytest.fixture
def merge(command, folder, tmp_path):
    def run(*inputs):
        done = command(*inputs or [folder])
        assert done.returncode == 0, done.stderr
        return Merged(done.stdout, tmp_path / "merged.json")

    return run


@pytest.mark.parametrize(("scenario", "calls"), [("slow", 6), ("messages", 2)])
def test_stored_version_1_files_open_whole(merge, folder, scenario, calls):
    """Version 0.1.0 wrote these files and merged them."""
    stored = Path(__file__).with_name("version1")
    folder.mkdir(parents=True)
    for path in stored.glob(f"{scenario}-*"):
        (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    expected = json.loads(gzip.decompress((stored / f"{scenario}.json.gz").read_bytes()))
    merged = merge()
    assert sum(event.get("cat") == "call" for event in merged.events) == 3 * calls
    assert merged.events == expected["traceEvents"]
    assert list(merged.totals.values()) == expected["hcclx"]["ranks"]


@pytest.mark.parametrize(("servers", "algorithm"), [(1, "level0:ring"), (2, "")])
def test_slow_rank_is_named_and_not_its_neighbours(job, merge, servers, algorithm):
    job(4, "slow", servers=servers, HCCL_ALGO=algorithm)
    merged = merge()
    assert merged.text.startswith("rank 2 (host ")
    assert {event["pid"] for event in merged.events} == {0, 1, 2, 3}
    merged.assert_causal(4)
    for rank in (0, 1, 3):
        assert merged.sequences(rank) == [1, 2, 3, 4, 5, 6]
        assert merged.totals[rank]["waiting_us"] > merged.totals[rank]["moving_us"] > 0
        assert merged.totals[rank]["caused_us"] < merged.totals[2]["caused_us"] / 2
    details = merged.slices("call", 0)[0]["args"]
    assert (details["call"], details["result"]) == ("allreduce 1 (1000 int32, sum)", "ok")
    assert not algorithm or details["algorithm"] == "ring"


def test_blame_crosses_communicators(job, merge):
    job(3, "chain")
    merged = merge()
    assert set(merged.totals) == {0, 1, 2}
    assert max(merged.slices("wait", 0), key=lambda wait: wait["ts"])["args"] == {"peer": 1}
    assert merged.totals[2]["caused_us"] > 2 * merged.totals[1]["caused_us"]


def test_killed_rank_leaves_a_readable_file(job, merge):
    job(3, "killed", fails=True)
    merged = merge()
    assert merged.sequences(1) == [1, 2, 3]
    assert merged.text.startswith("rank 1 (host ")
    assert "allreduce 4 (1000 int32, sum) did not complete" in merged.text
    assert "rank 1 never entered it" in merged.text
    assert merged.slices("call", 0)[3]["args"]["result"].startswith("error")


def test_rank_killed_inside_a_call_shows_it_unfinished(job, merge):
    job(2, "many", fails=True, HCCLX_FAULT="kill:rank=1:call=5")
    merged = merge()
    assert merged.slices("call", 1)[4]["args"]["result"] == "unfinished"
    assert "rank 1 never left it" in merged.text


def test_rank_stopped_while_waiting_answers_for_it(job, merge):
    job(3, "stopped")
    assert merge().text.startswith("rank 1 (host ")


def test_file_keeps_its_size_and_the_newest_calls(job, merge, folder):
    job(2, "many", HCCLX_TRACE_RECORDS=200)
    assert [file.stat().st_size for file in folder.iterdir()] == [
        RECORDS_AT + 200 * RECORD.size
    ] * 2
    merged = merge()
    kept = merged.sequences(1)
    assert 20 < len(kept) <= 200
    assert kept == list(range(601 - len(kept), 601))
    assert "HCCLX_TRACE_RECORDS" in merged.text


def test_messages_side_by_side_get_tracks_of_their_own(job, merge):
    job(3, "messages")
    assert {call["args"]["call"] for call in merge().slices("call", 1)} == {
        "receive from rank 0 (1 int32)",
        "send to rank 2 (1 int32)",
    }


def test_profiler_calls_take_over_from_the_variable(job, merge, tmp_path):
    job(2, "profiled", tmp_path / "profile")
    assert merge(tmp_path / "profile").sequences(1) == [2, 3, 5]
    assert merge().sequences(1) == [6]


def test_unwritable_directory_fails_the_start(job):
    errors = job(1, "many", fails=True, HCCLX_TRACE="/dev/null/trace")
    assert "HCCLX_TRACE: cannot write" in errors
    assert "/dev/null/trace: Not a directory" in errors


def write_rank(folder, rank, calls, clock=lambda time: time, job=1, name=b"world", **header):
    """`calls` are allreduces of two ranks: (begin, end, when its wait for the other ended)."""
    records = []
    for number, (begin, end, waited) in enumerate(calls, 1):
        for kind, until, peer in ((DONE, end, NO_PEER), (WAIT, waited, 1 - rank)):
            if until > begin:
                times = clock(begin), clock(until), 0
                fields = number, 8, number, 1, peer, 0, kind, 0, 2, 0, 0, 0, 0
                records.append(RECORD.pack(len(records) + 1, *times, *fields))
    facts = {"version": 1, "wall": job * MS, "host": b"node%d" % rank} | header
    start = HEADER.pack(
        b"HCCLXTRC", facts["version"], 40, len(records), rank, 0, facts["wall"], facts["host"]
    )
    member = MEMBER.pack(1, job, 9, rank, 2, rank, 2, 0, name)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{job}-{rank}.hcclx-trace"
    path.write_bytes((start + member).ljust(RECORDS_AT, b"\0") + b"".join(records))
    return path


def write_pair(folder, calls=3, clock=lambda time: time, **facts):
    """Rank 1 comes 40 ms late to a call every 100 ms, which then takes 1 ms."""
    starts = range(100 * MS, (calls + 1) * 100 * MS, 100 * MS)
    early = [(start, start + 41 * MS, start + 40 * MS) for start in starts]
    late = [(start + 40 * MS, start + 41 * MS, 0) for start in starts]
    return write_rank(folder, 0, early, **facts), write_rank(folder, 1, late, clock, **facts)


@pytest.mark.parametrize("drift", [0, 200e-6])
def test_clocks_that_differ_and_drift_are_aligned(merge, folder, drift):
    write_pair(folder, 600, lambda time: 10**15 + round(time * (1 + drift)))
    merged = merge()
    merged.assert_causal(2)
    assert merged.totals[1]["caused_us"] == pytest.approx(600 * 40_000)
    for early, late in zip(merged.slices("call", 0), merged.slices("call", 1), strict=True):
        assert late["ts"] - early["ts"] == pytest.approx(40_000, abs=300 if drift else 0.01)


def test_ranks_that_wait_for_each_other_blame_nobody(merge, folder):
    for rank in (0, 1):
        write_rank(folder, rank, [(MS, 6 * MS, 6 * MS)])
    text = merge().text
    assert "No one rank" in text
    assert "for one another for 10.000 ms" in text


def test_names_stay_text(merge, folder):
    name = b'"}]\\ </script>\n\x1b[2J\xc3\xa9'
    write_pair(folder, name=name + b"\xff", host=name)
    merged = merge()
    assert merged.slices("call", 0)[0]["args"]["communicator"] == name.decode() + "\ufffd"
    assert "\x1b" not in merged.text
    assert "made the others wait" in merged.text.splitlines()[0]


def test_newest_run_is_taken_and_gaps_are_reported(merge, folder):
    earlier = write_pair(folder, calls=2)
    first, second = write_pair(folder, calls=5, job=2)
    second.write_bytes(b"")
    first.write_bytes(first.read_bytes()[: -2 * RECORD.size + 10])
    merged = merge()
    assert merged.sequences(0) == [1, 2, 3, 4]
    for remark in ("no file of rank 1", "cut short", "earlier runs were left out: 2"):
        assert remark in merged.text
    assert merge(*earlier).sequences(1) == [1, 2]


def test_bad_input_is_named_and_spares_the_output(command, folder, tmp_path):
    def refusal():
        done = command(folder)
        assert done.returncode == 1
        return done.stderr

    (tmp_path / "merged.json").write_text("earlier")
    assert "No such file" in refusal()
    folder.mkdir(parents=True)
    assert "HCCLX_TRACE=DIR" in refusal()
    path = write_rank(folder, 0, [], version=2)
    assert f"{path} has format version 2" in refusal()
    path.write_text("something else " * 20)
    assert f"{path} is not a trace" in refusal()
    assert (tmp_path / "merged.json").read_text() == "earlier"


def test_damaged_files_give_valid_json_or_an_error(command, folder, tmp_path):
    path = write_pair(folder)[0]
    clean = path.read_bytes()
    places = [*range(HEADER.size + MEMBER.size - 120), *range(RECORDS_AT, len(clean))]
    generator = random.Random(9)
    for _ in range(30):
        damaged = bytearray(clean)
        for place in generator.sample(places, 6):
            damaged[place] = generator.choice([0, 1, 0x1F, 0x7F, 0xFF])
        path.write_bytes(damaged)
        done = command(folder)
        assert done.returncode in (0, 1), done.stderr
        if done.returncode == 0:
            assert json.loads((tmp_path / "merged.json").read_text())["traceEvents"]
