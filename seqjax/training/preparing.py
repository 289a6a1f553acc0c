"""From a task as it was given to the one that trains: its data read, and its defaults filled in."""

from seqjax.errors import UsageError, described
from seqjax.training import task_settings
from seqjax.training.finished import stored_files
from seqjax.training.optimizers import with_fingerprint
from seqjax.training.record import Identity
from seqjax.training.run_directory import RunDirectory
from seqjax.training.sizing import sized
from seqjax.training.stepper import trace_task
from seqjax.training.task import Task


def prepared(task: Task, run: RunDirectory) -> tuple[Task, Identity]:
    """Writes nothing in `run`."""
    objects, is_from_flags = task_settings.objects(task), task_settings.is_from_flags(task)

    def prepare(given: Task) -> Task:
        if not isinstance(found := given.prepare(run), Task):
            raise UsageError(
                f"{type(given).__name__}.prepare returned {described(found)}; expected the task, or a copy "
                "of it"
            )
        return found

    if task.config.parameters:
        task = sized(task, run, prepare, lambda each: trace_task(_with_defaults(each), run.pinned()))
    else:
        task = prepare(task)
    task = _with_defaults(task) if task.takes_steps else task
    return task, Identity(task.sources(), stored_files(task), objects, is_from_flags)


def _with_defaults(task: Task) -> Task:
    task = task._with(task.default_config())
    if not task.config.uses_optax:
        return task
    init = task._packing.init
    return task._with(with_fingerprint(task.config, lambda key: init(key)[0]))
