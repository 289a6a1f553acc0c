"""From a task as it was given to the one that trains: its data read, and its defaults filled in."""

from seqjax.errors import UsageError, described
from seqjax.training import task_settings
from seqjax.training.finished import stored_files
from seqjax.training.optimizers import with_fingerprint
from seqjax.training.record import Identity
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task


def prepared(task: Task, run: RunDirectory) -> tuple[Task, Identity]:
    """Writes nothing in `run`."""
    objects, is_from_flags = task_settings.objects(task), task_settings.is_from_flags(task)
    name, given, derived = type(task).__name__, task_settings.as_dict(task), dict(task.config._derived)
    if not isinstance(task := task.prepare(run), Task):
        raise UsageError(f"{name}.prepare returned {described(task)}; expected the task, or a copy of it")
    if task.takes_steps:
        task = task._with(task.default_config())
        if task.config.uses_optax:
            init = task._packing.init
            task = task._with(with_fingerprint(task.config, lambda key: init(key)[0]))
    final = task_settings.as_dict(task)
    derived = {name: value for name, value in given.items() if value != final.get(name, value)} | derived
    return task, Identity(task.sources(), stored_files(task), objects, is_from_flags, derived)
