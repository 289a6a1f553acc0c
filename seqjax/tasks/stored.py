"""Reading a run's settings back, to use its model or to start another run from it."""

from collections.abc import Iterable
from typing import TypeVar

from seqjax.errors import UsageError
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.config import TrainingConfig
from seqjax.training.run_directory import RunDirectory

_Config = TypeVar("_Config", bound=TrainingConfig)


def stored_config(run: RunDirectory, kind: type[_Config], command: str) -> _Config:
    record = run.existing_record()
    if record["command"] != command:
        raise UsageError(f"{run.path} holds a run of {record['command']}, not of {command}")
    return kind.from_stored(record["settings"])


def has_started(run: RunDirectory, command: str) -> bool:
    record = run.record()
    return record is not None and record["command"] == command and bool(Checkpoints(run.path).steps())


def source_run(config: TrainingConfig, run: RunDirectory, command: str) -> RunDirectory | None:
    """The run that --init_from names. One that has started needs it no longer, and stands in for it."""
    started = has_started(run, command)  # This also refuses a stranger's directory before a long read.
    return None if config.init_from is None else run if started else RunDirectory(config.init_from)


def inheriting(config: _Config, source: RunDirectory, command: str, names: Iterable[str]) -> _Config:
    """`config` with these settings as `source` has them."""
    theirs = stored_config(source, type(config), command)
    Checkpoints(source.path).require_one()
    return config.inheriting(str(source.path), {name: getattr(theirs, name) for name in names})
