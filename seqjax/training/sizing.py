"""--parameters: a task, prepared at the width that comes nearest."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax

from seqjax.errors import UsageError
from seqjax.settings import Declaration, as_flag
from seqjax.training import task_settings, widths
from seqjax.training.reading_once import reading_once, share_data
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task

_NEAR = 0.1  # of the target
_MAX_OWN_WIDTH = 2**22

_log = logging.getLogger(__name__)


def sized(
    task: Task, run: RunDirectory, prepare: Callable[[Task], Task], check: Callable[[Task], Any]
) -> Task:
    """What `prepare` gives at the chosen width. `check` traces all of such a task, and not only `init`."""
    target, item = task.config.parameters, _declaration(task)
    assert target
    given, tasks = _given_width(task, item), {}

    def at(width: int) -> Task:
        if width not in tasks:
            blank = share_data(_with_width(task, item.checked(width)), "given")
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
        starts = item.spec.choices or [64, *[item.default] * isinstance(item.default, int)]
        return found, found.nearest(starts)

    with reading_once():
        # Settings that followed the width are stored as numbers, with which another width might be nearer.
        stored = (run.record() or {}).get("settings", {})
        if given and (stored.get("parameters"), stored.get("hidden_size")) == (target, given):
            return at(given)
        found, width = search(shapes_at)
        # A built-in task's `init` applies its model. A user's may refuse a width only in its loss.
        if not (found.is_level or task_settings.is_built_in(type(task))):
            try:
                checked_shapes_at(width)
            except widths.REFUSALS:
                found, width = search(checked_shapes_at)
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
    """One that the user asked for beside the target. A cell object must have some width, so its is none."""
    config = task.config
    width = getattr(config if hasattr(config, item.name) else task, item.name)
    if item.name in config._flagged:
        return width
    unasked = item.default, getattr(getattr(config, "cell_object", None), item.name, None)
    return None if "parameters" in config._flagged or width in unasked else width


def _with_width(task: Task, width: int) -> Task:
    config: Any = task.config
    if hasattr(config, "hidden_size"):
        return dataclasses.replace(task, config=dataclasses.replace(config, hidden_size=width))
    return dataclasses.replace(task, **{"hidden_size": width})  # type: ignore[arg-type]


def _announce(found: widths.Search, width: int, target: int, given: int | None) -> None:
    flag, count = as_flag("parameters", target), found.counts[width]
    if found.is_level:
        raise UsageError(
            f"{flag} chooses --hidden_size, and this model has {count:,} parameters at any width. "
            "Leave it out"
        )
    nearest, is_far = (
        f"--hidden_size={width}, with {count:,} parameters",
        abs(count - target) > _NEAR * target,
    )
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
