"""The checks of a run's settings that need no data. They come first, since reading may take long."""

import glob
import os
from pathlib import Path
from typing import Any

import jax

from seqjax.errors import UsageError
from seqjax.training.collectives import on_every_process, rank
from seqjax.training.devices import find_device
from seqjax.training.record import check_command
from seqjax.training.run_directory import RunDirectory


def open_run(config: Any, workdir: str | os.PathLike[str] | None, command: str) -> RunDirectory:
    """The run's directory, unless the run could not start. Nothing is written."""
    run = RunDirectory.named_by_time(command) if workdir is None else RunDirectory(workdir)
    on_every_process(_check, config, run, command, find_device(config))
    return run


def _check(config: Any, run: RunDirectory, command: str, device: Any) -> None:
    with jax.default_device(device):
        # --init_from may bring other layers, and a model that is no RNN has none.
        if not config.init_from and getattr(config, "model", "rnn") == "rnn":
            config.check_layers()
    if record := run.record():
        check_command(run.path, record, command)
    if rank() == 0:
        run.check_writable()
    settings = config.as_dict()
    paths = [path for split in ("train", "valid", "test") for path in settings.get(split, ())]
    if not record and settings.get("vectors"):  # A run that has started keeps its own copy.
        paths.append(settings["vectors"])
    for path in paths:
        _check_exists(path)


def _check_exists(path: str) -> None:
    try:
        if glob.escape(path) == path:
            Path(path).stat()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
