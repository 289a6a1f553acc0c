"""For each task: its settings, and how its data, model, loss and metrics meet."""

import importlib
import os
from typing import Any

from seqjax.errors import UsageError
from seqjax.training.run_directory import RunDirectory

# Imported only when a run needs them, since each brings libraries of its own.
TRAINING_COMMANDS = {
    "train_lm": "lm",
    "train_classifier": "classifier",
    "train_tagger": "tagger",
    "train_forecaster": "forecaster",
    "train_translator": "translator",
    "train_memory": "memory",
}


def task_of(command: str) -> Any:
    """The package with that command's `Config`, `METRICS`, `train` and `load`.

    A sweep selects by the first of the metrics. Those that need a further library are in `METRIC_NEEDS`.
    """
    return importlib.import_module(f"{__name__}.{TRAINING_COMMANDS[command]}")


def load_run(workdir: str | os.PathLike[str]) -> Any:
    """The trained model of a run of any task, as that task's `load` gives it."""
    command = RunDirectory(workdir).existing_record()["command"]
    if command not in TRAINING_COMMANDS:
        raise UsageError(f"{workdir} holds a run of {command}, which this seqjax lacks. Upgrade seqjax")
    return task_of(command).load(workdir)
