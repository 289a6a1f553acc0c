"""Benchmark files side by side: a row for each case, and columns for each setup and dtype."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seqjax.errors import UsageError
from seqjax.studies.benchmarks import plots
from seqjax.studies.benchmarks.files import CASE_SETTINGS, STEP_SETTINGS, Setup, read_setups
from seqjax.studies.benchmarks.metrics import METRICS, Row, figures, held, speedup


class _Side(NamedTuple):
    setup: Setup
    dtype: str


class Benchmarks:
    """Files of one setup are repetitions. Only another setup, or another dtype, gives a speed-up."""

    def __init__(self, paths: Sequence[Path], metrics: Sequence[str] = ()) -> None:
        self._setups = read_setups(paths)
        rows = [row for setup in self._setups for row in setup.rows]
        if unknown := [name for name in metrics if name not in held(rows)]:
            raise UsageError(f"--metrics={unknown[0]}: expected one of {', '.join(held(rows))}")
        self._metrics = list(dict.fromkeys(metrics)) or held(rows)[:1]
        settings = ("run", *CASE_SETTINGS, *STEP_SETTINGS)
        self._varied = [name for name in settings if len({row.get(name) for row in rows} - {None}) > 1]
        self._keys = ["cell", "pass", "shape", *self._varied, "method"]
        self._cases: dict[tuple[Any, ...], dict[_Side, list[Row]]] = {}
        self._sides = list(dict.fromkeys(_Side(s, row["dtype"]) for s in self._setups for row in s.rows))
        self._dtypes = list(dict.fromkeys(side.dtype for side in self._sides))
        for setup in self._setups:
            for row in setup.rows:
                case = self._cases.setdefault(tuple(map(row.get, self._keys)), {})
                case.setdefault(_Side(setup, row["dtype"]), []).append(row)

    def table(self) -> tuple[list[dict[str, Any]], list[str]]:
        rows = []
        shared = {} if self._dtypes[1:] else {"dtype": self._dtypes[0]}
        for case, found in self._cases.items():
            row: dict[str, Any] = dict(zip(self._keys, case, strict=True)) | shared
            for name in self._metrics:
                for side in self._sides:
                    row[self._heading(METRICS[name].heading, side)] = figures(name, found.get(side, []))
            for side, base in self._pairs():
                gain = speedup(found.get(base, []), found.get(side, []))
                row[f"speed-up, {self._name(side)} over {self._name(base)}"] = gain
            for side in self._sides if self._is_repeated() else ():
                row[self._heading("repetitions", side)] = len(found.get(side, [])) or None
            rows.append(row)
        return rows, list(rows[0])

    def notes(self) -> list[str]:
        """What the figures are, and where they come from."""
        notes = []
        if self._is_timed():
            notes.append("A time or a rate is the median of a benchmark's rounds ± their standard deviation.")
        if self._is_repeated():
            notes.append(
                "Over repetitions, a figure is the mean, and its ± adds the variance between them to that "
                "within."
            )
        if self._pairs():
            notes.append("A speed-up is a ratio of times, and its ± is propagated from theirs.")
        timings = [rows for case in self._cases.values() for rows in case.values() if "seconds" in rows[0]]
        if self._is_timed() and any(len(rows) == 1 for rows in timings):
            notes.append(
                "Times vary more between benchmarks than within one. Add a repeated benchmark to see by "
                "how much."
            )
        if self._is_timed() and any(len(rows) == len(rows[0]["samples"]) == 1 for rows in timings):
            notes.append("A figure without a ± rests on one round, so its spread is unknown.")
        if any(setup.facts["code of seqjax"] is None and setup.paths[1:] for setup in self._setups):
            notes.append(
                "Files that record no host or code count as repetitions if their hardware and versions agree."
            )
        return [*notes, *map(self._describe, self._setups)]

    def draw(self) -> Any:
        """The first metric, against each size that varies."""
        points = []
        for case, found in self._cases.items():
            names = dict(zip(self._keys, case, strict=True))
            varied = [f"{name}={names[name]}" for name in self._varied if names[name] is not None]
            texts = " ".join([names["cell"], *varied]), names["pass"], names["shape"], names["method"]
            for side, rows in found.items():
                if value := figures(self._metrics[0], rows):
                    points.append(plots.Point(*texts, self._name(side, with_device=True), value))
        return plots.draw(points, METRICS[self._metrics[0]].axis)

    def _pairs(self) -> list[tuple[_Side, _Side]]:
        """Each with the first of its setup, and of its dtype. If it is both, with the first of all."""
        pairs = []
        for side in self._sides[1:] if self._is_timed() else ():
            firsts = (next(each for each in self._sides if each[axis] == side[axis]) for axis in (0, 1))
            pairs += [(side, base) for base in firsts if base != side] or [(side, self._sides[0])]
        return pairs

    def _is_timed(self) -> bool:
        return any(METRICS[name].kind == "rounds" for name in self._metrics)

    def _is_repeated(self) -> bool:
        return any(rows[1:] for case in self._cases.values() for rows in case.values())

    def _name(self, side: _Side, with_device: bool = False) -> str:
        setup = side.setup.name + f" ({side.setup.facts['device']})" * with_device
        return " ".join([setup] * bool(self._setups[1:]) + [side.dtype] * bool(self._dtypes[1:]))

    def _heading(self, heading: str, side: _Side) -> str:
        return ", ".join(filter(None, [heading, self._name(side, with_device=heading != "repetitions")]))

    def _describe(self, setup: Setup) -> str:
        """With what sets it apart from the others."""
        facts = [setup.facts["device"]] + [
            f"{name} {'none' if value is None else value}"
            for name, value in setup.facts.items()
            if name != "device" and not all(other.admits({name: value}) for other in self._setups)
        ]
        files = ", ".join(map(str, setup.paths))
        return f"{setup.name if self._setups[1:] else 'Source'}: {files}, on {'; '.join(facts)}."
