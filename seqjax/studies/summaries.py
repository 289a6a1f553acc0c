"""What runs have reached, read from their directories. No model is loaded, and no user's code imported."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.studies import folder as files
from seqjax.tasks import TRAINING_COMMANDS, task_of
from seqjax.training.metrics_log import Row, logged_rows
from seqjax.training.run_directory import SWEEP_FILE, RunDirectory

FINISHED = "finished"


@dataclasses.dataclass(frozen=True)
class Summary:
    name: str
    path: Path
    command: str
    settings: dict[str, Any]  # those that define the result, but for the seed
    status: str
    result: dict[str, Any]  # as in result.json; for an unfinished run, its best validation so far
    rows: list[Row]
    metric: str = "loss"  # what it is ranked by
    data: str = ""  # tells different data apart
    seed: int = 0


def summaries(path: Path) -> Iterator[Summary]:
    """Of a run, of a sweep's runs, or of the runs and sweeps in a folder."""
    if (path / SWEEP_FILE).exists():
        yield from _of_sweep(path)
    elif (path / "run.json").exists():
        yield _of_run(path)
    elif inside := sorted(
        {file.parent for name in ("run.json", SWEEP_FILE) for file in path.glob(f"*/{name}")}
    ):
        for each in inside:
            yield from summaries(each)
    else:
        raise UsageError(f"{path} holds no run or sweep")


def _of_run(path: Path) -> Summary:
    run = RunDirectory(path)
    record, rows = run.existing_record(), list(logged_rows(run))
    if (command := record["command"]) not in TRAINING_COMMANDS:
        raise UsageError(f"{path} holds a run of {command}, which this seqjax lacks. Upgrade seqjax")
    stored, settings = record["settings"], {}
    for item in task_of(command).Config.declarations():
        # Where they differ, so do the data or the starting weights.
        names_a_source = item.name in (
            "train",
            "valid",
            "test",
            "dataset",
            "vectors",
            "hub_model",
            "init_from",
        )
        if (item.spec.defines_result or names_a_source) and item.name != "seed":
            value = stored.get(item.name, item.default)
            settings[item.name] = tuple(value) if isinstance(value, list) else value
    metric = stored.get("select_by", "loss")
    if (path / "result.json").exists():
        status, result = FINISHED, run.read_json("result.json")
    else:
        status, result = "unfinished", _best_so_far(rows, metric)
    data = str(sorted(record.get("data_sha256", {}).items()))
    return Summary(
        str(path), path, command, settings, status, result, rows, metric, data, stored.get("seed", 0)
    )


def _best_so_far(rows: list[Row], metric: str) -> dict[str, Any]:
    validated = [row for row in rows if row.get(f"valid_{metric}") is not None]
    best = min(validated, key=lambda row: files.badness(metric, row[f"valid_{metric}"]), default={})
    scores = {name.removeprefix("valid_"): best[name] for name in best if name.startswith("valid_")}
    return {"step": best.get("step"), "valid": scores}


def _of_sweep(path: Path) -> Iterator[Summary]:
    """Only the winner keeps its test scores, so that nobody chooses by them."""
    folder, definition = RunDirectory(path), files.definition(path)
    assert definition
    flags = definition["flags"]
    result = folder.read_json(files.RESULT_FILE) if (path / files.RESULT_FILE).exists() else {}
    for entry in files.entries(path):
        name, outcome = str(path / files.trial_name(entry["number"])), entry["outcome"]
        runs = [path / files.run_name(entry["number"], seed) for seed in flags["seeds"]]
        started = [_of_run(run) for run in runs if (run / "run.json").exists()]
        settings = {key: tuple(v) if isinstance(v, list) else v for key, v in entry["settings"].items()}
        won = entry["number"] == result.get("best", {}).get("trial")
        for run in started or [Summary(name, runs[0], flags["command"], settings, outcome, {}, [])]:
            scores = {split: run.result[split] for split in run.result if won or split != "test"}
            yield dataclasses.replace(run, name=name, status=outcome, result=scores, metric=flags["metric"])


def score(summary: Summary, split: str, metric: str) -> float | None:
    """JSON holds an infinite score as null."""
    value = summary.result.get(split, {}).get(metric, ...)
    return None if value is ... else math.inf if value is None else value
