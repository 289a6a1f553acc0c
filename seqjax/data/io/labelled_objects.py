"""Labelled rows as Python holds them, made into DataFrames that are read as files are."""

import os
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd

from seqjax.data.io.npz import as_columns
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.tables import TableSource
from seqjax.errors import UsageError, described

_FILE = str | os.PathLike | pd.DataFrame
_FORMS = (
    "a DataFrame, a dict of columns, a tuple (inputs, labels), a list of (input, label) pairs or of dicts, "
    "or paths"
)


def as_tables(data: Any, columns: FileFormat, name: str) -> list[TableSource]:
    """Paths and DataFrames as they are, and other rows as one DataFrame. `name` is for messages."""
    if isinstance(data, Mapping):
        return [_frame(data, name)]
    if not isinstance(data, _FILE | Iterable) and not hasattr(data, "__getitem__"):
        raise UsageError(f"{name} is {described(data)}; expected {_FORMS}")
    if not (items := [data] if isinstance(data, _FILE) else list(data)):
        raise UsageError(f"{name} has no rows")
    if all(isinstance(item, _FILE) for item in items):
        tables = [item if isinstance(item, pd.DataFrame) else os.fspath(item) for item in items]
        if tables[1:] and not any(map(_may_be_file, tables)):
            raise UsageError(
                f"{name} holds texts that name no file, such as {tables[0]!r:.60}; expected {_FORMS}"
            )
        return tables
    if all(isinstance(item, Mapping) for item in items):
        keys = dict.fromkeys(key for item in items for key in item)
        return [_frame({key: [item.get(key) for item in items] for key in keys}, name)]
    roles = columns.text_column or "text", columns.label_column or "label"
    are_pairs = all(map(_is_pair, items))
    # Two rows look like two columns, so the type decides: zip(*rows) gives tuples too.
    if len(items) == 2 and (isinstance(data, tuple) or not are_pairs):
        inputs = dict(items[0].items()) if isinstance(items[0], pd.DataFrame) else {roles[0]: items[0]}
        return [_frame(inputs | {roles[1]: items[1]}, name)]
    if not are_pairs:
        raise UsageError(f"{name} is {described(data)}; expected {_FORMS}")
    return [_frame(dict(zip(roles, zip(*items, strict=True), strict=True)), name)]


def _may_be_file(table: TableSource) -> bool:
    """Tells a list of paths from a list of texts that lacks its labels."""
    return not isinstance(table, str) or table.startswith(os.sep) or os.path.exists(table)  # noqa: PTH110


def _is_pair(item: Any) -> bool:
    is_row = isinstance(item, tuple | list) or (isinstance(item, np.ndarray) and item.ndim == 1)
    return is_row and len(item) == 2


def _frame(columns: Mapping[Any, Any], name: str) -> pd.DataFrame:
    """Columns are matched by position, whatever index a Series has."""
    for key, column in columns.items():
        if isinstance(column, str | Mapping | pd.DataFrame) or not isinstance(column, Sized):
            raise UsageError(f"{name}: {key!r} is {described(column)}; expected a value for each row")
    if len({len(column) for column in columns.values()}) > 1:
        sizes = ", ".join(f"{key!r} has {len(column):,}" for key, column in columns.items())
        raise UsageError(f"{name}: the columns differ in their number of rows: {sizes}")
    if any(getattr(column, "ndim", 0) == 3 and len(column) for column in columns.values()):
        # As in a .npz file, they may be padded.
        columns = as_columns(name, {str(key): np.asarray(column) for key, column in columns.items()})
    return pd.DataFrame({key: _series(column) for key, column in columns.items()})


def _series(column: Any) -> pd.Series:
    if isinstance(column, pd.Series):
        return column.reset_index(drop=True)
    if hasattr(column, "ndim") and (column := np.asarray(column)).ndim == 1:
        return pd.Series(column)
    return pd.Series(list(map(_cell, column)), dtype=object).infer_objects()


def _cell(value: Any) -> Any:
    """Nested lists and other libraries' arrays become NumPy's. The reader refuses what is left."""
    if not (isinstance(value, list | tuple) or hasattr(value, "ndim")):
        return value
    try:
        array = np.asarray(value)
    except ValueError:
        return value
    return array.flat[0] if array.shape in ((), (1,)) else array
