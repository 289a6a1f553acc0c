"""The rows of a report on runs, and what a reader must know about them."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from seqjax.settings import as_flag
from seqjax.studies.comparison import Comparison, Line, best_by, best_of_each
from seqjax.studies.edges import edge
from seqjax.studies.summaries import FINISHED, SPEEDS, UNREADABLE, Summary
from seqjax.studies.tables import GROUP
from seqjax.tasks import task_of
from seqjax.training.migration.results import times_count_compiling
from seqjax.training.task import Task

_OWN_COLUMNS = (GROUP, "run", "parameters", "runs", "seconds", *SPEEDS, "status", "cause")
# Of two values, the better is always at an edge.
_FEWEST_IN_A_SEARCH = 3


class RunTable:
    """A row for each line or, with `by`, for the best line of each value."""

    def __init__(self, comparison: Comparison, is_for_a_paper: bool) -> None:
        """A paper's page is narrow, so its table leaves out what only repeats or records."""
        self._comparison, self._is_for_a_paper, by = comparison, is_for_a_paper, comparison.by
        self._lines: dict[Line, int | None] = {
            line: number if comparison.apart else None
            for number, group in enumerate(comparison.groups, 1)
            for line in (best_by(group, by) if by else group)
        }
        # A value whose every trial failed still gets its row.
        standing = best_of_each(comparison.lines, lambda line: line.values(by))
        for line in comparison.unscored:
            if (
                not by
                or (line in standing and line.settings.keys() >= {*by})
                or line.first.status == UNREADABLE
            ):
                self._lines[line] = None
        self._own_speeds = sorted(
            {name for line in self._lines for run in line.runs for name in run.own_speeds}
        )

    @property
    def lines(self) -> list[Line]:
        """One for each row."""
        return [*self._lines]

    def table(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The rows, and the columns that are shown by default."""
        comparison, lines = self._comparison, [*self._lines]
        scores = {
            f"{split}_{name}": (split, name) for split in comparison.splits for name in comparison.metrics
        }

        def column(setting: str) -> str:
            return f"{setting}_setting" if setting in _OWN_COLUMNS or setting in scores else setting

        # Counting may read every row's checkpoint.
        is_counted = (
            bool(comparison.by)
            or "parameters" in comparison.shown
            or any("parameters" in line.first.record for line in lines)
        )
        rows = []
        for line, number in self._lines.items():
            row: dict[str, Any] = {column(name): text for name, text in line.settings.items()}
            row |= {GROUP: number, "run": line.name, "runs": len(line.runs), "status": _status(line.first)}
            row["cause"] = line.first.cause and line.first.cause.replace(
                str(line.first.path), line.first.path.name
            )
            row |= {name: line.score(*which) for name, which in scores.items()}
            for unit in (*SPEEDS, *self._own_speeds):
                row[unit] = line.over_seeds(functools.partial(Summary.speed, unit=unit))
            seconds = line.over_seeds(lambda run: run.rows[-1]["seconds"] if run.rows else None)
            row["seconds"] = seconds and round(seconds.mean)
            count = line.over_seeds(lambda run: run.parameters) if is_counted else None
            row["parameters"] = count if count is None or count.std else round(count.mean)
            rows.append(row)
        counts = {n for line in lines if line.is_finished for n in (len(line.runs), line.seeds)}
        columns = [
            GROUP,
            *map(column, comparison.by),
            *["run"] * (not comparison.by),
            *map(column, self._settings()),
            "parameters",
            *["runs"] * (len(counts) > 1 if self._is_for_a_paper else max(counts, default=1) > 1),
            *(name for name, which in scores.items() if self._is_shown(*which)),
            *["seconds"] * (not self._is_for_a_paper),
            *(SPEEDS if comparison.by else SPEEDS[1:]),
            *self._own_speeds,
            *["status"] * any(not line.is_finished for line in lines),
            *["cause"] * (not self._is_for_a_paper),
        ]
        return rows, columns

    def notes(self, part: str = "row", shows_groups: bool = True) -> list[str]:
        """What the figures mean."""
        comparison, notes = self._comparison, []
        counts = sorted({len(line.runs) for line in self._lines if line.is_finished})
        if comparison.by and (others := [*filter(self._was_chosen, comparison.varied)]):
            notes.append(
                f"Each {part} has the {_joined(others)} with the best validation {comparison.metric}."
            )
        if (comparison.by or self._is_for_a_paper) and counts and counts[-1] > 1:
            seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
            notes.append(f"Figures are the mean and the sample standard deviation over {seeds} seeds.")
        if comparison.apart and shows_groups:
            notes.append(
                f"The groups differ in their {', '.join(comparison.apart)}, so {comparison.metric} ranks "
                "only within one."
            )
        if _have_data_by_seed([line.first for line in comparison.lines]):
            notes.append(
                "Some seeds have other data, and so no mean. If the task's data depends on config.seed, "
                "seqjax sweep --seeds takes their mean."
            )
        return notes

    def warnings(self) -> Iterator[str]:
        """What may make the comparison unfair."""
        comparison = self._comparison
        runs = [run for line in self._lines if line.is_finished for run in line.runs]
        if len({times_count_compiling(run.record["pinned"]) for run in runs}) > 1:
            yield "Some runs are of an earlier seqjax, whose seconds count compiling and validation too."
        for line in self._lines:
            if self._is_for_a_paper and line.first.cause:
                yield f"{line.name} ({_status(line.first)}): {line.first.cause}"
        compares_speeds = comparison.by or self._own_speeds or {*SPEEDS} & {*comparison.shown}
        if (
            compares_speeds
            and len({repr([run.record.get("devices"), run.record.get("host")]) for run in runs}) > 1
        ):
            yield "The runs were timed on different hardware, so their speeds do not compare."
        if not comparison.by:
            return
        hidden = Counter(
            run.status for line in comparison.lines if line not in self._lines for run in line.runs
        )
        if left_out := [f"{count} {status}" for status, count in hidden.items() if status != FINISHED]:
            yield f"Runs that are left out: {', '.join(left_out)}. A report without --by lists them."
        for line in filter(lambda line: line.is_finished, self._lines):
            row = " ".join(as_flag(name, line.settings.get(name)) for name in comparison.by)
            if len(line.runs) < line.seeds:
                yield f"With {row}, the best trial has only {len(line.runs)} of its {line.seeds} seeds."
            yield from self._edges(line, row)

    def _was_chosen(self, name: str) -> bool:
        """Whether any row had more than one value of this setting to choose from."""
        lines, by = self._comparison.lines, self._comparison.by
        return len({line.values([*by, name]) for line in lines}) > len({line.values(by) for line in lines})

    def _is_shown(self, split: str, metric: str) -> bool:
        """A paper shows the validation score that chose, and the others on test data if there is any."""
        comparison, runs = self._comparison, [line.first for line in self._lines if line.first.record]
        if not self._is_for_a_paper or metric == comparison.metric:
            return True
        if split == "valid" and all(run.score("test", metric) is not None for run in runs):
            return False
        repeats = {name for run in runs for name in task_of(run.command)._loss_in_other_units}
        return metric in comparison.asked or comparison.metric != "loss" or metric not in repeats

    def _settings(self) -> list[str]:
        """With `by`, one that only follows from others is shown if the rows differ in it."""
        comparison = self._comparison
        return [
            name
            for name in comparison.differing
            if not comparison.by
            or name in comparison.varied
            or len({line.settings.get(name) for line in self._lines if line.first.record}) > 1
        ]

    def _edges(self, best: Line, row: str) -> Iterator[str]:
        comparison = self._comparison
        group = next((each for each in comparison.groups if best in each), [])
        rivals = [
            line
            for line in [*group, *comparison.unscored]
            if line.values(comparison.by) == best.values(comparison.by)
        ]
        start = f"In group {self._lines[best]}, with" if self._lines[best] else "With"
        for name in comparison.varied:
            value = best.first.all_settings.get(name)
            if end := edge(value, self._tried(best, rivals, name), best.first.bounds(name)):
                yield (
                    f"{start} {row}, the best {as_flag(name, value)} is at the edge of its range: the {end} "
                    "that was tried."
                )

    def _tried(self, best: Line, rivals: Sequence[Line], name: str) -> set[Any]:
        """The values of a setting that was searched: by a sweep, or by runs that differ in nothing else."""
        if name not in best.first.chosen:
            return set()
        if best.first.varied is not None:
            return {line.first.all_settings.get(name) for line in rivals}
        others = [each for each in self._comparison.varied if each != name and each in best.first.chosen]
        tried = {
            line.first.all_settings.get(name)
            for line in rivals
            if line.values(others) == best.values(others) and line.first.chosen <= best.first.chosen
        }
        return tried if len(tried) >= _FEWEST_IN_A_SEARCH else set()


def _joined(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _have_data_by_seed(runs: Sequence[Summary]) -> bool:
    first: dict[str, Summary] = {}
    for run in (run for run in runs if run.command == Task.command and run.status == FINISHED):
        other = first.setdefault(repr(run.settings), run)
        if other.data != run.data and other.record["settings"]["seed"] != run.record["settings"]["seed"]:
            return True
    return False


def _status(run: Summary) -> str:
    if run.status == FINISHED or not run.rows:
        return run.status
    return f"{run.status} at step {run.rows[-1]['step']:,} of {run.settings['steps'] or 1:,}"
