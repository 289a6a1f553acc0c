"""Reading a run's settings and task back, to use its model or to start another run from it."""

from pathlib import Path
from typing import Any, TypeVar

from seqjax.errors import UsageError
from seqjax.models.cell_outputs import agree
from seqjax.models.config import RecurrentConfig
from seqjax.settings import as_flag
from seqjax.training import task_settings
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.config import TrainingConfig
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task
from seqjax.training.task_outputs import task_outputs

_Config = TypeVar("_Config", bound=TrainingConfig)
_Task = TypeVar("_Task", bound=Task)


def stored_settings(path: Path, record: dict[str, Any], kind: type[_Config]) -> _Config:
    """Raises if the run's cell is not trusted, or no longer computes what it did."""
    return _with_its_cell(kind.from_stored(record["settings"]), record, path)


def stored_config(run: RunDirectory, kind: type[_Config], command: str) -> _Config:
    """The run's settings, if its files are whole, and its cell is trusted and computes what it did."""
    return stored_settings(run.path, _whole_record(run, command), kind)


def stored_task(run: RunDirectory, given: _Task | type[_Task]) -> _Task:
    """With the run's settings and files, if it computes what it did."""
    record = _whole_record(run, given.command)
    task = task_settings.from_stored(given, record["settings"])
    _with_its_cell(task.config, record, run.path)
    Checkpoints(run.path).require_one()
    task = task.restore(run)
    check_task_outputs(task, record, run.path, training=False)
    return task


def check_task_outputs(task: Task, record: dict[str, Any], path: Path, training: bool) -> None:
    if not (stored := record.get("task_outputs")):
        return
    found = task_outputs(task, stored["batch"], training)
    for name, rows in stored["outputs"].items():
        if (training or not name.startswith("training")) and not agree({name: rows}, found):
            what = "another " * ("loss" in name) or "other "
            raise UsageError(
                f"the code of {record['settings']['task']} has changed since the run in {path} was trained, "
                f"or {type(task).__name__} is not that class: it gives {what}{name.partition(' with ')[0]} "
                "for fixed inputs, so the weights no longer mean what they did. Restore the code, or train "
                "afresh in a new --workdir"
            )


def check_source(task: Task) -> None:
    """Weights that this very class trained mean nothing to it once its code has changed."""
    if task.config.init_from and (name := task_settings.naming(type(task)).get("task")):
        source = RunDirectory(task.config.init_from)
        if source.existing_record()["settings"].get("task") == name:
            stored_task(source, task)


def source_differences(task: Task) -> str:
    """A sentence on the settings that may shape the model, and that the run of --init_from has otherwise."""
    if not task.config.init_from:
        return ""
    theirs = RunDirectory(task.config.init_from).existing_record()["settings"]
    ours = task_settings.as_dict(task)
    shaping = {item.name for item in task_settings.declarations(type(task)) if item.spec.defines_result}
    shaping -= {item.name for item in TrainingConfig.declarations()}
    names = (name for name in ours if name in shaping and name in theirs)
    pairs = ((as_flag(name, theirs[name]), as_flag(name, ours[name])) for name in names)
    differences = "; ".join(f"{stored}, not {given}" for stored, given in pairs if stored != given)
    return f". The run of --init_from has {differences}" if differences else ""


def has_started(run: RunDirectory) -> bool:
    """Whether the run has weights, and the files that go with them, which are otherwise made again."""
    record = run.record()
    return record is not None and bool(Checkpoints(run.path).steps()) and not run.faults(record["assets"])


def _whole_record(run: RunDirectory, command: str) -> dict[str, Any]:
    record = run.existing_record()
    if record["command"] != command:
        raise UsageError(f"{run.path} holds a run of {record['command']}, not of {command}")
    if Checkpoints(run.path).steps():  # Before that, the files may still be on their way.
        for name, fault in run.faults(record["assets"]).items():
            raise UsageError(
                f"{run.path / name} is {fault}. Restore it from a copy, or repeat the training command to "
                "make it again"
            )
    return record


def _with_its_cell(config: _Config, record: dict[str, Any], path: Path) -> _Config:
    if isinstance(config, RecurrentConfig):
        config.check_cell_outputs(record.get("cell_outputs"), path)
    return config
