"""Sharing the data among the copies of a task, one for each width, that --parameters prepares."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from seqjax.training import task_settings
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task

_Reader = TypeVar("_Reader", bound=Callable[..., Any])

# For each: what it depends on, and its result or error.
_readings: contextvars.ContextVar[list[tuple[Any, Any]]] = contextvars.ContextVar("readings")


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    token = _readings.set([])
    try:
        yield
    finally:
        _readings.reset(token)


def for_any_width(read_data: _Reader) -> _Reader:
    """Marks a built-in task's `read_data` as one that makes no use of --hidden_size.

    Any further arguments are alike for all widths.
    """

    @functools.wraps(read_data)
    def read(config: Any, run: RunDirectory, data: Mapping[str, Any], *others: Any) -> tuple[Any, Any]:
        if (readings := _readings.get(None)) is None:
            return read_data(config, run, data, *others)
        key = read_data, config.as_dict() | {"hidden_size": None}, {k: _Same(v) for k, v in data.items()}
        if isinstance(
            found := _once(readings, key, lambda: read_data(config, run, data, *others)), Exception
        ):
            raise found
        return found[0], dataclasses.replace(found[1], hidden_size=config.hidden_size)

    return read  # type: ignore[return-value]


def share_data(task: Task, stage: str) -> Task:
    """Gives it the `data` of any task at this stage that differs only in its width, unless that matters."""
    readings = _readings.get()
    settings = task_settings.own_settings(task) | task.config.as_dict() | {"hidden_size": None}
    others = [
        _Same(getattr(task, field.name, None)) for field in dataclasses.fields(task) if not field.compare
    ]
    key = stage, settings, task_settings.objects(task), others

    def data() -> Any:
        found = _once(readings, key, lambda: type(task).data(_without_width(task)))
        return type(task).data(task) if isinstance(found, Exception) else found

    vars(task).setdefault("data", data)
    return task


def _without_width(task: Task) -> Task:
    """A copy on which any arithmetic with the width raises."""
    blind, config = copy.copy(task), copy.copy(task.config)
    for name in vars(blind).keys() - {field.name for field in dataclasses.fields(task)}:
        del vars(blind)[name]  # It may be cached from the width.
    vars(blind).update(config=config)
    vars(config if hasattr(config, "hidden_size") else blind).update(hidden_size=object())
    return blind


def _once(readings: list[tuple[Any, Any]], key: Any, read: Callable[[], Any]) -> Any:
    for other, found in readings:
        if other == key:
            return found
    try:
        found = read()
    except Exception as error:
        found = error
    readings.append((key, found))
    return found


@dataclasses.dataclass(eq=False)
class _Same:
    """Compares by identity, since arrays and tables have no plain equality."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
