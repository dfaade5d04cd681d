"""The order of the core's folders, which the top CMakeLists.txt lists, and their namespaces."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ORDER = re.search(r"foreach\(folder ([^)]*)\)", (ROOT / "CMakeLists.txt").read_text())[1].split()
HEADER_ONLY = {"base/float_mode.h", "base/hash.h", "base/lifetime.h"}
SHARED = {"npu": ["plugin/torch/"], "tensorflow": ["plugin/ge/hcom_plugin.h"]}


def sources(folder):
    found = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".cc", ".cu", ".h")]
    assert found
    return found


def forbidden_includes(text, allowed):
    includes = re.findall(r'#include ["<]([^">]+)', text)
    ours = ("base/", "device/", "transport/", "hcomm/", "plugin/", "tools/", "test/", "bench/", ".")
    internal = (name for name in includes if not (ROOT / "include" / name).exists())
    return [name for name in internal if name.startswith(ours) and not name.startswith(allowed)]


def test_the_check_finds_an_include_against_the_order():
    text = '#include "base/log.h"\n#include "hcomm/comm/tasks.h"\n#include "../x.h"\n'
    assert forbidden_includes(text, ("base/",)) == ["hcomm/comm/tasks.h", "../x.h"]


def test_every_folder_is_in_the_order():
    folders = {f"hcomm/{path.name}" for path in (ROOT / "hcomm").iterdir()}
    assert folders | {"base", "device", "transport"} == set(ORDER)


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_includes_only_earlier_ones_and_has_its_namespace(folder):
    allowed = tuple(f"{earlier}/" for earlier in ORDER[: ORDER.index(folder) + 1])
    for path in sources(folder):
        text = path.read_text()
        assert forbidden_includes(text, allowed) == [], path
        assert re.search(rf"namespace hcclx::(inline )?{Path(folder).name}\b", text), path


@pytest.mark.parametrize("plugin", sorted(path.name for path in (ROOT / "plugin").iterdir()))
def test_a_plugin_uses_only_the_c_interface_and_header_only_base(plugin):
    for path in sources(f"plugin/{plugin}"):
        shared = SHARED.get(plugin, [])
        allowed = (f"plugin/{plugin}/", *shared, *HEADER_ONLY)
        assert forbidden_includes(path.read_text(), allowed) == [], path
