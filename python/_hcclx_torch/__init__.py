"""Registers the backend. It runs in `import torch`, so only a group compiles or loads native code.

That is why it is outside the package hcclx, whose import loads the runtime.
"""

import atexit
import functools
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).parents[1] / "hcclx"
_OWNERS_OF_HCCL = ("torch_npu", "habana_frameworks")

# For the next process group to take over, instead of meeting its peers in the store.
grown_groups: list[object] = []
_extension: ModuleType | None = None


@dataclass(frozen=True)
class Options:
    """For the pg_options argument of init_process_group and new_group."""

    overlap: bool = True
    """If false, a collective ends before its call returns, even with async_op=True."""


@functools.cache
def load_extension() -> ModuleType:
    """Only its operators' definitions are ready."""
    from _hcclx_build import pytorch

    module = pytorch.load(ROOT, "backend")
    _keep_float8_types_in_broadcast()
    _define_operators(module)
    return module


def extension(device_id: Any = None, rank: int = 0) -> ModuleType:
    """The first call starts the runtime, and chooses this process's device."""
    global _extension
    if _extension is None:
        library = os.fsencode(ROOT / "lib64" / "libhcomm.so")
        load_extension().load_runtime(library, _choose_device(device_id, rank))
        _extension = load_extension()
    return _extension


def _choose_device(device_id: Any, rank: int) -> int:
    import torch
    import torch.distributed as dist

    if device_id is not None and device_id.type == "cuda":
        return int(device_id.index)
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    # GPU 0 is also the current one of a script that has yet to select its own.
    if started and (selected := torch.cuda.current_device()):
        return selected
    if local_rank := os.environ.get("LOCAL_RANK"):
        return max(int(local_rank), 0)
    if started or "cuda" not in os.environ.get("HCCLX_DEVICE", "").lower():
        return 0
    # Only torchrun sets LOCAL_RANK. PyTorch's device mesh makes the same guess.
    return (dist.get_rank() if dist.is_initialized() else rank) % max(torch.cuda.device_count(), 1)


def _define_operators(module: ModuleType) -> None:
    import torch
    from torch._higher_order_ops import effects
    from torch.jit._builtins import _register_builtin

    for name, bind in module.define_operators().items():
        functional = getattr(torch.ops.hcclx, name).default
        effects._register_effectful_op(functional, effects._EffectType.ORDERED)
        packet = getattr(torch.ops.hcclx, f"{name}_")
        packet._op = bind(packet._op)
        _register_builtin(packet._op, f"hcclx::{name}_")  # FX finds the schema by this.


def _keep_float8_types_in_broadcast() -> None:
    """dist.broadcast passes an 8-bit float as uint8, which would hide that ranks' types differ.

    Nothing leads from that view back to the type. So for groups of this backend, and only those,
    the private test by which PyTorch decides on the view answers no.
    """
    from torch.distributed import distributed_c10d as c10d

    is_float8 = vars(c10d).get("_is_fp8")
    if is_float8 is None:
        return

    def needs_view(tensor: Any) -> bool:
        if not is_float8(tensor):
            return False
        group: Any = sys._getframe(1).f_locals.get("group")
        try:
            return not extension().is_hcclx(group._get_backend(tensor.device))
        except (AttributeError, RuntimeError):  # A group written in Python has no backends.
            return True

    vars(c10d)["_is_fp8"] = needs_view


def _create(name: str, group: Any, options: object) -> Any:
    # Scripts written for other backends pass those backends' options, which mean nothing here.
    overlap = options.overlap if isinstance(options, Options) else True
    # PyTorch tells a backend its device_id only after making it.
    device_id = sys._getframe(1).f_locals.get("device_id")
    return extension(device_id, group.group_rank).create(
        name,
        group.group_id,
        group.store,
        group.group_rank,
        group.group_size,
        group.timeout,
        overlap,
        grown_groups.pop() if grown_groups else None,
    )


def _close() -> None:
    if _extension is not None:
        _extension.close_all()


def _hccl_is_taken(known: list[str]) -> bool:
    return (
        "hccl" in known
        or any(importlib.util.find_spec(owner) for owner in _OWNERS_OF_HCCL)
        or bool(importlib.metadata.entry_points(group="torch.distributed.backends", name="hccl"))
    )


def register() -> None:
    """Registers the backend. Needed only with TORCH_DEVICE_BACKEND_AUTOLOAD=0."""
    try:
        import torch.distributed as dist

        if not dist.is_available() or "hcclx" in dist.Backend.backend_list:
            return
        # Now, so that it runs after the program's own exit handlers, which may use a group.
        atexit.register(_close)
        taken = _hccl_is_taken(dist.Backend.backend_list)
        for name in ["hcclx"] if taken else ["hcclx", "hccl"]:
            create = functools.partial(_create, name)
            dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])
    except Exception as error:  # It would become a failure of `import torch`.
        warnings.warn(f"hcclx could not register with this PyTorch: {error!r}", stacklevel=2)
