"""Turns measurements into a Markdown table and an SVG chart."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from cases import Case

MEMORY_NAMES = {"device": "aclrtMalloc", "malloc": "malloc"}


@dataclass(frozen=True)
class Measurement:
    case: str
    contender: str
    setting: str
    round: int
    inputs: str
    bytes: int
    median_us: float
    mean_us: float
    p99_us: float
    singles: int
    algorithm: str


@dataclass(frozen=True)
class Timing:
    """The medians over the rounds of one contender at one setting."""

    median_us: float
    p99_us: float
    label: str


@dataclass(frozen=True)
class Point:
    bytes: int
    ours: Timing
    peer: Timing
    target: float | None
    speedup: float


@dataclass(frozen=True)
class Series:
    title: str
    variant: str
    points: list[Point]


def timings(measurements: Sequence[Measurement]) -> dict[tuple[str, str], Timing]:
    groups = defaultdict(list)
    for m in measurements:
        groups[m.contender, m.setting].append(m)
    return {
        key: Timing(
            statistics.median(m.median_us for m in group),
            statistics.median(m.p99_us for m in group),
            group[0].algorithm if key[0] == "hcclx" else " ".join(key).strip(),
        )
        for key, group in groups.items()
    }


def summarise(case: Case, measurements: Sequence[Measurement]) -> list[Series]:
    found = []
    for inputs in case.inputs:
        rows = [m for m in measurements if (m.case, m.inputs) == (case.name, inputs)]
        for memory in case.targets:
            points = []
            for size in case.sizes:
                times = timings([m for m in rows if m.bytes == size])
                peers = [timing for key, timing in times.items() if key[0] != "hcclx"]
                if peers and (ours := times.get(("hcclx", memory))):
                    best = min(peers, key=lambda timing: timing.median_us)
                    target = case.target(memory, inputs, size)
                    points.append(Point(size, ours, best, target, best.median_us / ours.median_us))
            variant = MEMORY_NAMES[memory] + (", rewritten" if inputs == "rewritten" else "")
            if points:
                found.append(Series(f"{case.title}, {case.ranks} ranks", variant, points))
    return found


def size_name(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def microseconds(timing: Timing) -> str:
    median, p99 = (
        f"{t:.0f}" if t >= 100 else f"{t:.3g}" for t in (timing.median_us, timing.p99_us)
    )
    return f"{median} ({p99})"


def table(all_series: Sequence[Series]) -> str:
    lines = [
        "| Case | Size | hcclx | Algorithm | Best peer | Which | Speed-up | Target | |",
        "|---|--:|--:|---|--:|---|--:|--:|---|",
    ]
    for series in all_series:
        for p in series.points:
            cells = (
                f"{series.title}, {series.variant}" if p is series.points[0] else "",
                size_name(p.bytes),
                microseconds(p.ours),
                p.ours.label,
                microseconds(p.peer),
                p.peer.label,
                f"**{p.speedup:.2f}**",
                f"{p.target:g}" if p.target else "",
                "missed" if p.target and p.speedup < p.target else "",
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(["Microseconds per call: median (99th percentile).", "", *lines, ""])


def chart(all_series: Sequence[Series]) -> str:
    """Speed-up against size, both logarithmic. Draws the series that have several sizes."""
    colours = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
    drawn = [series for series in all_series if len(series.points) > 1]
    points = [p for series in drawn for p in series.points]
    sizes = sorted({p.bytes for p in points})
    low = math.floor(min([0.0, *(math.log2(p.speedup) for p in points)]))
    high = math.ceil(max([1.0, *(math.log2(p.speedup) for p in points)]))
    left, right, top, bottom = 60, 720, 45, 345
    height = bottom + 50 + 20 * math.ceil(len(drawn) / 2)

    def x(size: int) -> float:
        return left + (right - left) * math.log(size / sizes[0]) / math.log(sizes[-1] / sizes[0])

    def y(speedup: float) -> float:
        return bottom - (bottom - top) * (math.log2(speedup) - low) / (high - low)

    def text(at_x: float, at_y: float, anchor: str, words: str) -> str:
        return f'<text x="{at_x:.1f}" y="{at_y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}"'
        ' font-family="sans-serif" font-size="13">',
        f'<rect width="760" height="{height}" fill="white"/>',
        text(
            left, 24, "start", "Speed-up over the fastest peer at each size (above 1x, hcclx wins)"
        ),
    ]
    for speedup in (2.0**power for power in range(low, high + 1)):
        shade = "#000000" if speedup == 1 else "#dddddd"
        parts.append(f'<path d="M{left} {y(speedup):.1f}H{right}" stroke="{shade}"/>')
        parts.append(text(left - 10, y(speedup) + 4, "end", f"{speedup:.3g}x"))
    parts += [text(x(size), bottom + 22, "middle", size_name(size)) for size in sizes]
    for index, series in enumerate(drawn):
        colour = colours[index % len(colours)]
        dashes = ' stroke-dasharray="6 4"' * (index // len(colours) % 2)
        pen = f'fill="none" stroke="{colour}" stroke-width="2"{dashes}'
        spots = [(f"{x(p.bytes):.1f}", f"{y(p.speedup):.1f}") for p in series.points]
        parts.append(f'<polyline points="{" ".join(map(",".join, spots))}" {pen}/>')
        parts += [f'<circle cx="{cx}" cy="{cy}" r="3" fill="{colour}"/>' for cx, cy in spots]
        key_x, key_y = 30 + index % 2 * 365, bottom + 50 + index // 2 * 20
        parts.append(f'<path d="M{key_x} {key_y}h22" {pen}/>')
        parts.append(text(key_x + 28, key_y + 4, "start", f"{series.title}, {series.variant}"))
    return "\n".join([*parts, "</svg>", ""])
