"""Types the commands of docs/tutorial.md into one shell, and compares what they print."""

import re
import shutil
import subprocess
import time

import pytest

END = "end of command, status "
VARYING = [
    (r"^ +sent .*", ""),  # The algorithm, and so the traffic, depends on the number of cores.
    (r"\s+", " "),
    (r"(pid |hcclx\[)\d+", r"\1N"),
    (r"(job |comm_)[0-9a-f]+", r"\1ID"),
    (r"(for|waited) [\d.]+ s", r"\1 T s"),
]


def masked(text):
    for pattern, replacement in VARYING:
        text = re.sub(pattern, replacement, text, flags=re.M)
    return text.strip()


@pytest.fixture
def blocks(source_dir):
    """blocks(language) lists the tutorial's blocks of code in that language."""
    page = (source_dir / "docs/tutorial.md").read_text()
    return lambda language: re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S)


def test_the_page_shows_the_example_as_it_is(blocks, source_dir):
    assert blocks("c") == [(source_dir / "examples/first.c").read_text()]


def test_every_command_prints_what_the_page_shows(
    blocks, network, spawn, source_dir, build_dir, tmp_path
):
    # The build under test stands in for these commands.
    assert blocks("sh") == ["git clone URL hcclx\ncd hcclx\ntools/quickstart\n"]
    clone = tmp_path / "hcclx"
    shutil.copytree(source_dir / "examples", clone / "examples")
    (clone / "build").symlink_to(build_dir)

    # On a host of its own, hcclx status sees no other job.
    (host,) = network(1)
    shell = spawn(
        host.command("env", "-C", clone, "HCCL_SOCKET_IFNAME=lo", "bash"),
        env={"HOME": tmp_path, "LD_LIBRARY_PATH": ""},
        stdin=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )

    def run(command):
        print(f"{{ {command}\n}} < /dev/null; echo {END}$?", file=shell.stdin, flush=True)
        output = ""
        while END not in output:
            line = shell.stdout.readline()
            assert line, f"the shell ended in {command}: {output}"
            output += line
        output, status = output.split(END)
        assert status == "0\n", f"{command}: {output}"
        return masked(output)

    steps = re.split(r"^\$ (.*)\n", "".join(blocks("console")), flags=re.M)[1:]
    assert len(steps) >= 2 * 15
    for command, shown in zip(steps[::2], map(masked, steps[1::2]), strict=True):
        output = run(command)
        deadline = time.monotonic() + 30
        # The page tells the reader to give the job a moment.
        while command == "hcclx status" and output != shown and time.monotonic() < deadline:
            time.sleep(0.2)
            output = run(command)
        assert output == shown, command
