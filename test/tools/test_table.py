"""hcclx table, and through it what every format of rank table means."""

import json
import random
import subprocess

import pytest

FORMATS = ["1.0", "1.2", "2.0", "group_list-pod", "group_list-lab"]


@pytest.fixture
def table(hcclx, spawn):
    def run(*arguments, env=None, status=0):
        process = spawn([hcclx, "table", *arguments], env)
        output, errors = process.communicate(timeout=60)
        assert process.returncode == status, errors
        return errors if status else output

    return run


@pytest.fixture
def explain(table, tmp_path):
    def run(content, **options):
        path = tmp_path / "a table"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        text = table("--json", path, **options)
        return text if options.get("status") else json.loads(text)

    return run


@pytest.fixture
def sample(source_dir):
    return lambda name: (source_dir / f"test/hcomm/bootstrap/tables/{name}.json").read_bytes()


def server_list(*servers):
    """A table with one rank on each server."""
    listed = [s | {"device": [{"device_id": 0, "rank_id": n}]} for n, s in enumerate(servers)]
    return {"version": "1.0", "status": "completed", "server_list": listed}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_describes_the_same_job(explain, sample, name):
    found = explain(sample(name))
    assert (found["format"], found["ranks"], found["servers"]) == (name, 3, 2)
    places = [(server["ranks"], server["devices"]) for server in found["server_list"]]
    assert places == [([0, 1], [4, 5]), ([2], [0])]
    assert found["root"] == {
        "host": "203.0.113.10" if name == "group_list-pod" else "203.0.113.1",
        "port": 7000 if name == "1.2" else 60004,
    }
    assert found["warnings"] == []


def respell(value, chance):
    """The same table in another order, with each number quoted or not."""
    if isinstance(value, dict):
        items = chance.sample(list(value.items()), len(value))
        return {key: respell(item, chance) for key, item in items} | {"remark": [{"rank_id": "x"}]}
    if isinstance(value, list):
        return [respell(item, chance) for item in chance.sample(value, len(value))]
    return chance.choice([int, str])(value) if str(value).isdigit() else value


@pytest.mark.parametrize("name", FORMATS)
def test_spelling_and_order_change_nothing(explain, sample, name):
    expected = explain(sample(name))
    chance = random.Random(name)
    for encoding in ["utf-8", "utf-8-sig"] * 3:
        text = json.dumps(respell(json.loads(sample(name)), chance), indent="\t")
        assert explain(text.replace("\n", "\r\n").encode(encoding)) == expected


@pytest.mark.parametrize("escaped", [False, True])
def test_ids_stay_text(explain, escaped):
    ids = ["机" * 64, 'a"b\\c\x1b[2J']
    text = json.dumps(server_list(*({"server_id": i} for i in ids)), ensure_ascii=escaped)
    assert [server["server_id"] for server in explain(text.encode())["server_list"]] == ids


@pytest.mark.parametrize(
    ("first", "env", "host"),
    [
        ({"host_ip": "203.0.113.1"}, {"HCCLX_ROOT_ADDR": "head"}, "head"),
        (
            {"host_ip": "0.0.0.0", "server_ip": "203.0.113.3"},
            {"MASTER_ADDR": "head"},
            "203.0.113.3",
        ),
        ({"host_nic_ip": "203.0.113.4", "server_id": "203.0.113.5"}, {}, "203.0.113.4"),
        ({"host_nic_ip": "reserve"}, {"MASTER_ADDR": "head"}, "head"),
        ({}, {}, "node-a"),
        ({"server_id": "1"}, {}, None),
    ],
)
def test_rank_zeros_host_is_the_first_usable_one(explain, first, env, host):
    found = explain(server_list({"server_id": "node-a"} | first, {"server_id": "b"}), env=env)
    assert (found["root"] or {}).get("host") == host
    assert ("set HCCLX_ROOT_ADDR" in str(found["warnings"])) == (host is None)


def test_one_server_uses_no_address(explain):
    assert explain(server_list({"server_id": "203.0.113.1"}))["root"] is None


def test_limits(table, explain, tmp_path):
    largest = tmp_path / "largest"
    table("--hosts", ",".join(f"n{n}" for n in range(64)), "--devices", 1024, "-o", largest)
    assert "65536 ranks on 64 servers" in table(largest)
    one_more = json.loads(largest.read_text())
    one_more["server_list"][0]["device"].append({"device_id": 9999, "rank_id": 65536})
    assert "limit of 65536" in explain(one_more, status=1)
    nested = json.loads("[" * 63 + "]" * 63)
    assert explain(server_list({"server_id": "a"}) | {"remark": nested})["ranks"] == 1
    row = b"[" + b"0," * 60_000 + b"0],"
    assert "limit of 5000000" in explain(b'{"server_list":[' + row * 90, status=1)
    assert "limit of 64 levels" in explain(b'{"remark":' + b"[" * 100_000, status=1)
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(1 << 40)
    assert "limit of 64 MiB" in table(tmp_path / "huge", status=1)
    assert "Is a directory" in table(tmp_path, status=1)


def test_the_manual_shows_real_output(hcclx, source_dir, tmp_path):
    page = (source_dir / "docs/rank-tables.md").read_text()
    (tmp_path / "job.json").write_text(page.split("```json\n")[1].split("```")[0])
    output = subprocess.check_output([hcclx, "table", "job.json"], cwd=tmp_path, text=True)
    assert f"$ hcclx table job.json\n{output}```" in page


def test_a_written_table_reads_back(table, explain, tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_bytes(b"\xef\xbb\xbf203.0.113.1 slots=1 # head\r\n\r\nnode-b\r\n[2001:db8::1]:2")
    flags = ["--devices", 3, "--port", 7000]
    text = table("--hosts", "203.0.113.1:1,node-b,[2001:db8::1]:2", *flags)
    table("--hostfile", hostfile, *flags, "-o", tmp_path / "out.json")
    assert (tmp_path / "out.json").read_text() == text
    found = explain(text.encode())
    assert [(server["server_id"], server["ranks"]) for server in found["server_list"]] == [
        ("203.0.113.1", [0]),
        ("node-b", [1, 2, 3]),
        ("2001:db8::1", [4, 5]),
    ]
    assert found["root"] == {"host": "203.0.113.1", "port": 7000}


@pytest.mark.parametrize(("hosts", "words"), [("a,a", "listed twice"), ("a:0", '"a:0" must be')])
def test_a_bad_host_list_leaves_the_output_alone(table, tmp_path, hosts, words):
    (tmp_path / "out.json").write_text("precious")
    assert words in table("--hosts", hosts, "-o", tmp_path / "out.json", status=1)
    assert (tmp_path / "out.json").read_text() == "precious"
