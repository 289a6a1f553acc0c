"""What the training commands share."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from seqjax.commands import COMMANDS, TRAINING_COMMANDS
from seqjax.errors import UsageError
from seqjax.experiments import flags, trusting
from seqjax.experiments.command import asks_for_help, configure_jax, run
from seqjax.settings import Declaration, Settings, setting
from seqjax.strict_json import to_json
from seqjax.tasks import task_named
from seqjax.training import task_settings
from seqjax.training.collectives import rank
from seqjax.training.config import TrainingConfig
from seqjax.training.distributed import ProcessConfig, init_distributed
from seqjax.training.flagfile import INCIDENTAL, flagfile
from seqjax.training.record import is_same_class
from seqjax.training.run import train
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task
from seqjax.training.task_entry import defaults_sha256
from seqjax.training.task_settings import NamedTask

_TENSORBOARD_EXTRAS = ("torch", "google.cloud.storage", "boto3", "comet_ml")
_OF_THE_LENGTH = ("steps", "epochs", "average_start")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch(ProcessConfig):
    """Where a run happens, which is no part of what it is."""

    workdir: str | None = setting(None, "The run directory. Default: runs/<command>-<timestamp>.")
    dry_run: bool = setting(
        False, "Print the model's parameters by layer, its memory and its steps, and train nothing."
    )


def training_command(name: str) -> Callable[[Sequence[str]], int]:
    """Makes `main(arguments) -> exit status`."""

    def call(arguments: Sequence[str]) -> None:
        if asks_for_help(arguments):
            usage = f"usage: seqjax {name} [--flag=value ...]"
            summary = (
                f"{COMMANDS[name].purpose.capitalize()}, and print its best checkpoint's scores as JSON."
            )
            if name == Task.command:
                summary += "\nEach field of the class is a flag, which --help lists if --task is given."
            resuming = "--workdir=RUN alone resumes that run, and so does the same command again."
            print(usage, summary, resuming, describe_flags(name, arguments, [Launch]), sep="\n\n")
            return
        command, stored = _run_to_resume(name, arguments)
        cls, declared = task_flags(command, arguments, stored)
        values = trusting.given(arguments, [*declared, *Launch.declarations()], stored=stored)
        configure_jax(values)
        _launch(task_settings.from_flags(cls, values), Launch.from_flags(values))

    return lambda arguments: run(arguments, call, tuned=not asks_for_help(arguments))


def task_flags(
    command: str, arguments: Sequence[str], stored: Sequence[str] = ()
) -> tuple[type[Task], list[Declaration]]:
    """The task that a training command's arguments name, and its flags."""
    naming = NamedTask.declarations() if command == Task.command else []
    cls = task_named(command, trusting.given(arguments, naming, True, stored) if naming else {})
    return cls, [*naming, *task_settings.declarations(cls)]


def describe_flags(command: str, arguments: Sequence[str], groups: Sequence[type[Settings]]) -> str:
    """For --help. Without a --task, `train` lists those that every task has."""
    naming, arguments = (
        [NamedTask] * (command == Task.command),
        [each for each in arguments if not asks_for_help([each])],
    )
    is_open = naming and not flags.given(arguments, NamedTask.declarations(), ignore_others=True).get("task")
    cls, declared = (Task, []) if is_open else task_flags(command, arguments)
    config = type(task_settings.default_config(cls))
    return flags.describe([*naming, config, *groups, trusting.Trust], declared)


def _run_to_resume(command: str, arguments: Sequence[str]) -> tuple[str, list[str]]:
    """The command and the flags of the run in --workdir, unless the arguments describe a run themselves."""
    free = [item for item in TrainingConfig.declarations() if item.name in {*_OF_THE_LENGTH, *INCIDENTAL}]
    naming = NamedTask.declarations() if command == Task.command else []
    try:
        values = flags.given(arguments, [*Launch.declarations(), *naming, *free])
    except UsageError:
        return command, []
    if not values.get("workdir") or (record := RunDirectory(values["workdir"]).record()) is None:
        return command, []
    own = Task.command if "task" in record else record["command"]
    if own not in TRAINING_COMMANDS or (own != command and (command != Task.command or "task" in values)):
        return command, []  # Training says whose run it is.
    # With --task, the command may be the first one again, and mean defaults that have since been edited.
    if values.get("task") and not (
        is_same_class(values["task"], record["settings"]["task"])
        and defaults_sha256(task_flags(command, arguments)[0]) == record["task"].get("defaults_sha256")
    ):
        return command, []
    if not record.get("is_from_flags", True):
        raise UsageError(
            f"the run in {values['workdir']} was given data or objects in Python, which it does not store. "
            "To resume it, repeat that call"
        )
    _log.info("Taking the flags of the run in %s.", values["workdir"])
    return own, flagfile(record).split("\n")


def _launch(task: Task, launch: Launch) -> None:
    with _output_to_the_log() if launch.coordinator else contextlib.nullcontext(), init_distributed(launch):
        if not (is_first := rank() == 0):
            logging.getLogger("seqjax").setLevel(logging.ERROR)
        _import_tensorboard_alone()
        result = train(task, launch.workdir, dry_run=launch.dry_run)
    if is_first:
        sys.stdout.write(to_json(result))


def _import_tensorboard_alone() -> None:
    """tensorboardX imports these wherever they are installed, which takes seconds. A run needs none."""
    unwanted = [name for name in _TENSORBOARD_EXTRAS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unwanted))  # type: ignore[arg-type]
    try:
        import tensorboardX  # noqa: F401
    finally:
        for name in unwanted:
            del sys.modules[name]


@contextlib.contextmanager
def _output_to_the_log() -> Iterator[None]:
    """The library behind a CPU's collectives reports its connections on standard output."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)
