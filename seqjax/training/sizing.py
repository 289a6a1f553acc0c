"""--parameters: a task, prepared at the width that comes nearest."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax

from seqjax.commands import is_built_in
from seqjax.errors import UsageError
from seqjax.settings import Declaration, as_flag
from seqjax.training import task_settings, widths
from seqjax.training.config import TrainingConfig
from seqjax.training.reading_once import reading_once, share_data
from seqjax.training.task import Task

_NEAR = 0.1  # of the target
_MAX_OWN_WIDTH = 2**22

_log = logging.getLogger(__name__)


def sized(task: Task, prepare: Callable[[Task], Task], check: Callable[[Task], Any]) -> Task:
    """What `prepare` gives at the chosen width. `check` traces all of such a task, and not only `init`."""
    target, item = task.config.parameters, _declaration(task)
    assert target
    given, tasks = _given_width(task, item), {}

    def at(width: int) -> Task:
        if width not in tasks:
            blank = share_data(_with_value(task, item.name, item.checked(width)), "given")
            tasks[width] = found if (found := prepare(blank)) is blank else share_data(found, "prepared")
        return tasks[width]

    def shapes_at(width: int) -> widths.Shapes:
        return [leaf.shape for leaf in jax.tree.leaves(at(width)._packing.abstract[0])]

    def checked_shapes_at(width: int) -> widths.Shapes:
        shapes = shapes_at(width)
        with unlogged():
            check(at(width))
        return shapes

    def search(shapes: Callable[[int], widths.Shapes]) -> tuple[widths.Search, int]:
        found = widths.Search(shapes, target, int(item.spec.at_most or _MAX_OWN_WIDTH))
        starts = item.spec.choices or [item.default if isinstance(item.default, int) and item.default else 64]
        return found, found.nearest(starts)

    with reading_once():
        found, width = search(shapes_at)
        if not (found.is_level or is_built_in(type(task))):
            try:  # A built-in task's `init` applies its model. A user's may refuse a width only in its loss.
                checked_shapes_at(width)
            except widths.REFUSALS:
                found, width = search(checked_shapes_at)
            # A run stores the sizes that followed its width. Held at those, another width may be nearer.
            if given not in (None, width) and (blank := _without_derived(task, prepare)) is not task:
                return sized(blank, prepare, check)
        _announce(found, width, target, given)
        return at(width)


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """For a trial of settings that are not the run's."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)


def _declaration(task: Task) -> Declaration:
    flag = as_flag("parameters", task.config.parameters)
    if not task.takes_steps:
        raise UsageError(
            f"{flag} chooses a network's --hidden_size, and this model is fitted without steps. Leave it out"
        )
    for item in task_settings.declarations(type(task)):
        if item.name == "hidden_size" and item.kind is int and not item.is_list:
            return item
    raise UsageError(
        f"{flag} chooses --hidden_size, which {type(task).__name__} lacks. Give it a field `hidden_size: int`"
    )


def _given_width(task: Task, item: Declaration) -> int | None:
    """One that the user asked for beside the target."""
    width, flagged = _value(task, item.name), task.config._flagged
    return width if item.name in flagged or ("parameters" not in flagged and width != item.default) else None


def _without_derived(task: Task, prepare: Callable[[Task], Task]) -> Task:
    """Leaves open the sizes that `prepare` would give the same values."""
    for item in task_settings.declarations(type(task)):
        is_size = item.kind is int and item.name not in ("hidden_size", *TrainingConfig.__dataclass_fields__)
        if is_size and item.default not in (value := _value(task, item.name), dataclasses.MISSING):
            with contextlib.suppress(*widths.REFUSALS), unlogged():
                blank = _with_value(task, item.name, item.default)
                task = blank if _value(prepare(blank), item.name) == value else task
    return task


def _value(task: Task, name: str) -> Any:
    return getattr(task.config if hasattr(task.config, name) else task, name)


def _with_value(task: Task, name: str, value: Any) -> Task:
    if hasattr(task.config, name):
        return dataclasses.replace(task, config=dataclasses.replace(task.config, **{name: value}))
    return dataclasses.replace(task, **{name: value})


def _announce(found: widths.Search, width: int, target: int, given: int | None) -> None:
    flag, count = as_flag("parameters", target), found.counts[width]
    if found.is_level:
        raise UsageError(
            f"{flag} chooses --hidden_size, and this model has {count:,} parameters at any width. "
            "Leave it out"
        )
    nearest = f"--hidden_size={width}, with {count:,} parameters"
    is_far = abs(count - target) > _NEAR * target
    if is_far and min(found.counts.values()) > target:
        raise UsageError(
            f"{flag} is too few: the smallest model is that of {nearest}. Raise it, or lower another size, "
            "such as the vocabulary's or the embeddings'"
        )
    if is_far and max(found.counts.values()) < target:
        raise UsageError(
            f"{flag} is too many: the largest model is that of {nearest}. Lower it, or add layers"
        )
    if given not in (None, width):
        raise UsageError(f"{flag} chooses --hidden_size={width}, and not {given}; give only one of the two")
    _log.info(f"{flag} chooses {nearest} ({count / target - 1:+.1%}).")
    if is_far:
        _log.warning("No width that this model accepts comes nearer, so it is not of the size asked for.")
