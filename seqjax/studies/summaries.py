"""What a run has reached, read from its directory. No model is loaded, and no user's code imported."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from seqjax.commands import TRAINING_COMMANDS
from seqjax.errors import UsageError
from seqjax.tasks import task_of
from seqjax.training import task_settings
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.metrics import is_maximized
from seqjax.training.metrics_log import Row, logged_rows
from seqjax.training.migration import migrate_row
from seqjax.training.migration.results import ended_diverged
from seqjax.training.run_directory import RunDirectory
from seqjax.training.scored_run import ScoredRun
from seqjax.training.task import Task

FINISHED, UNFINISHED, UNREADABLE = "finished", "unfinished", "unreadable"
SPEEDS = ("tokens_per_second", "examples_per_second")

# Where they differ, so do the data or the starting weights.
_SOURCE_SETTINGS = ("train", "valid", "test", "dataset", "vectors", "hub_model", "init_from")


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    name: str
    path: Path
    command: str
    settings: dict[str, Any]  # those that define the result, but for the seed
    status: str
    metric: str  # what it is ranked by
    record: dict[str, Any]  # run.json; empty if there is none, or the run cannot be read
    result: dict[str, Any]  # as in result.json; for an unfinished run, its best validation so far
    pooled_data: dict[str, Any] | None = None  # the checksums of all seeds of its trial, if they differ
    varied: dict[str, Any] | None = None  # the settings of its trial, in a sweep
    seeds: int = 1  # that its trial is meant to have
    has_lost: bool = False  # in a sweep, which shows only its winners' test scores
    cause: str | None = None  # of a failure, or of its being unreadable

    @functools.cached_property
    def rows(self) -> list[Row]:
        rows = logged_rows(RunDirectory(self.path)) if self.record else ()
        return [migrate_row(row, self.record["pinned"]) for row in rows]

    @functools.cached_property
    def parameters(self) -> int | None:
        """Counted in a checkpoint, if the record lacks it."""
        if "parameters" in self.record or not self.record:
            return self.record.get("parameters")
        with contextlib.suppress(UsageError, OSError):
            return Checkpoints(self.path).count_parameters()
        return None

    @property
    def chosen(self) -> set[str]:
        """The names of the settings that someone chose, and that do not merely follow from others."""
        derived = self.record.get("derived", ())
        return self.settings.keys() - {*derived} if self.varied is None else {*self.varied}

    @functools.cached_property
    def all_settings(self) -> dict[str, Any]:
        """With those that do not define the result."""
        return hashable((self.varied or {}) | self.record.get("settings", {})) | self.settings

    @property
    def own_speeds(self) -> dict[str, float]:
        """What its task's `speeds` gave."""
        return self.record.get("speeds", {})

    def speed(self, unit: str) -> float | None:
        """One of training is the median of the log, which a busy moment hardly moves."""
        if unit not in SPEEDS:
            return self.own_speeds.get(unit)
        speeds = [row[unit] for row in self.rows if row["step"] and row.get(unit)]
        return statistics.median(speeds) if speeds else None

    @property
    def task(self) -> str:
        """A user's class, or the command of a built-in one."""
        return self.settings.get("task", self.command)

    @property
    def entry(self) -> dict[str, Any]:
        """What run.json says of a user's task."""
        return self.record.get("task", {})

    @property
    def data(self) -> dict[str, Any]:
        return self.pooled_data or self.record["data_sha256"]

    @property
    def reported_metrics(self) -> Sequence[str]:
        """None stands for all."""
        return self.entry.get("reported_metrics", task_of(self.command).reported_metrics)

    def bounds(self, setting: str) -> dict[str, float]:
        """As it was declared. Those of a user's fields were stored."""
        built_in = {item.name: item.bounds() for item in task_settings.declarations(task_of(self.command))}
        return (built_in | self.entry.get("bounds", {})).get(setting, {})

    def basis(self, metric: str, split: str = "valid", training_data: Any = None) -> dict[str, Any]:
        """The task's `comparison_basis`. What a user's class adds to that was stored."""

        def file(name: str) -> bytes:
            return path.read_bytes() if (path := self.path / name).exists() else b""

        scores, own = self.result.get(split, {}), self.entry.get("comparison_basis", {"": {}})
        run = ScoredRun(
            self.settings, self.record, file, training_data, split, scores, self.status == FINISHED
        )
        return task_of(self.command).comparison_basis(run, metric) | own.get(metric, own[""])

    def is_maximized(self, metric: str) -> bool:
        return is_maximized(metric, self.entry.get("maximize", task_of(self.command).maximize))

    def score(self, split: str, metric: str) -> float | None:
        """JSON holds an infinite score as null."""
        value = self.result.get(split, {}).get(metric, "")
        return None if isinstance(value, str) else math.inf if value is None else value

    def sort_key(self, metric: str) -> Callable[[float], float]:
        """Lower is better."""
        nominal, sign = self.basis(metric).get("nominal value"), -1 if self.is_maximized(metric) else 1

        def key(value: float) -> float:
            return (
                math.inf
                if not math.isfinite(value)
                else sign * value
                if nominal is None
                else abs(value - nominal)
            )

        return key

    def so_far(self) -> "Summary":
        """As the log alone shows it."""
        name = f"valid_{self.metric}"
        validated = [row for row in self.rows if row.get(name) is not None]
        key = self.sort_key(self.metric) if validated else float
        best = min(validated, key=lambda row: key(row[name]), default={})
        scores = {name.removeprefix("valid_"): best[name] for name in best if name.startswith("valid_")}
        status = "diverged" if "diverged" in self.record else UNFINISHED
        return dataclasses.replace(self, status=status, result={"valid": scores}, pooled_data=None)


def summary(path: Path, metric: str | None = None) -> Summary:
    """Of one run. A sweep gives its own `metric`."""
    run = RunDirectory(path)
    record = run.existing_record()
    if (command := record["command"]) not in TRAINING_COMMANDS:
        raise UsageError(f"{path} holds a run of {command}, which this seqjax lacks. Upgrade seqjax")
    task, stored = task_of(command), record["settings"]
    stored = task._reported_settings(stored)
    if entry := record.get("task"):
        free, metric = {*entry["free_settings"]}, metric or entry["select_by"]
        if "cell" in free:  # Its model has none, and must not pass for the default one.
            stored, free = stored | {"cell": "none"}, free - {"cell"}
    else:
        defaults = {
            each.name: each.default for each in task_settings.declarations(task) if each.spec.defines_result
        }
        # A setting that is newer than the run had its default, so the run pools with later seeds.
        stored = stored | {name: value for name, value in defaults.items() if name not in stored}
        free = stored.keys() - defaults.keys()
        metric = metric or record.get("select_by") or stored.get("select_by") or task.reported_metrics[0]
    left_out = free - {*_SOURCE_SETTINGS} | {"seed"}
    settings = hashable({name: value for name, value in stored.items() if name not in left_out})
    found = Summary(str(path), path, command, settings, FINISHED, metric, record, {})
    if (result := run.result()) is None:
        return found.so_far()
    if ended_diverged(record["pinned"], logged_rows(run)):
        return dataclasses.replace(found.so_far(), status="diverged")
    return dataclasses.replace(
        found, result={name: each for name, each in result.items() if isinstance(each, dict)}
    )


def pooled(runs: list[Summary]) -> list[Summary]:
    """The seeds of one trial. If a user's `data` depends on the seed, their mean is over all of it."""
    data = {name: sorted({run.data.get(name, "") for run in runs}) for name in runs[0].data}
    if runs[0].command != Task.command or all(len(each) == 1 for each in data.values()):
        return runs
    shared = {name: " ".join(each) for name, each in data.items()}
    return [dataclasses.replace(run, pooled_data=shared) for run in runs]


def hashable(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
