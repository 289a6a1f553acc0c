"""Runs side by side. Those that differ only in their seed are a line, and lines that compare are a group."""

import dataclasses
import math
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from seqjax.errors import UsageError
from seqjax.studies.comparability import bases, changed_input, differences, grouped
from seqjax.studies.differing import differing, names_a_split
from seqjax.studies.figures import Figures, as_number
from seqjax.studies.summaries import FINISHED, Summary


@dataclasses.dataclass(frozen=True, eq=False)
class Line:
    name: str
    runs: list[Summary]
    settings: dict[str, str]

    @property
    def first(self) -> Summary:
        return self.runs[0]

    @property
    def is_finished(self) -> bool:
        return self.first.status == FINISHED

    @property
    def seeds(self) -> int:
        """As many as it has or, in a sweep, should have."""
        return max(len(self.runs), self.first.seeds)

    def over_seeds(self, measure: Callable[[Summary], float | None]) -> Figures | None:
        values = [value for run in self.runs if (value := measure(run)) is not None]
        return Figures.of(values) if values else None

    def score(self, split: str, metric: str) -> Figures | None:
        return self.over_seeds(lambda run: run.score(split, metric))

    def values(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.settings.get(name, "") for name in names)


class Comparison:
    """In each group finished lines come first, and the best by the first metric first among those.

    Attributes:
      split: the one that ranks them.
      differing: the settings that tell lines apart. `varied` are those that do not merely follow from others.
      unscored: the lines that lack the first metric, and so are in no group.
      apart: what keeps the groups apart.
    """

    def __init__(
        self,
        runs: Sequence[Summary],
        metrics: Sequence[str],
        by: Sequence[str] = (),
        shown: Sequence[str] = (),
        across: str | None = None,
    ) -> None:
        """`shown` are names of any further settings and scores that are wanted. `across` is one of `by`."""
        self.by, self.asked, self.shown = list(dict.fromkeys(by)), metrics, shown
        if not by:  # So that nobody chooses by test scores.
            runs = [
                dataclasses.replace(run, result={"valid": run.result.get("valid", {})})
                if run.has_lost
                else run
                for run in runs
            ]
        self.splits = [*dict.fromkeys(["valid", "test", *(split for run in runs for split in run.result)])]
        scored = list(dict.fromkeys((split, name) for split in self.splits for name in _scored(runs, split)))
        self.metrics = _metrics(runs, metrics, [name for _, name in scored])
        self.metrics += dict.fromkeys(
            name for split, name in scored if f"{split}_{name}" in shown and name not in self.metrics
        )
        self.metric = self.metrics[0]
        # A forecaster's coverage, for one, is not measured on the validation rows.
        self.split = next((split for split, name in scored if name == self.metric), "valid")
        if by and self.split != "valid":
            raise UsageError(
                f"--by chooses on validation data, which has no {self.metric}. Put another first in --metrics"
            )
        varied = list(dict.fromkeys(name for run in runs for name in run.varied or ()))
        self.differing, texts = differing(runs, {*varied, *by, *shown} - {"seed"})
        chosen = {"task", "command", *(name for run in runs for name in run.chosen)}
        if len({run.path.parent for run in runs}) > 1:  # Sweeps may also differ in what each holds fixed.
            chosen |= {
                name for run in runs for name in run.settings if name not in run.record.get("derived", ())
            }
        self.varied = [name for name in self.differing if name in chosen]
        self.settings = list(dict.fromkeys(name for each in texts.values() for name in each))
        for name in by:
            self.check_setting("across" if name == across else "by", name)
        root = os.path.commonpath([os.path.dirname(os.path.abspath(run.name)) for run in runs])  # noqa: PTH100, PTH120
        lines = [Line(_name(each, root), each, texts[each[0]]) for each in self._by_seed(runs, texts)]
        ranked = [line for line in lines if line.score(self.split, self.metric)]
        found = bases([line.first for line in ranked], self.metric, self.split)
        self.groups = [sorted((ranked[place] for place in each), key=self._rank) for each in grouped(found)]
        self.apart = differences(found)
        self.unscored = [line for line in lines if not line.score(self.split, self.metric)]

    @property
    def lines(self) -> list[Line]:
        return [*(line for group in self.groups for line in group), *self.unscored]

    def check_setting(self, flag: str, name: str) -> None:
        if name == "seed":
            raise UsageError(f"--{flag}=seed: the figures are means over the seeds. Name another setting")
        if name not in self.settings and (flag, name) != ("against", "parameters"):
            others = f". Those that differ are {', '.join(self.differing)}" if self.differing else ""
            raise UsageError(f"--{flag}={name}: the runs have no such setting{others}")

    def _by_seed(self, runs: Sequence[Summary], texts: dict[Summary, dict[str, str]]) -> list[list[Summary]]:
        """Only finished runs are averaged, and only if each of their figures means the same."""
        keys: dict[Summary, list[Any]] = {
            run: [
                run.command,
                run.data,
                [texts[run].get(name) for name in self.by + self.varied if name not in run.settings],
            ]
            for run in runs
            if run.status == FINISHED
        }
        for split in self.splits:
            for metric in self.metrics:
                scored = [run for run in keys if run.score(split, metric) is not None]
                for run, basis in zip(scored, bases(scored, metric, split), strict=True):
                    keys[run].append((split, metric, basis))
        alike: dict[Any, list[list[Summary]]] = {}
        for run in runs:
            # The same data may lie in other files.
            settings = sorted(item for item in run.settings.items() if not names_a_split(*item))
            lines = alike.setdefault(repr((settings, keys[run])) if run in keys else run, [])
            if line := next((line for line in lines if _is_a_further_sample(run, line)), None):
                line.append(run)
            else:
                lines.append([run])
        return [line for lines in alike.values() for line in lines]

    def _rank(self, line: Line) -> tuple[bool, float]:
        figures = line.score(self.split, self.metric)
        return not line.is_finished, line.first.sort_key(self.metric)(figures.mean if figures else math.inf)


def best_of_each(ranked: Iterable[Line], key: Callable[[Line], Hashable]) -> list[Line]:
    best: dict[Hashable, Line] = {}
    for line in ranked:
        best.setdefault(key(line), line)
    return list(best.values())


def best_by(ranked: Sequence[Line], names: Sequence[str]) -> list[Line]:
    """The best line for each value of these settings. Numbers rise, and names follow their rank."""
    lines, places = best_of_each(ranked, lambda line: line.values(names)), dict[tuple[str, str], int]()

    def place(line: Line, name: str) -> tuple[bool, float]:
        if (number := as_number(line.first.all_settings.get(name))) is not None:
            return False, number
        return True, places.setdefault((name, line.settings.get(name, "")), len(places))

    return sorted(lines, key=lambda line: [place(line, name) for name in names])


def _metrics(runs: Sequence[Summary], asked: Sequence[str], scored: Sequence[str]) -> list[str]:
    known = list(dict.fromkeys(scored))
    if unknown := [name for name in asked if known and name not in known]:
        raise UsageError(f"--metrics={unknown[0]}: expected one of {', '.join(known)}")
    own = {run.metric for run in runs if run.metric}
    usual = {name for run in runs if run.record for name in run.reported_metrics or _scored([run], "valid")}
    return list(
        dict.fromkeys(asked or [own.pop() if len(own) == 1 else "loss", *filter(usual.__contains__, known)])
    )


def _scored(runs: Sequence[Summary], split: str) -> list[str]:
    return [name for run in runs for name in run.result.get(split, {}) if run.score(split, name) is not None]


def _name(runs: Sequence[Summary], root: str) -> str:
    first, *others = dict.fromkeys(os.path.relpath(run.name, root) for run in runs)
    return f"{first} and {len(others)} more" if others else first


def _is_a_further_sample(run: Summary, line: list[Summary]) -> bool:
    seed = run.record["settings"]["seed"]
    return not any(other.record["settings"]["seed"] == seed or changed_input(run, other) for other in line)
