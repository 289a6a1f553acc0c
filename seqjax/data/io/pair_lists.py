"""Inputs and their answers that are given in Python, as lists, dicts or arrays."""

import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from seqjax.data.io.tables import TableSource, name_of
from seqjax.errors import UsageError, described

_Row = TypeVar("_Row")


def as_items(data: Any, name: str) -> list[Any]:
    """The items of any iterable. A path or a DataFrame is one item, and dicts become one DataFrame."""
    if isinstance(data, str | os.PathLike | pd.DataFrame):
        data = [data]
    elif isinstance(data, Mapping):
        if not all(map(is_list, data.values())) or len(set(map(len, data.values()))) != 1:
            raise UsageError(f"{name} is {described(data)}; expected its values to be lists of one length")
        data = [pd.DataFrame({key: pd.Series(_listed(each), dtype=object) for key, each in data.items()})]
    elif not (is_list(data) or (isinstance(data, Iterable) and not isinstance(data, bytes | set))):
        raise UsageError(f"{name} is {described(data)}; expected files, a DataFrame or a list")
    items = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in _listed(data)]
    if items and all(isinstance(each, Mapping) for each in items):
        return [pd.DataFrame([dict(_flattened(each)) for each in items], dtype=object)]
    return items


def are_tables(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(each, str | pd.DataFrame) for each in items)


def name_of_tables(tables: Sequence[TableSource], name: str) -> str:
    """That of the files. DataFrames have none of their own."""
    return ", ".join(map(name_of, tables)) if any(isinstance(each, str) for each in tables) else name


def is_list(value: Any) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_sequence or bool(getattr(value, "ndim", 0))


def is_text(value: Any) -> bool:
    """A whole number stands for its digits, as it would in a file."""
    return isinstance(value, str | numbers.Integral | np.bool_)


def as_list(value: Any, what: str) -> list[Any]:
    if not is_list(value):
        raise UsageError(f"has {described(value)} in place of {what}")
    return _listed(value)


def as_pair(value: Any) -> list[Any]:
    if len(pair := as_list(value, "a pair")) != 2:
        raise UsageError(f"has {len(pair):,} items in place of a pair")
    return pair


def is_pair(value: Any) -> bool:
    return is_list(value) and len(value) == 2


def by_row(items: Sequence[Any]) -> Iterator[Sequence[Any]] | None:
    """The pairs of `[(input, answer), ...]`, if it starts like that."""
    return map(as_pair, items) if is_pair(items[0]) else None


def by_column(items: Sequence[Any]) -> Iterator[Sequence[Any]] | None:
    """The pairs of `(inputs, answers)`, if it looks like that."""

    def pairs() -> Iterator[Sequence[Any]]:
        if len(items[0]) != len(items[1]):
            raise UsageError(f"starts lists of unequal lengths, {len(items[0]):,} and {len(items[1]):,}")
        yield from zip(*map(_listed, items), strict=True)

    return pairs() if is_pair(items) and all(map(is_list, items)) else None


def only_reading(
    name: str,
    readings: Mapping[str, Iterable[Sequence[Any]] | None],
    convert: Callable[..., _Row],
    keys: tuple[str, str],
) -> list[_Row]:
    """The converted pairs of the one form that fits. The `keys` are those of the dicts that always do."""
    found, faults = dict[str, list[_Row]](), dict[str, int]()
    for form, pairs in readings.items():
        rows: list[_Row] = []
        try:
            if pairs is not None:
                rows.extend(itertools.starmap(convert, pairs))
                found[form] = rows
        except UsageError as error:
            faults[f"as {form}, row {len(rows)} {error}"] = len(rows)
    dicts = 'a list of dicts such as {{"{}": ..., "{}": ...}}'.format(*keys)
    if len(found) > 1:
        raise UsageError(f"{name} may be {' or '.join(found)}. Give {dicts}")
    if not found:
        causes = "; ".join(fault for fault, row in faults.items() if row == max(faults.values()))
        cause = f"cannot be read: {causes}" if causes else "has no form that can be read"
        raise UsageError(f"{name} {cause}. Give {', '.join(readings)}, a DataFrame, or {dicts}")
    return found.popitem()[1]


def _listed(values: Any) -> list[Any]:
    return list(np.asarray(values) if hasattr(values, "__array__") else values)


def _flattened(row: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """As in JSON Lines, where {"translation": {"de": ...}} has the column translation.de."""
    for key, value in row.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
