"""From a task as it was given to the one that trains: its data read, and its defaults filled in."""

from seqjax.errors import UsageError, described
from seqjax.settings import Default
from seqjax.training import task_settings
from seqjax.training.finished import stored_files
from seqjax.training.optimizers import with_fingerprint
from seqjax.training.overrides import without_idle_flags
from seqjax.training.record import Identity
from seqjax.training.run_directory import RunDirectory
from seqjax.training.sizing import sized
from seqjax.training.stepper import trace_task
from seqjax.training.task import Task


def prepared(task: Task, run: RunDirectory) -> tuple[Task, Identity]:
    """Writes nothing in `run`."""
    objects, is_from_flags = task_settings.objects(task), task_settings.is_from_flags(task)
    config, given, derived = task.config, task_settings.as_dict(task), dict(task.config._derived)
    derived |= {name: None for name, value in given.items() if isinstance(value, Default)}

    def prepare(each: Task) -> Task:
        if not isinstance(found := each.prepare(run), Task):
            raise UsageError(
                f"{type(each).__name__}.prepare returned {described(found)}; expected the task, or a copy "
                "of it"
            )
        return found

    if task.config.parameters:
        task = sized(task, prepare, lambda each: trace_task(_with_defaults(each), run.pinned()))
        derived["hidden_size"] = None  # Even if it was given too, or is the default.
    else:
        task = prepare(task)
    task = without_idle_flags(_with_defaults(task), config) if task.takes_steps else task
    final = task_settings.as_dict(task)
    derived = {name: value for name, value in given.items() if value != final.get(name, value)} | derived
    return task, Identity(task.sources(), stored_files(task), objects, is_from_flags, derived)


def _with_defaults(task: Task) -> Task:
    task = task._with(task.default_config())
    if not task.config.uses_optax:
        return task
    init = task._packing.init
    return task._with(with_fingerprint(task.config, lambda key: init(key)[0]))
