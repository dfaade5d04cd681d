"""Jobs that span network namespaces."""

import json
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from startup import (
    PARA,
    PAUSED,
    TCP_CONNECT,
    UNAVAIL,
    fail,
    succeed,
    tcp_listeners,
    wait_until_joined,
)

IMPATIENT = {"HCCL_CONNECT_TIMEOUT": 1}


def test_sixteen_ranks_on_two_servers(hcclx, network, ranks, spawn, tmp_path):
    hosts = network(2)
    table = tmp_path / "job.json"
    listed = ",".join(host.ip for host in hosts)
    subprocess.run([hcclx, "table", "--hosts", listed, "-o", table], check=True)
    command = [hcclx, "run", "--rank-table", table, "--", ranks.program, "env"]
    reports = succeed([spawn(host.command(*command)) for host in hosts])
    assert [report["device"] for report in reports] == [*range(8)] * 2
    assert all(report["dma"] and report["tcp"] for report in reports)


def test_a_container_with_no_room_in_dev_shm(hcclx, network, ranks, spawn):
    (host,) = network(1)
    host.shell("mount -t tmpfs -o size=4k none /dev/shm; fallocate -l 4k /dev/shm/full")
    command = host.command(hcclx, "run", "-n", 8, "--", ranks.program, "env")
    assert all(report["dma"] for report in succeed([spawn(command)]))


def test_ipv6(network, ranks):
    hosts = network(2)
    try:
        for number, host in enumerate(hosts, 1):
            host.shell(f"ip address add 2001:db8::{number}/64 dev eth0 nodad")
    except subprocess.CalledProcessError:
        pytest.skip("this kernel has IPv6 turned off")
    table = ranks.table(("2001:db8::1", 1), ("2001:db8::2", 1))
    succeed([ranks.start("table", table, rank, host=hosts[rank]) for rank in range(2)])
    root, info = ranks.root(2, host=hosts[0], env={"HCCL_SOCKET_FAMILY": "AF_INET6"})
    assert bytes.fromhex(info).startswith(b"2001:db8::1\0")
    succeed([root, ranks.start("root", 1, 2, info, host=hosts[1])])


def test_root_info_crosses_hosts(network, ranks):
    hosts = network(2)
    root, info = ranks.root(4, host=hosts[0])
    others = [ranks.start("root", rank, 4, info, host=hosts[rank // 2]) for rank in (1, 2, 3)]
    assert all(report["dma"] and report["tcp"] for report in succeed([root, *others]))


@pytest.mark.parametrize("own_entry", ["127.0.1.1", "#"])
def test_a_host_whose_own_name_leads_to_loopback_or_nowhere(network, ranks, own_entry):
    hosts = network(2)
    for host, other in [hosts, hosts[::-1]]:
        host.hosts_file.write_text(f"{own_entry} {host.name}\n{other.ip} {other.name}\n")
    table = ranks.table(("node0", 2), ("node1", 2))
    processes = [ranks.start("table", table, rank, host=hosts[rank // 2]) for rank in range(4)]
    assert all(report["tcp"] for report in succeed(processes))


def test_an_address_that_is_not_rank_zeros_needs_the_override(network, ranks):
    hosts = network(2)
    for first, code in [("10.77.0.99", UNAVAIL), ("gone.invalid", TCP_CONNECT)]:
        table = ranks.table((first, 1), ("node1", 1))
        text = fail(ranks.start("table", table, 0, host=hosts[0], env=IMPATIENT), code)
        assert first in text and "HCCLX_ROOT_ADDR" in text
        env = {"HCCLX_ROOT_ADDR": hosts[0].ip}
        succeed([ranks.start("table", table, n, host=hosts[n], env=env) for n in range(2)])


@pytest.mark.parametrize(
    ("choice", "prefix"),
    [
        ("HCCL_SOCKET_IFNAME=", "10.77.0."),
        ("HCCL_SOCKET_IFNAME=^lo", "10.77.0."),
        ("HCCL_SOCKET_IFNAME=data", "10.78.0."),
        ("HCCL_IF_IP=10.78.0.{}", "10.78.0."),
    ],
)
def test_data_takes_the_network_that_the_user_chose(network, ranks, spawn, choice, prefix):
    hosts = network(2)
    hosts[0].shell(f"ip link add data0 type veth peer name data0 netns {hosts[1].pid}")
    table = ranks.table(*((host.ip, 1) for host in hosts))
    processes = []
    for rank, host in enumerate(hosts):
        host.shell(f"ip address add 10.78.0.{rank + 1}/24 dev data0; ip link set data0 up")
    for rank, host in enumerate(hosts):
        command = host.command("env", choice.format(rank + 1), ranks.program, "table", table, rank)
        processes.append(spawn(command, **PAUSED))
    wait_until_joined(processes)
    for rank, process in enumerate(processes):
        assert [ip for ip, _ in tcp_listeners(process)] == [f"{prefix}{rank + 1}"]
    succeed(processes)


def test_the_whitelist_keeps_other_hosts_out(network, ranks, tmp_path):
    hosts = network(3)
    whitelist = tmp_path / "whitelist.json"
    whitelist.write_text(json.dumps({"host_ip": [host.ip for host in hosts[:2]]}))
    env = {"HCCL_WHITELIST_DISABLE": 0, "HCCL_WHITELIST_FILE": whitelist}
    root, info = ranks.root(2, host=hosts[0], env=env)
    assert "HCCL_WHITELIST_FILE" in fail(ranks.start("root", 1, 2, info, host=hosts[2]), PARA)
    succeed([root, ranks.start("root", 1, 2, info, host=hosts[1], env=env)])


def test_without_a_token_only_the_tables_addresses_may_join(network, ranks):
    hosts = network(3)
    table = ranks.table((hosts[0].ip, 1), (hosts[1].ip, 1))
    root = ranks.start("table", table, 0, host=hosts[0])
    text = fail(ranks.start("table", table, 1, host=hosts[2]), PARA)
    assert f"a call from {hosts[2].ip}" in text and "set HCCLX_JOB_TOKEN" in text
    succeed([root, ranks.start("table", table, 1, host=hosts[1])])
    env = {"HCCLX_JOB_TOKEN": "ours"}
    succeed([ranks.start("table", table, rank, host=hosts[2 * rank], env=env) for rank in range(2)])


def test_a_name_that_resolves_late_is_waited_for(network, ranks):
    hosts = network(2)
    entries = hosts[1].hosts_file.read_text()
    hosts[1].hosts_file.write_text("127.0.0.1 localhost\n")
    table = ranks.table(("node0", 1), ("node1", 1))
    early = ranks.start("table", table, 1, host=hosts[1], env={"ASCEND_GLOBAL_LOG_LEVEL": 2})
    assert any("cannot resolve" in line for line in early.stderr)
    hosts[1].hosts_file.write_text(entries)
    succeed([early, ranks.start("table", table, 0, host=hosts[0])])


def test_clones_of_one_machine_use_the_network(network, ranks):
    hosts = network(2)
    # Hiding the namespace's number leaves the same boot id and nothing else to go by.
    for host in hosts:
        host.prefix += ["sh", "-c", 'mount -t tmpfs none /proc/$$/task/$$/ns; exec "$@"', "sh"]
    root, info = ranks.root(4, host=hosts[0])
    others = [ranks.start("root", rank, 4, info, host=hosts[rank // 2]) for rank in (1, 2, 3)]
    assert all(report["dma"] and report["tcp"] for report in succeed([root, *others]))


def test_idle_connections_have_a_keepalive_timer(network, ranks):
    hosts = network(2)
    table = ranks.table(*((host.ip, 1) for host in hosts))
    processes = [ranks.start("table", table, n, host=hosts[n], **PAUSED) for n in range(2)]
    wait_until_joined(processes)

    def timers(host):
        rows = map(str.split, Path(f"/proc/{host.pid}/net/tcp").read_text().splitlines())
        return [row[5].split(":") for row in rows if row[3] == "01"]

    # Another timer runs while a heartbeat is in flight. Keepalive is kind 2, in 1/100 s.
    for _ in range(600):
        found = timers(hosts[0]) + timers(hosts[1])
        if len(found) >= 2 and all(kind == "02" and int(left, 16) <= 6000 for kind, left in found):
            break
        time.sleep(0.1)
    else:
        pytest.fail(f"no keepalive timers: {found}")
    succeed(processes)


@pytest.fixture
def mpirun(tmp_path_factory):
    if not shutil.which("mpirun.openmpi"):
        pytest.skip("Open MPI is not installed")
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    return ["mpirun.openmpi", *flags, "--mca", "orte_tmpdir_base", tmp_path_factory.mktemp("mpi")]


def test_two_mpirun_jobs_on_one_host(mpirun, network, ranks, spawn):
    (host,) = network(1)
    jobs = [
        spawn(host.command(*mpirun, "-n", 3, ranks.program, "env"), {"SALT": salt})
        for salt in range(2)
    ]
    for job in jobs:
        assert [(r["device"], r["tcp"]) for r in succeed([job])] == [(0, 0), (1, 0), (2, 0)]


def test_mpirun_across_hosts(mpirun, network, ranks, spawn, tmp_path):
    hosts = network(2)
    # Stands in for ssh. Inside a user namespace there is none left to enter.
    enter = [word for word in hosts[1].prefix if word not in ("--user", "--preserve-credentials")]
    agent = tmp_path / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(enter)} sh -c "$*"\n')
    agent.chmod(0o755)
    flags = ["--mca", "plm_rsh_agent", agent, "--host", "node0:2,node1:2", "-n", 4]
    reports = succeed([spawn(hosts[0].command(*mpirun, *flags, ranks.program, "env"))])
    assert [report["device"] for report in reports] == [0, 1, 0, 1]
    assert all(report["dma"] and report["tcp"] for report in reports)
