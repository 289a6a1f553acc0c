"""Flags that a user's method leaves idle. A flag is idle if another value gives the same program."""

import dataclasses
import inspect
import logging
from collections.abc import Iterator
from typing import Any

from seqjax.commands import is_built_in
from seqjax.errors import UsageError
from seqjax.settings import Section, Spec, as_flag
from seqjax.training import objective, splits
from seqjax.training.config import TrainingConfig
from seqjax.training.task import Task
from seqjax.training.task_settings import default_config

_log = logging.getLogger(__name__)


def without_idle_flags(task: Task, given: TrainingConfig) -> Task:
    """Refuses those that `given` asks for, and turns the defaults off, so that the run's record is true."""
    stock, name = next(filter(is_built_in, type(task).__mro__)), type(task).__name__
    usual, (method, is_users) = default_config(stock), objective.loss_method(task)

    def is_asked(flag: str, default: Any) -> bool:
        is_set = flag in given._flagged or getattr(given, flag) != default
        return is_set and flag not in dict(given._derived)

    if task._may_lack_cell:
        cell = default_config(type(task)).as_dict()["cell"]
        if (chosen := task.config.as_dict()["cell"]) != cell and lacks_cell(task):
            raise UsageError(f"--cell={chosen} does nothing, since the model of {name} does not use it")
    if not is_users or stock is Task:
        return task
    plain = stock(**{field.name: getattr(task, field.name) for field in dataclasses.fields(stock)})
    idle = {
        flag: getattr(task.config, flag)
        for flag, other in _other_values(task.config, type(usual))
        if _ignores(task, flag, other) and not _ignores(plain, flag, other)
    }
    if asked := [as_flag(*item) for item in idle.items() if is_asked(item[0], getattr(usual, item[0]))]:
        raise UsageError(
            f"{' '.join(asked)} would do nothing, since {name}.{method} replaces the built-in loss. Leave "
            f"{'them' if asked[1:] else 'it'} out, read self.config in the method, or build on "
            "super().batch_loss"
        )
    if not (off := {flag: 0.0 for flag, value in idle.items() if isinstance(value, float)}):
        return task
    _log.info("%s.%s replaces the built-in loss, so the run has no %s.", name, method, " or ".join(off))
    return task._with(dataclasses.replace(task.config, **dict[str, Any](off)))


def lacks_cell(task: Task) -> bool:
    """Whether it has the flag --cell only by inheritance."""
    if not (task._may_lack_cell and task.takes_steps) or is_built_in(type(task)):
        return False
    return _ignores(task, "cell", "gru" if task.config.as_dict()["cell"] == "lstm" else "lstm")


def _ignores(task: Task, flag: str, other: Any) -> bool:
    def seen(each: Task) -> Any:
        batch = each._first_batch()
        return splits.source_of(batch), objective.program(each, batch)

    found = seen(task)
    try:
        return found == seen(task._with(dataclasses.replace(task.config, **{flag: other})))
    except Exception:  # What refuses the other value has read it.
        return False


def _other_values(config: TrainingConfig, stock: type) -> Iterator[tuple[str, Any]]:
    """For each built-in setting of the loss that is on."""
    for base in reversed(stock.__mro__):
        section = None
        for name in inspect.get_annotations(base):
            field = vars(base).get("__dataclass_fields__", {}).get(name)
            if not (field and (spec := field.metadata.get(Spec))):
                continue
            if (section := spec.section or section) == Section.LOSS and (value := getattr(config, name)):
                others = [each for each in spec.choices or () if each != value]
                yield name, others[0] if others else value / 2 if isinstance(value, float) else type(value)()
