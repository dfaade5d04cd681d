"""Shrinking a process group to its survivors, and growing the default one by new processes.

A new process finds the job through a store:

  1. It draws a ticket, by adding to `tickets`, and waits for the key `invitation/<ticket>`.
  2. In `grow`, rank 0 sets that key for every ticket that lacks it, to a rank and a root info.
  3. Both sides call the runtime. If that fails, the new process draws another ticket.

A process that stops waiting sets its own key, so that the job does not wait for it.
"""

from __future__ import annotations

import hashlib
import json
import time
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from _hcclx_torch import Options, extension, grown_groups

if TYPE_CHECKING:
    from torch import device
    from torch._C._distributed_c10d import Store
    from torch.distributed import ProcessGroup

_TICKETS = "hcclx/grow/tickets"
_ANSWERED = "hcclx/grow/answered"  # Up to this ticket, all have their key.
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _Invitation:
    """All that a rank needs to make the grown group."""

    root_info: str
    rank: int
    size: int
    backend: str
    overlap: bool
    binds_gpu: bool  # PyTorch makes subgroups in another way then, so all ranks must agree.
    group_timeout: float
    timeout: float


def _invitation_key(ticket: int) -> str:
    return f"hcclx/grow/invitation/{ticket}"


def _backend_of(group: ProcessGroup) -> Any:
    """This package's, or else one that the extension refuses by name."""
    backends = [group._get_backend(kind) for kind in group._device_types]
    return max((getattr(one, "wrapped_pg", one) for one in backends), key=extension().is_hcclx)


def _leave_out(lost: list[int], group: ProcessGroup) -> ProcessGroup:
    import torch
    from torch.distributed import distributed_c10d as c10d

    if not lost:
        return group
    if not hasattr(c10d, "shrink_group"):
        raise RuntimeError(
            f"hcclx: ranks {lost} are lost, and PyTorch {torch.__version__} cannot shrink a group: "
            "restart the job, or upgrade to PyTorch 2.10"
        )
    kinds = group._device_types
    shrunk = c10d.shrink_group(lost, group, c10d.SHRINK_ABORT)
    # PyTorch registers the new backend for one kind of device only.
    [registered] = shrunk._device_types
    for kind in kinds:
        if kind != registered:
            shrunk._register_backend(
                kind, c10d.ProcessGroup.BackendType.CUSTOM, shrunk._get_backend(registered)
            )
    return shrunk


def shrink(
    group: ProcessGroup | None = None, timeout: timedelta = timedelta(seconds=30)
) -> ProcessGroup:
    """Aborts `group`, and returns a group of the ranks that call this, in their old order.

    A rank that is not known to be dead has `timeout` to call it too. If all do, the result is
    `group` itself, working again. Otherwise this acts as torch.distributed.shrink_group.
    """
    from torch.distributed import distributed_c10d as c10d

    group = group or c10d._get_default_group()
    return _leave_out(extension().shrink(_backend_of(group), timeout), group)


def _make_default_group(
    grown: object, invitation: _Invitation, store: Store, device_id: device | None
) -> None:
    import torch.distributed as dist
    from torch._C._distributed_c10d import PrefixStore

    job = hashlib.sha256(invitation.root_info.encode()).hexdigest()[:16]
    grown_groups.append(grown)
    try:
        dist.init_process_group(
            invitation.backend,
            timeout=timedelta(seconds=invitation.group_timeout),
            world_size=invitation.size,
            rank=invitation.rank,
            store=PrefixStore(f"hcclx/grow/{job}", store),
            pg_options=None if invitation.overlap else Options(overlap=False),
            device_id=device_id,
        )
    finally:
        grown_groups.clear()


def _waiting_tickets(store: Store) -> list[int]:
    answered, drawn = store.add(_ANSWERED, 0), store.add(_TICKETS, 0)
    tickets = range(answered + 1, drawn + 1)
    waiting = [ticket for ticket in tickets if not store.check([_invitation_key(ticket)])]
    if tickets and not waiting:
        store.set(_ANSWERED, str(drawn))
    return waiting


def grow(store: Store, timeout: timedelta = timedelta(seconds=30)) -> bool:
    """Adds the processes that wait in `join` on `store` to the default group, after its ranks.

    Every rank calls it, with no work in flight. If nobody waits it costs one small broadcast, and
    returns False. Otherwise it returns True, and the program must go on as it does after `shrink`.
    If a process is lost meanwhile, or takes longer than `timeout`, this acts as `shrink`.
    """
    import torch
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    group = c10d._get_default_group()
    backend = _backend_of(group)
    group_timeout, overlap = extension().settings_of(backend)
    tickets = _waiting_tickets(store) if group.rank() == 0 else []
    count = torch.tensor([len(tickets)], device="cpu")
    backend.broadcast(count, 0).wait()  # The group itself may take only CUDA tensors.
    if not count:
        return False
    root_info = bytearray(extension().new_root_info() if tickets else extension().root_info_bytes)
    backend.broadcast(torch.frombuffer(root_info, dtype=torch.uint8), 0).wait()
    device_id = group.bound_device_id
    own = _Invitation(
        root_info=root_info.hex(),
        rank=group.rank(),
        size=group.size() + int(count),
        backend=dist.get_backend(),
        overlap=overlap,
        binds_gpu=device_id is not None and extension().runtime_gpu() >= 0,
        group_timeout=group_timeout.total_seconds(),
        timeout=timeout.total_seconds(),
    )
    for rank, ticket in enumerate(tickets, group.size()):
        store.set(_invitation_key(ticket), json.dumps(asdict(replace(own, rank=rank))))

    result = extension().grow(backend, bytes(root_info), own.size, timeout)
    if isinstance(result, list):
        _leave_out(result, group)
    else:
        dist.destroy_process_group()
        _make_default_group(result, own, store, device_id)
    return True


def _await_invitation(store: Store, deadline: float) -> _Invitation | None:
    key = _invitation_key(store.add(_TICKETS, 1))
    try:
        while not store.check([key]):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_SECONDS)
        return _Invitation(**json.loads(store.get(key)))
    finally:
        store.set(key, "taken")


def join(store: Store, timeout: timedelta = timedelta(minutes=10)) -> None:
    """In place of init_process_group, joins the running job that calls `grow` with this store.

    The default group then has that job's backend, timeout and options. This tries again if an
    attempt fails, and raises DistBackendError if the job has not taken it within `timeout`.
    """
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        raise ValueError("hcclx.join makes the default process group, but it exists already")
    runtime = extension()  # It may have to compile, and the job should not wait for that.
    deadline = time.monotonic() + timeout.total_seconds()
    cause = "no rank 0 called hcclx.grow with this store"
    while time.monotonic() <= deadline and (invitation := _await_invitation(store, deadline)):
        try:
            grown = runtime.join(
                bytes.fromhex(invitation.root_info),
                invitation.size,
                invitation.rank,
                timedelta(seconds=invitation.timeout),
                timedelta(seconds=invitation.group_timeout),
            )
        except dist.DistBackendError as error:
            cause = f"the last attempt failed: {error}"
        else:
            gpu = torch.device("cuda", runtime.runtime_gpu()) if invitation.binds_gpu else None
            return _make_default_group(grown, invitation, store, gpu)
    raise dist.DistBackendError(
        f"hcclx: the job did not take this process within {timeout.total_seconds():g} s; {cause}"
    )
