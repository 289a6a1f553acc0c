"""Whether a run that has a result is whole, and mending what can be made again."""

import contextlib
import logging
import re
from collections.abc import Mapping
from typing import Any

from seqjax.errors import UsageError, described
from seqjax.strict_json import to_json
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.curves import draw_curves
from seqjax.training.flagfile import flagfile
from seqjax.training.loop import check_ending, has_ended
from seqjax.training.metrics_log import TEXTS_FILE, logged_rows
from seqjax.training.migration import listed_assets
from seqjax.training.migration.results import is_to_be_scored_again
from seqjax.training.run_directory import SWEEP_FILE, RunDirectory
from seqjax.training.task import Task
from seqjax.training.tensorboard import add_result

_log = logging.getLogger(__name__)

_OWN_NAMES = (
    "run.json",
    "result.json",
    "flags.cfg",
    "metrics.jsonl",
    TEXTS_FILE,
    "curves.png",
    "checkpoints",
    "profile",
    SWEEP_FILE,
)


def write_result(
    run: RunDirectory, result: dict[str, Any], speeds: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Ends a run. Its record gets any `speeds`, and the sha256 of each file that it has made."""
    run.check_claim()
    add_result(run.path, result)
    run.write("result.json", to_json(result, indent=2))
    record = run.existing_record() | ({"speeds": speeds} if speeds else {})
    names = sorted(run.written - {"run.json", *record["assets"]})
    run.write("run.json", to_json(record | {"outputs": {name: run.sha256(name) for name in names}}, indent=2))
    return run.read_json("result.json")


def restore_assets(run: RunDirectory, record: dict[str, Any], assets: Mapping[str, str | bytes]) -> bool:
    """Makes again those that are missing or damaged, and says whether there were any."""
    faults = run.faults(listed_assets(record, assets))
    for name, fault in faults.items():
        if name not in assets or record["assets"].get(name) not in (None, run.sha256_of(assets[name])):
            raise UsageError(
                f"{run.path / name} is {fault}, and the data no longer gives the same. Restore it from a copy"
            )
        _replace(run, name, fault, assets[name])
    return bool(faults)


def stored_result(run: RunDirectory, task: Task, was_whole: bool) -> dict[str, Any] | None:
    """The result of a run that has one, unless it must take steps or be scored again to stand behind it."""
    record, checkpoints = run.existing_record(), Checkpoints(run.path)
    if not checkpoints.steps() or not has_ended(task.config, progress := checkpoints.latest()):
        _log.warning("The last checkpoint of the run in %s is missing, and is made again.", run.path)
        return None
    check_ending(task, progress)
    if is_to_be_scored_again(run):
        _log.info("The run in %s is scored again, since a metric has been corrected.", run.path)
        return None
    outputs = record.get("outputs") or dict.fromkeys(["result.json", "flags.cfg", "metrics.jsonl"])
    faults = run.faults(outputs)
    if not _is_a_result(run):
        faults["result.json"] = "damaged"
    log_fault = faults.pop("metrics.jsonl", None)
    if log_fault:
        _log.warning(
            "%s is %s, and cannot be made again. The weights are whole.",
            run.path / "metrics.jsonl",
            log_fault,
        )
    if scores := sorted(faults.keys() - {"flags.cfg", "curves.png"}):
        _log.warning("%s is %s, so the run is scored again.", run.path / scores[0], faults[scores[0]])
        return None
    if fault := faults.get("flags.cfg"):
        _replace(run, "flags.cfg", fault, flagfile(record))
    if fault := faults.get("curves.png"):
        _replace(run, "curves.png", fault, draw_curves(list(logged_rows(run)), progress.best_step))
    if faults and "outputs" in record:
        outputs |= {name: run.sha256(name) for name in faults}
        run.write("run.json", to_json(record, indent=2))
    if was_whole and not faults and not log_fault:
        _log.info("The run in %s has finished already.", run.path)
    return run.result()


def stored_files(task: Task) -> Mapping[str, str | bytes]:
    method = f"{type(task).__name__}.files"
    if not isinstance(files := task.files(), Mapping):
        raise UsageError(f"{method} returned {described(files)}; expected a dict of texts or bytes by name")
    for name, content in files.items():
        if name in _OWN_NAMES or not re.fullmatch(r"\w[^/\\\0]*", name):
            raise UsageError(
                f"{method} returned the name {name!r}; expected a plain one that no run has already"
            )
        if not isinstance(content, str | bytes):
            raise UsageError(f"{method} returned {described(content)} as {name!r}; expected a text or bytes")
    return files


def _is_a_result(run: RunDirectory) -> bool:
    with contextlib.suppress(UsageError):
        return run.result() is not None
    return False


def _replace(run: RunDirectory, name: str, fault: str, content: str | bytes) -> None:
    """What was there may be someone's edit, so it is kept."""
    with contextlib.suppress(FileNotFoundError):
        (run.path / name).replace(run.path / f"{name}.damaged")
    run.write(name, content)
    _log.warning("%s was %s, and is made again.", run.path / name, fault)
