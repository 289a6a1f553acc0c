"""Runs side by side. Those that differ only in their seed are a line, and lines that compare are a group."""

import dataclasses
import math
import os
import statistics
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from seqjax.errors import UsageError
from seqjax.studies.comparability import bases, changed_input, differences, grouped
from seqjax.studies.curves import Curve, draw_groups
from seqjax.studies.figures import Figures
from seqjax.studies.summaries import FINISHED, Summary
from seqjax.studies.tables import GROUP
from seqjax.training.task import Task

_FILES = ("train", "valid", "test")
_SPEED = "examples_per_second"


@dataclasses.dataclass(frozen=True)
class Line:
    runs: list[Summary]
    settings: dict[str, str]  # those in which the lines differ

    def figures(self, split: str, metric: str) -> Figures | None:
        values = [value for run in self.runs if (value := run.score(split, metric)) is not None]
        return Figures.of(values) if values else None


class Comparison:
    """In each group finished runs come first, and the best by the first metric first among those."""

    def __init__(self, runs: Sequence[Summary], metrics: Sequence[str]) -> None:
        self._splits = [*dict.fromkeys(["valid", "test", *(split for run in runs for split in run.result)])]
        scored = [(split, name) for split in self._splits for name in _scored(runs, split)]
        known = list(dict.fromkeys(name for _, name in scored))
        if unknown := [name for name in metrics if known and name not in known]:
            raise UsageError(f"--metrics={unknown[0]}: expected one of {', '.join(known)}")
        first = runs[0].metric if len({run.metric for run in runs}) == 1 else "loss"
        usual = {name for run in runs for name in run.reported_metrics or _scored([run], "valid")}
        self._metrics = list(dict.fromkeys(metrics or [first, *filter(usual.__contains__, known)]))
        # A forecaster's coverage, for one, is not measured on the validation rows.
        self._split = next((split for split, name in scored if name == self._metrics[0]), "valid")
        self._root = os.path.commonpath([os.path.dirname(os.path.abspath(run.name)) for run in runs])  # noqa: PTH100, PTH120
        self._differing, shown = _differing(runs)
        lines = [Line(each, shown[each[0]]) for each in self._by_seed(runs)]
        ranked = [line for line in lines if line.figures(self._split, self._metrics[0])]
        found = bases([line.runs[0] for line in ranked], self._metrics[0], self._split)
        self._groups = [sorted((ranked[place] for place in each), key=self._rank) for each in grouped(found)]
        self._apart = differences(found)
        self._seeds_apart = _have_data_by_seed([run for line in lines for run in line.runs[:1]])
        self._unscored = [line for line in lines if not line.figures(self._split, self._metrics[0])]

    def table(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The rows, and the order of the columns."""
        scores = {f"{split}_{name}": (split, name) for split in self._splits for name in self._metrics}
        lines = [
            (n if self._apart else None, line) for n, each in enumerate(self._groups, 1) for line in each
        ]
        lines += [(None, line) for line in self._unscored]
        several = any(len(line.runs) > 1 for _, line in lines)
        unfinished = any(line.runs[0].status != FINISHED for _, line in lines)
        rows = []
        for number, line in lines:
            seconds = [run.rows[-1]["seconds"] for run in line.runs if run.rows]
            row: dict[str, Any] = {GROUP: number, "run": self._name(line), **line.settings}
            row |= {column: line.figures(*which) for column, which in scores.items()}
            row["runs"] = len(line.runs) if several else None
            row["seconds"] = round(Figures.of(seconds).mean) if seconds else None
            speeds = [each[_SPEED] for run in line.runs for each in run.rows if each.get(_SPEED)]
            row[_SPEED] = round(statistics.median(speeds)) if speeds else None
            row["status"] = _status(line.runs[0]) if unfinished else None
            rows.append(row)
        return rows, [GROUP, "run", *self._differing, "runs", *scores, "seconds", _SPEED, "status"]

    def note(self) -> str | None:
        names = ", ".join(self._apart)
        apart = f"The groups differ in their {names}, so {self._metrics[0]} ranks only within one."
        seeds = (
            "Some seeds have other data, and so no mean. If the task's data depends on config.seed, "
            "seqjax sweep --seeds takes their mean."
        )
        return "\n".join([apart] * bool(self._apart) + [seeds] * self._seeds_apart) or None

    def draw(self) -> Any:
        def curve(line: Line) -> Curve:
            return Curve(self._label(line), [run.rows for run in line.runs], line.runs[0].status == FINISHED)

        return draw_groups([[*map(curve, group)] for group in self._groups], self._metrics[0])

    def _by_seed(self, runs: Sequence[Summary]) -> list[list[Summary]]:
        """Only finished runs are averaged, and only if each of their figures means the same."""
        keys: dict[Summary, list[Any]] = {
            run: [run.command, run.data] for run in runs if run.status == FINISHED
        }
        for split in self._splits:
            for metric in self._metrics:
                scored = [run for run in keys if run.score(split, metric) is not None]
                for run, basis in zip(scored, bases(scored, metric, split), strict=True):
                    keys[run].append((split, metric, basis))
        alike: dict[Any, list[list[Summary]]] = {}
        for run in runs:
            # The same data may lie in other files.
            settings = sorted(item for item in run.settings.items() if not _names_a_split(*item))
            lines = alike.setdefault(repr((settings, keys[run])) if run in keys else run, [])
            if line := next((line for line in lines if _is_a_further_sample(run, line)), None):
                line.append(run)
            else:
                lines.append([run])
        return [line for lines in alike.values() for line in lines]

    def _rank(self, line: Line) -> tuple[bool, float]:
        first, figures = line.runs[0], line.figures(self._split, self._metrics[0])
        return first.status != FINISHED, first.sort_key(self._metrics[0])(
            figures.mean if figures else math.inf
        )

    def _name(self, line: Line) -> str:
        first, *others = dict.fromkeys(os.path.relpath(run.name, self._root) for run in line.runs)
        return f"{first} and {len(others)} more" if others else first

    def _label(self, line: Line) -> str:
        settings = " ".join(f"{name}={value}" for name, value in line.settings.items())
        fits = all(
            sum(len(name) + len(value) + 2 for name, value in each.settings.items()) <= 56
            for group in self._groups
            for each in group
        )
        label = f"{self._name(line)}: {settings}" if settings and fits else self._name(line)
        return label if line.runs[0].status == FINISHED else f"{label} ({line.runs[0].status})"


def _scored(runs: Sequence[Summary], split: str) -> list[str]:
    return [name for run in runs for name in run.result.get(split, {}) if run.score(split, name) is not None]


def _is_a_further_sample(run: Summary, line: list[Summary]) -> bool:
    seed = run.record["settings"]["seed"]
    return not any(other.record["settings"]["seed"] == seed or changed_input(run, other) for other in line)


def _have_data_by_seed(runs: Sequence[Summary]) -> bool:
    first: dict[str, Summary] = {}
    for run in (run for run in runs if run.command == Task.command and run.status == FINISHED):
        other = first.setdefault(repr(run.settings), run)
        if other.data != run.data and other.record["settings"]["seed"] != run.record["settings"]["seed"]:
            return True
    return False


def _differing(runs: Sequence[Summary]) -> tuple[list[str], dict[Summary, dict[str, str]]]:
    """The settings in which two runs of one command differ, and each run's values of them."""
    short = _short_names({path for run in runs for value in run.settings.values() for path in _paths(value)})
    texts = {run: {name: _as_text(value, short) for name, value in run.settings.items()} for run in runs}
    _mark_changed_files([run for run in runs if run.record], texts)
    # A field that no flag can give is stored only if it does not have its default.
    for task, name in sorted({(run.task, name) for run in runs for name in run.entry.get("objects", ())}):
        for run in (run for run in runs if run.task == task and run.record):
            texts[run].setdefault(name, "default")
    commands = {run.task: run.command for run in runs if run.record}
    seen: dict[tuple[str, str], set[str]] = {}
    for run in runs:
        for name, text in texts[run].items():
            seen.setdefault((commands.get(run.task, run.command), name), set()).add(text)
    one_data = all(run.record for run in runs) and len({repr(run.data) for run in runs}) < 2
    idle = {
        name
        for name in _FILES
        if one_data and all(_names_a_split(name, run.settings.get(name)) for run in runs)
    }
    names = [name for (_, name), each in seen.items() if len(each) > 1 and name not in idle]
    kind = "task" if any("task" in run.settings for run in runs) else "command"
    names = list(dict.fromkeys([kind] * (len({run.task for run in runs}) > 1) + names))
    for run in runs:
        texts[run][kind] = run.task
    return names, {run: {name: texts[run][name] for name in names if name in texts[run]} for run in runs}


def _mark_changed_files(runs: Sequence[Summary], texts: dict[Summary, dict[str, str]]) -> None:
    """Where one name stood for different contents, a checksum follows it."""
    versions: dict[str, set[str]] = {}
    for run in runs:
        for path, checksum in run.record["data_files"].items():
            versions.setdefault(path, set()).add(checksum)
    for run in runs:
        for name in run.settings:
            paths, checksums = _paths(run.settings[name]), run.record["data_files"]
            changed = [checksums[path][:6] for path in paths if path in checksums and len(versions[path]) > 1]
            texts[run][name] += f" ({', '.join(changed)})" if changed else ""


def _short_names(paths: set[str]) -> dict[str, str]:
    """The shortest ending of each path that no other has."""
    parts, names = {path: PurePath(path).parts for path in paths}, {}
    for path, own in parts.items():
        others = [theirs for theirs in parts.values() if theirs != own]
        unique = (n for n in range(1, len(own)) if all(theirs[-n:] != own[-n:] for theirs in others))
        names[path] = str(PurePath(*own[-next(unique, len(own)) :]))
    return names


def _parts(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _paths(value: Any) -> list[str]:
    """A setting's paths are stored absolute."""
    return [part for part in _parts(value) if isinstance(part, str) and PurePath(part).is_absolute()]


def _names_a_split(name: str, value: Any) -> bool:
    """A user's task may mean something else by the name."""
    return name in _FILES and len(_paths(value)) == len(_parts(value))


def _as_text(value: Any, names: dict[str, str]) -> str:
    texts = [str(part).lower() if isinstance(part, bool) else str(part) for part in _parts(value)]
    return ",".join(names.get(text, text) if text.strip() else repr(text) for text in texts)


def _status(run: Summary) -> str:
    if run.status == FINISHED or not run.rows:
        return run.status
    return f"{run.status} at step {run.rows[-1]['step']:,} of {run.settings['steps'] or 1:,}"
