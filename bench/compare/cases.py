"""What is compared, and the speed-up over the best peer that each size should reach."""

from dataclasses import dataclass, field

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
LEVEL = (1.0,) * len(SIZES)


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    op: str = "all_reduce"
    ranks: int = 2
    # For each kind of memory that hcclx is given, a target for each of SIZES.
    targets: dict[str, tuple[float, ...]] = field(default_factory=lambda: {"device": LEVEL})
    sizes: tuple[int, ...] = SIZES[:5]
    inputs: tuple[str, ...] = ("unchanged",)
    tcp: bool = False
    busy: bool = False
    hosts: int = 1
    delay_ms: int = 0

    def target(self, memory: str, inputs: str, size: int) -> float | None:
        """The targets are for unchanged inputs, the field's convention."""
        if inputs != "unchanged":
            return None
        return self.targets[memory][SIZES.index(size)] if size in SIZES else 1.0


BOTH_INPUTS = ("unchanged", "rewritten")
BOTH_LEVEL: dict[str, tuple[float, ...]] = {"device": LEVEL, "malloc": LEVEL}

CASES = (
    Case(
        "allreduce",
        "Allreduce",
        targets={"device": (1.2, 1.5, 2, 2, 2.5, 2.5), "malloc": (1.2, 1.3, 1.3, 1.3, 1.5, 1.5)},
        sizes=SIZES,
        inputs=BOTH_INPUTS,
    ),
    Case(
        "reduce-scatter",
        "Reduce-scatter",
        op="reduce_scatter",
        targets={"device": (1.2, 1.5, 2, 2, 2, 1.8)},
        sizes=SIZES,
        inputs=BOTH_INPUTS,
    ),
    Case(
        "allreduce-8",
        "Allreduce",
        ranks=8,
        targets={"device": (1.5, 1.5, 2, 2, 2, 2), "malloc": LEVEL},
        sizes=SIZES,
    ),
    Case(
        "tcp",
        "Allreduce over TCP",
        targets={"device": (1.2, 1.2, 1.3, 1.1, 1.3, 1.3)},
        sizes=SIZES,
        tcp=True,
    ),
    Case("allgather", "Allgather", op="all_gather", targets=BOTH_LEVEL),
    Case("broadcast", "Broadcast", op="broadcast", targets=BOTH_LEVEL),
    Case("reduce", "Reduce", op="reduce", targets=BOTH_LEVEL),
    Case("alltoall", "All-to-all", op="alltoall", targets=BOTH_LEVEL),
    Case("send-recv", "Send and receive", op="send_recv", targets=BOTH_LEVEL),
    Case("barrier", "Barrier", op="barrier", sizes=(0,)),
    Case("allreduce-32", "Allreduce", ranks=32, sizes=SIZES[:4]),
    Case("allreduce-64", "Allreduce", ranks=64, sizes=SIZES[:4]),
    Case("busy", "Allreduce beside a busy process", busy=True, sizes=SIZES[:4]),
    Case("hosts", "Allreduce on 4 hosts", ranks=8, hosts=4),
    Case("hosts-delay", "Allreduce on 4 hosts, 1 ms per link", ranks=8, hosts=4, delay_ms=1),
)
