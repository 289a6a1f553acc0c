"""Reading a run's settings back, to use its model or to start another run from it."""

from collections.abc import Iterable
from typing import TypeVar

from seqjax.data.io.schema import Schema
from seqjax.errors import UsageError
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.config import TrainingConfig
from seqjax.training.record import stored_settings
from seqjax.training.run_directory import RunDirectory

_Config = TypeVar("_Config", bound=TrainingConfig)


def stored_config(run: RunDirectory, kind: type[_Config], command: str) -> _Config:
    """The run's settings, if its files are whole, and its cell is trusted and computes what it did."""
    record = run.existing_record()
    if record["command"] != command:
        raise UsageError(f"{run.path} holds a run of {record['command']}, not of {command}")
    if Checkpoints(run.path).steps():  # Before that, the files may still be on their way.
        for name, fault in run.faults(record["assets"]).items():
            raise UsageError(
                f"{run.path / name} is {fault}. Restore it from a copy, or repeat the training command to "
                "make it again"
            )
    return stored_settings(run.path, record, kind)


def stored_schema(run: RunDirectory) -> Schema:
    """How the run's training file was read."""
    return Schema(**run.existing_record()["schema"])


def has_started(run: RunDirectory, command: str) -> bool:
    """Whether the run has weights, and the files that go with them, which are otherwise made again."""
    record = run.record()
    if record is None or record["command"] != command:
        return False
    return bool(Checkpoints(run.path).steps()) and not run.faults(record["assets"])


def source_run(config: TrainingConfig, run: RunDirectory, command: str) -> RunDirectory | None:
    """The run that --init_from names. One that has started needs it no longer, and stands in for it."""
    started = has_started(run, command)
    return None if config.init_from is None else run if started else RunDirectory(config.init_from)


def inheriting(config: _Config, source: RunDirectory, command: str, names: Iterable[str]) -> _Config:
    """`config` with these settings as `source` has them."""
    theirs = stored_config(source, type(config), command)
    Checkpoints(source.path).require_one()
    return config.inheriting(str(source.path), {name: getattr(theirs, name) for name in names})
