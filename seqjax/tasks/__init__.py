"""The built-in tasks, and finding the task of a command or a run."""

import os
import pkgutil
from collections.abc import Mapping
from typing import Any

from seqjax.commands import TRAINING_COMMANDS
from seqjax.errors import UsageError, described
from seqjax.models import imports, trust
from seqjax.training.run_directory import RunDirectory
from seqjax.training.stored import stored_task
from seqjax.training.task import Task
from seqjax.training.task_settings import TASKS, NamedTask


def task_of(command: str) -> type[Task]:
    """The command's own class, from which that of a user's --task derives."""
    return pkgutil.resolve_name(TRAINING_COMMANDS[command])


def task_named(command: str, values: Mapping[str, Any]) -> type[Task]:
    """The class that a user's command and flags name. This imports it."""
    if command != Task.command:
        return task_of(command)
    named = NamedTask.from_flags(values)
    return imports.find_class(TASKS, named.task, named.task_folder)


def load_run(workdir: str | os.PathLike[str], task: Task | type[Task] | None = None) -> Any:
    """The `TrainedModel` of a run of any task, which may still be training."""
    run = RunDirectory(workdir)
    if task is None:
        task = _stored_class(run)
    elif not (isinstance(task, Task) or TASKS.holds(task)):
        raise UsageError(f"task is {described(task)}; expected a subclass of seqjax.Task, or an instance")
    return task.trained_class.of(stored_task(run, task), run)


def _stored_class(run: RunDirectory) -> type[Task]:
    record = run.existing_record()
    if record["command"] not in TRAINING_COMMANDS:
        raise UsageError(
            f"{run.path} holds a run of {record['command']}, which this seqjax lacks. Upgrade seqjax"
        )
    if (name := record["settings"].get("task")) is None:
        return task_of(record["command"])
    advice = "In Python, seqjax.load(workdir, task=...) opens it"
    if objects := record["task"]["objects"]:
        raise UsageError(
            f"the task of {run.path} was given {', '.join(objects)}, which no run can store. {advice}"
        )
    try:
        if imports.is_importable(name):
            trust.admit(TASKS, name, folder := record["settings"].get("task_folder"))
            return imports.find_class(TASKS, name, folder)
    except UsageError as error:
        if not name.startswith("__main__:"):
            raise UsageError(f"{error}. {advice} too") from error
    raise UsageError(
        f"the task of {run.path} is {name}, which cannot be imported. {advice}. For the commands, define it "
        "at the "
        'top of a module, with any training under `if __name__ == "__main__":`'
    )
