"""The hcclx runtime, and the extras of its PyTorch backend. Importing this needs no PyTorch."""

from __future__ import annotations

import ctypes
import os
from typing import TYPE_CHECKING

from _hcclx_torch import ROOT as _ROOT
from _hcclx_torch import Options, extension, load_extension, register

from ._recovery import grow, join, shrink

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch

__all__ = ["Options", "empty", "grow", "join", "load_operators", "register", "shrink"]


def _load_runtime() -> None:
    """The loader finds a library that is loaded by its name alone, as in CDLL("libhccl.so")."""
    folder = _ROOT / "lib64"
    # The names belong to another install, or to CANN, if its set_env.sh is in effect.
    home = os.environ.get("ASCEND_HOME_PATH")
    if home and os.path.realpath(f"{home}/lib64") != os.path.realpath(folder):
        return
    for name in ("hcomm", "hccl", "acl_rt", "ascendcl", "msprofiler"):
        ctypes.CDLL(str(folder / f"lib{name}.so"))


_load_runtime()


def empty(size: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like torch.empty, in memory that the other ranks on this host read and write directly."""
    import torch

    meta = torch.empty([size] if isinstance(size, int) else size, dtype=dtype, device="meta")
    flat: torch.Tensor = extension().allocate(meta.numel(), meta.dtype)
    return flat.view(meta.shape).detach()


def load_operators() -> None:
    """Defines torch.ops.hcclx. Making a group for CPU or CUDA tensors does so too."""
    load_extension()
