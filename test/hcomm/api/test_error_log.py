"""What a program that prints only return codes finds on its stderr."""

import re
import sys

import pytest

PRELUDE = """
import sys
from ctypes import CDLL, byref, c_char_p, c_uint64, c_void_p, create_string_buffer
lib = CDLL(sys.argv[1])
comm, stream, out = c_void_p(), c_void_p(), c_void_p()
data = create_string_buffer(8192)

def start():
    return (lib.aclrtSetDevice(0) or lib.aclrtCreateStream(byref(stream))
        or lib.HcclGetRootInfo(data) or lib.HcclCommInitRootInfo(1, data, 0, byref(comm)))

def broadcast(buffer, root=0):
    return lib.HcclBroadcast(buffer, c_uint64(4), 0, root, comm, stream)
"""


@pytest.fixture
def log_of(build_dir, spawn):
    """log_of(script, VARIABLE=value) gives the lines that the library logged."""

    def run(script, **env):
        library = build_dir / "lib64" / "libhcomm.so"
        process = spawn([sys.executable, "-c", PRELUDE + script, library], env)
        _, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
        return [re.sub(r"^hcclx\[\d+\] ", "", line) for line in errors.splitlines()]

    return run


def test_a_refused_call_is_logged_once(log_of):
    script = "assert start() == 0\nfor _ in range(1000): assert broadcast(None) == 2"
    assert log_of(script) == ["error: HcclBroadcast: buf is null"]
    assert log_of(script, ASCEND_GLOBAL_LOG_LEVEL="Off") == []


def test_a_loop_of_different_refusals_does_not_flood(log_of):
    lines = log_of(
        "start()\nfor root in range(1, 1000): broadcast(data, root)\nlib.aclrtSetDevice(9)"
    )
    assert len(lines) == 22 and "root is 20," in lines[19]
    assert "HcclBroadcast keeps failing" in lines[20] and "no device 9" in lines[21]


def test_an_error_that_another_function_passes_on_is_logged_once(log_of):
    script = """
assert start() == 0 and broadcast(None) == 2
lib.aclGetRecentErrMsg.restype = c_char_p
lib.HcclxLogError(b"LoadTask: " + lib.aclGetRecentErrMsg() + b" (code 2)")
"""
    assert log_of(script) == ["error: HcclBroadcast: buf is null"]


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("HCCL_BUFFSIZE", "200M", 1),
        ("HCCL_SOCKET_IFNAME", "=absent0", 1),
        ("HCCLX_DEVICE", "abacus", 107000),
    ],
)
def test_a_failed_start_up_is_logged(log_of, name, value, code):
    (line,) = log_of(f"assert (code := start()) == {code}, code", **{name: value})
    assert line.startswith("error: ") and name in line


def test_what_is_no_fault_is_not_logged(log_of):
    script = """
assert lib.aclInit(None) == 0 and lib.aclInit(None) == 100002
assert lib.aclrtGetDevice(byref(out)) == lib.aclrtGetCurrentContext(byref(out)) == 107002
assert start() == lib.aclrtCreateEventWithFlag(byref(out), 1) == 0
assert lib.aclrtStreamWaitEvent(stream, out) == 0
assert lib.aclrtSynchronizeStreamWithTimeout(stream, 1) == 507046
assert lib.aclrtSynchronizeDeviceWithTimeout(1) == 507046
assert lib.HcclxDrainDevice(1) == 9
"""
    assert log_of(script) == []


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("HCCLX_TRANSPROT", "tcp", "did you mean HCCLX_TRANSPORT?"),
        ("hcclx_trace", "x", "did you mean HCCLX_TRACE?"),
        ("HCCLX_HEARTBEAT", "1", "did you mean HCCLX_HEARTBEAT_TIMEOUT?"),
        ("HCCLX_BUFFSIZE", "1", "did you mean HCCL_BUFFSIZE?"),
        ("HCCLX_COLOUR_SCHEME", "1", "docs/variables.md"),
        ("ASCEND_GLOBAL_LOG_LEVEL", "loud", "is ignored"),
        ("ASCEND_RT_VISIBLE_DEVICES", "0,x,2", '"x" is neither an id nor a range'),
        ("ASCEND_RT_VISIBLE_DEVICES", "0-15", "no device 8"),
    ],
)
def test_a_variable_that_cannot_take_effect_is_warned_of_once(log_of, name, value, words):
    (line,) = log_of("lib.aclrtGetDeviceCount(byref(out))\nassert start() == 0", **{name: value})
    assert line.startswith(f"warning: {name} is") and words in line


def test_no_documented_variable_is_unknown(log_of, source_dir):
    names = set(re.findall(r"HCCLX_[A-Z_]+", (source_dir / "docs/variables.md").read_text()))
    lines = log_of("assert start() == 0", **dict.fromkeys(names, ""))
    assert len(names) >= 10 and lines == []
