"""Benchmark files side by side."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.pictures import add_legend, as_label
from seqjax.studies.figures import Figures
from seqjax.training.migration.names import migrated_benchmark_rows

_CASE = ("cell", "pass", "shape", "method")
# The other settings change what is timed.
_CASE_SETTINGS = (
    "preset",
    "shapes",
    "cell",
    "passes",
    "implementation",
    "peers",
    "platform",
    "repeats",
    "profile",
)


class Benchmarks:
    """Times are compared only between cases with the same settings."""

    def __init__(self, paths: Sequence[Path]) -> None:
        parts = [(path, results) for path in paths for results in _read(path)]
        settings = [results["settings"] for _, results in parts]
        names = dict.fromkeys(name for each in settings for name in each if name not in _CASE_SETTINGS)
        differing = [name for name in names if len({json.dumps(each.get(name)) for each in settings}) > 1]
        self._keys = [*_CASE[:-1], *differing, _CASE[-1]]
        unique = len({path.stem for path in paths}) == len(paths)
        self._devices: dict[str, str] = {}
        self._cases: dict[tuple[str, ...], dict[str, dict[str, Any]]] = {}
        for path, results in parts:
            source = path.stem if unique else str(path)
            self._devices[source] = results["devices"][0]["kind"]
            for row in results["rows"]:
                if "seconds" in row:
                    case = tuple(str((results["settings"] | row).get(name)) for name in self._keys)
                    self._cases.setdefault(case, {})[source] = row
        if not self._cases:
            raise UsageError(f"{paths[0]} holds no timed case")

    def table(self) -> tuple[list[dict[str, Any]], list[str]]:
        first, *others = self._devices
        times = {source: f"ms, {source} ({device})" for source, device in self._devices.items()}
        gains = {source: f"speed-up, {source} over {first}" for source in others}
        rows = []
        for case, timed in self._cases.items():
            row: dict[str, Any] = dict(zip(self._keys, case, strict=True))
            for source, figures in timed.items():
                row[times[source]] = Figures.of([1000 * figures["seconds"]])
                if source != first and first in timed:
                    row[gains[source]] = Figures.of([timed[first]["seconds"] / figures["seconds"]])
            rows.append(row)
        return rows, [*self._keys, *times.values(), *gains.values()]

    def notes(self) -> list[str]:
        return []

    def draw(self) -> Any:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 1.5 + 0.19 * len(self._cases)), layout="constrained")
        axes, marks = figure.subplots(), []
        for source in self._devices:
            rates = [timed.get(source, {}).get("gflops", float("nan")) for timed in self._cases.values()]
            marks += axes.semilogx(rates, range(len(rates)), "o", alpha=0.8)
        labels = [as_label(", ".join(case), 70) for case in self._cases]
        axes.set_yticks(range(len(labels)), labels, fontsize=8, parse_math=False)
        axes.set(xlabel="GFLOP/s", ylim=(len(labels) - 0.5, -0.5))
        axes.grid(alpha=0.3, which="both")
        names = [f"{source} ({device})" for source, device in self._devices.items()]
        add_legend(figure, marks, names, loc="outside upper center", ncols=2, frameon=False)
        return figure


def _read(path: Path) -> list[dict[str, Any]]:
    """The accelerator check's file holds several benchmarks."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    parts = [content, *content.values()] if isinstance(content, dict) else []
    found = [
        part for part in parts if isinstance(part, dict) and {"rows", "settings", "devices"} <= part.keys()
    ]
    if not found:
        raise UsageError(f"{path} is neither a run directory nor a JSON file that seqjax benchmark wrote")
    return [part | {"rows": migrated_benchmark_rows(part["rows"])} for part in found]
