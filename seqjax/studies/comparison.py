"""Runs side by side: those that differ only in their seed are one line."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

from seqjax.errors import UsageError
from seqjax.pictures import add_legend, to_png
from seqjax.studies.folder import badness
from seqjax.studies.summaries import FINISHED, Summary, score
from seqjax.studies.tables import PLOT_WRITER, Figures
from seqjax.tasks import task_of

_FILES = ("train", "valid", "test")
_MOST_COLOURS = 20


@dataclasses.dataclass(frozen=True)
class Group:
    runs: list[Summary]
    settings: dict[str, str]  # those in which the groups differ

    def figures(self, split: str, metric: str) -> Figures | None:
        values = [value for run in self.runs if (value := score(run, split, metric)) is not None]
        return Figures(values) if values else None


class Comparison:
    """Finished runs come first, and the best on validation data first among those."""

    def __init__(self, runs: Sequence[Summary], metrics: Sequence[str]) -> None:
        known = list(dict.fromkeys(name for run in runs for name in run.result.get("valid", {})))
        if unknown := [name for name in metrics if known and name not in known]:
            raise UsageError(f"--metrics={unknown[0]}: expected one of {', '.join(known)}")
        first = runs[0].metric if len({run.metric for run in runs}) == 1 else "loss"
        usual = {name for command in {run.command for run in runs} for name in task_of(command).METRICS}
        self._metrics = list(dict.fromkeys(metrics or [first, *filter(usual.__contains__, known)]))
        self._differing = _differing(runs)
        self._root = os.path.commonpath([os.path.dirname(os.path.abspath(run.name)) for run in runs])  # noqa: PTH100, PTH120
        alike: dict[Any, list[Summary]] = {}
        for run in runs:
            # The same data may lie in other files.
            settings = tuple(item for item in run.settings.items() if item[0] not in _FILES)
            key = run.command, settings, run.data, "test" in run.result
            # A seed that is repeated is no further sample.
            joins = run.status == FINISHED and all(run.seed != other.seed for other in alike.get(key, []))
            alike.setdefault(key if joins else run.name, []).append(run)
        self._groups = sorted((Group(each, self._shown(each[0])) for each in alike.values()), key=self._rank)

    def table(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The rows, and the order of the columns."""
        scores = {f"{split}_{name}": (split, name) for split in ("valid", "test") for name in self._metrics}
        several = any(len(group.runs) > 1 for group in self._groups)
        unfinished = any(group.runs[0].status != FINISHED for group in self._groups)
        rows = []
        for group in self._groups:
            seconds = [run.rows[-1]["seconds"] for run in group.runs if run.rows]
            row: dict[str, Any] = {"run": self._name(group), **group.settings}
            row |= {column: group.figures(*which) for column, which in scores.items()}
            row["runs"] = len(group.runs) if several else None
            row["seconds"] = round(Figures(seconds).mean) if seconds else None
            row["status"] = _status(group) if unfinished else None
            rows.append(row)
        return rows, ["run", *self._differing, "runs", *scores, "seconds", "status"]

    def draw(self) -> bytes:
        """The first metric on validation data, by step and by time, with a line for each run."""
        from matplotlib import colormaps
        from matplotlib.figure import Figure

        name = f"valid_{self._metrics[0]}"
        figure = Figure(figsize=(12, 4.8), layout="constrained")
        panels = dict(zip(("step", "seconds"), figure.subplots(1, 2, sharey=True), strict=True))
        colours = [colormaps["tab20"](i) for i in (*range(0, _MOST_COLOURS, 2), *range(1, _MOST_COLOURS, 2))]
        lines, values = {}, []
        for rank, group in enumerate(self._groups):
            finished = group.runs[0].status == FINISHED
            style = {"linestyle": "-" if finished else ":", "marker": ".", "markersize": 4, "linewidth": 1.2}
            style |= {"color": colours[rank]} if rank < _MOST_COLOURS else {"color": "lightgray", "zorder": 1}
            for run in group.runs:
                rows = [row for row in run.rows if row.get(name) is not None]
                values += [row[name] for row in rows]
                for axis, axes in panels.items() if rows else ():
                    (line,) = axes.plot([row[axis] for row in rows], [row[name] for row in rows], **style)
                    if rank < _MOST_COLOURS:
                        lines[self._label(group)] = line
        if not values:
            raise UsageError(f"--plot: no run has a validation {self._metrics[0]} yet")
        panels["step"].set(xlabel="step", ylabel=f"validation {self._metrics[0]}")
        panels["seconds"].set(xlabel="seconds of training")
        if 0 < 10 * min(values) < max(values):
            panels["step"].set_yscale("log")
        for axes in panels.values():
            axes.grid(alpha=0.3)
        add_legend(figure, [*lines.values()], [*lines], loc="outside right upper", fontsize=8, frameon=False)
        return to_png(figure, PLOT_WRITER)

    def _shown(self, run: Summary) -> dict[str, str]:
        values = {"command": run.command, **run.settings}
        return {name: _as_text(name, values[name]) for name in self._differing if name in values}

    def _rank(self, group: Group) -> tuple[Any, ...]:
        first, figures = group.runs[0], group.figures("valid", self._metrics[0])
        return (
            first.command,
            first.status != FINISHED,
            badness(self._metrics[0], figures.mean) if figures else math.inf,
        )

    def _name(self, group: Group) -> str:
        first, *others = dict.fromkeys(os.path.relpath(run.name, self._root) for run in group.runs)
        return f"{first} and {len(others)} more" if others else first

    def _label(self, group: Group) -> str:
        settings = " ".join(f"{name}={value}" for name, value in group.settings.items())
        fits = all(
            sum(len(name) + len(value) + 2 for name, value in each.settings.items()) <= 56
            for each in self._groups
        )
        label = f"{self._name(group)}: {settings}" if settings and fits else self._name(group)
        return label if group.runs[0].status == FINISHED else f"{label} ({group.runs[0].status})"


def _differing(runs: Sequence[Summary]) -> list[str]:
    """The settings in which two runs of one command differ."""
    seen: dict[tuple[str, str], set[Any]] = {}
    for run in runs:
        for name, value in run.settings.items():
            seen.setdefault((run.command, name), set()).add(value)
    one_data = len({run.data for run in runs if run.data}) < 2
    names = [
        name for (_, name), values in seen.items() if len(values) > 1 and not (one_data and name in _FILES)
    ]
    return ["command"] * (len({run.command for run in runs}) > 1) + list(dict.fromkeys(names))


def _as_text(name: str, value: Any) -> str:
    parts = value if isinstance(value, tuple) else [] if value is None else [value]
    if name in (*_FILES, "vectors", "init_from"):
        parts = [os.path.basename(part) for part in parts]  # noqa: PTH119
    return ",".join(str(part).lower() if isinstance(part, bool) else str(part) for part in parts)


def _status(group: Group) -> str:
    last = group.runs[-1]
    if last.status == FINISHED or not last.rows:
        return last.status
    return f"{last.status} at step {last.rows[-1]['step']:,} of {last.settings['steps'] or 1:,}"
