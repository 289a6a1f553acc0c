"""What runs have reached, read from their directories. No model is loaded, and no user's code imported."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.studies import folder as files
from seqjax.studies.trial_store import read_entries
from seqjax.tasks import TRAINING_COMMANDS, task_of
from seqjax.training import task_settings
from seqjax.training.metrics_log import Row, logged_rows
from seqjax.training.migration.results import ended_diverged
from seqjax.training.run_directory import SWEEP_FILE, RunDirectory

FINISHED, UNFINISHED = "finished", "unfinished"

_HIGHER_IS_BETTER = ("accuracy", "f1", "precision", "recall", "bleu", "chrf")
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
    record: dict[str, Any]  # run.json; empty for a trial that started no run
    result: dict[str, Any]  # as in result.json; for an unfinished run, its best validation so far

    @functools.cached_property
    def rows(self) -> list[Row]:
        withdrawn = self.record["pinned"].get("withdrawn_scores", []) if self.record else []
        rows = logged_rows(RunDirectory(self.path))
        return [{name: row[name] for name in row if name not in withdrawn} for row in rows]

    @functools.cached_property
    def vocabulary(self) -> str | None:
        """A checksum of the tokens that the run predicts."""
        path = self.path / "tokenizer.json"
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None

    @functools.cached_property
    def targets(self) -> list[str]:
        return sorted(RunDirectory(self.path).read_json("columns.json")["targets"])

    def score(self, split: str, metric: str) -> float | None:
        """JSON holds an infinite score as null."""
        value = self.result.get(split, {}).get(metric, "")
        return None if isinstance(value, str) else math.inf if value is None else value

    def sort_key(self, metric: str, value: float) -> float:
        """Lower is better."""
        if not math.isfinite(value):
            return math.inf
        if metric == "coverage":
            return abs(value - self.settings["coverage"])
        return -value if metric.endswith(_HIGHER_IS_BETTER) else value

    def so_far(self) -> "Summary":
        """As the log alone shows it."""
        name = f"valid_{self.metric}"
        validated = [row for row in self.rows if row.get(name) is not None]
        best = min(validated, key=lambda row: self.sort_key(self.metric, row[name]), default={})
        scores = {name.removeprefix("valid_"): best[name] for name in best if name.startswith("valid_")}
        status = "diverged" if "diverged" in self.record else UNFINISHED
        return dataclasses.replace(self, status=status, result={"valid": scores})


def summaries(path: Path) -> Iterator[Summary]:
    """Of a run, of a sweep's runs, or of the runs and sweeps in a folder."""
    if (path / SWEEP_FILE).exists():
        yield from _of_sweep(path)
    elif (path / "run.json").exists():
        yield summary(path)
    elif inside := sorted(
        {file.parent for name in ("run.json", SWEEP_FILE) for file in path.glob(f"*/{name}")}
    ):
        for each in inside:
            yield from summaries(each)
    else:
        raise UsageError(f"{path} holds no run or sweep")


def summary(path: Path, command: str | None = None, metric: str | None = None) -> Summary:
    """Of one run. A sweep gives its own `command` and `metric`."""
    run = RunDirectory(path)
    record = run.existing_record()
    if (command := command or record["command"]) not in TRAINING_COMMANDS:
        raise UsageError(f"{path} holds a run of {command}, which this seqjax lacks. Upgrade seqjax")
    task, stored = task_of(command), record["settings"]
    declared = {item.name: item.spec for item in task_settings.declarations(task)}
    settings = _hashable(
        {
            name: value
            for name, value in stored.items()
            if name in declared
            and name != "seed"
            and (declared[name].defines_result or name in _SOURCE_SETTINGS)
        }
    )
    metric = metric or (stored["select_by"] if "select_by" in declared else task.reported_metrics[0])
    found = Summary(str(path), path, command, settings, FINISHED, metric, record, {})
    if (result := run.result()) is None:
        return found.so_far()
    if ended_diverged(record["pinned"], logged_rows(run)):
        return dataclasses.replace(found.so_far(), status="diverged")
    return dataclasses.replace(
        found, result={name: result[name] for name in result.keys() & {"valid", "test"}}
    )


def _of_sweep(path: Path) -> Iterator[Summary]:
    """Only winners keep their test scores, so that nobody chooses by them."""
    definition = files.definition(path)
    assert definition
    command, metric, seeds = (definition["flags"][name] for name in ("command", "metric", "seeds"))
    winners = files.winners(path)
    for entry in read_entries(path):
        name, outcome = str(path / files.trial_name(entry["number"])), entry["outcome"]
        paths = [path / files.run_name(entry["number"], seed) for seed in seeds]
        runs = [summary(each, command, metric) for each in paths if (each / "run.json").exists()]
        if not runs:
            status = "missing" if outcome == FINISHED else outcome
            yield Summary(name, paths[0], command, _hashable(entry["settings"]), status, metric, {}, {})
        is_whole = outcome == FINISHED and all(run.status == FINISHED for run in runs)
        for run in runs:
            yield dataclasses.replace(
                run,
                name=name if is_whole or len(runs) == 1 else run.name,
                status=run.status if outcome == FINISHED else outcome,
                result={k: v for k, v in run.result.items() if k != "test" or entry["number"] in winners},
            )


def _hashable(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
