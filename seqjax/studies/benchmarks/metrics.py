"""The figures in a benchmark's rows, each with its spread."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from seqjax.benchmark.timing import product_std, relative_std
from seqjax.studies.figures import Figures

Row = dict[str, Any]


class Metric(NamedTuple):
    heading: str
    axis: str
    scale: float = 1
    # "rounds": it follows from the timed rounds. "once": it is timed once. "exact": it is counted.
    kind: str = "rounds"


METRICS = {
    "seconds": Metric("ms", "Time (ms)", 1000),
    "tokens_per_second": Metric("tokens/s", "Tokens per second"),
    "examples_per_second": Metric("examples/s", "Examples per second"),
    "gflops": Metric("GFLOP/s", "GFLOP/s"),
    "share_of_peak": Metric("% of peak", "Share of the matmul peak (%)", 100),
    "launches_per_step": Metric("launches a step", "Kernel launches a step", kind="exact"),
    "loop_launches_per_step": Metric("in loops", "Kernel launches a step, in loops", kind="exact"),
    "launches": Metric("launches", "Kernel launches", kind="exact"),
    "compile_seconds": Metric("compile s", "Compile time (s)", kind="once"),
    "memory_bytes": Metric("MiB", "Memory (MiB)", 2**-20, "exact"),
}


class _TimedOnce(Figures):
    """Its spread is unknown, and no timing repeats to four digits."""

    @property
    def place(self) -> int:
        return super().place + 2


class _Count(Figures):
    @property
    def place(self) -> int:
        return 0


def timed(value: float, std: float | None) -> Figures:
    return Figures(value, std) if std else _TimedOnce(value)


def held(rows: Sequence[Row]) -> list[str]:
    return [name for name in METRICS if any(row.get(name) is not None for row in rows)]


def figures(name: str, repetitions: Sequence[Row]) -> Figures | None:
    """The mean of the files' values. Its variance is that between them, plus the mean of that within each."""
    metric, rows = METRICS[name], [row for row in repetitions if row.get(name) is not None]
    if not rows:
        return None
    values = [metric.scale * row[name] for row in rows]
    mean, between = statistics.fmean(values), statistics.variance(values) if values[1:] else 0
    if metric.kind == "exact":
        return Figures(mean, math.sqrt(between)) if between else (Figures if mean % 1 else _Count)(mean)
    spreads = (relative_std(row["samples"]) if metric.kind == "rounds" else None for row in rows)
    within = [
        (value * spread) ** 2 for value, spread in zip(values, spreads, strict=True) if spread is not None
    ]
    return timed(mean, math.sqrt(between + statistics.fmean(within or [0])))


def speedup(baseline: Sequence[Row], other: Sequence[Row]) -> Figures | None:
    before, after = figures("seconds", baseline), figures("seconds", other)
    if before is None or after is None:
        return None
    relative = product_std(*(each.std and each.std / each.mean for each in (before, after)))
    return timed(ratio := before.mean / after.mean, relative and ratio * relative)
