"""Series in memory, in any usual form, as the DataFrame that stands in for a file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from seqjax.data.io.records import column_key
from seqjax.data.io.tables import TableSource
from seqjax.data.series.dates import looks_like_dates
from seqjax.errors import UsageError, described, listed

_NAMED = (str, os.PathLike, pd.DataFrame, pd.Series)
_FORMS = "a path, a DataFrame, a Series, a dict of columns, or numbers of shape [steps] or [steps, columns]"
_MANY = "For many series, give one table in long format, and name the column of their ids with --id_column"


def as_table(data: Any, name: str) -> TableSource:
    """A path, or a DataFrame. Columns without names are numbered from 0, as in a file without a header."""
    if isinstance(data, list | tuple) and data and all(isinstance(each, _NAMED) for each in data):
        if len(data) > 1:
            kind = "files" if isinstance(data[0], str | os.PathLike) else "tables"
            raise UsageError(f"{name} names {len(data)} {kind}; expected one table. {_MANY}")
        (data,) = data
    if isinstance(data, str | os.PathLike):
        return str(os.fspath(data))
    if (frame := _as_frame(data, name)).empty:
        raise UsageError(f"{name} is empty")
    frame = frame.set_axis(_as_times(frame.index))
    for at in (at for at, dtype in enumerate(frame.dtypes) if isinstance(dtype, pd.PeriodDtype)):
        frame.isetitem(at, _as_times(pd.Index(frame.iloc[:, at])).array)
    return frame


def named_by_position(source: TableSource, columns: Sequence[str]) -> TableSource:
    """An array that is as wide as a run's `columns` holds those, unless the run's have numbers for names."""
    if isinstance(source, str) or not source.columns.equals(pd.RangeIndex(len(columns))):
        return source
    return source if {*columns} <= {*map(str, source.columns)} else source.set_axis(columns, axis="columns")


def is_table(data: Any, columns: Sequence[str], by_index: bool) -> bool:
    """Whether it has named columns besides `columns`, or text, or, if `by_index`, an index of times."""
    if not (isinstance(data, (*_NAMED, Mapping)) or hasattr(data, "to_pandas")):
        return False
    if isinstance(frame := as_table(data, "the history"), str):
        return True
    if frame.shape[1] != len(columns) or any(dtype.kind not in "biuf" for dtype in frame.dtypes):
        return True
    has_times = isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex) or any(frame.index.names)
    is_known = _positions(named_by_position(frame, columns), columns) is not None
    return is_known and ((by_index and has_times) or frame.index.nlevels > 1)


def as_history(data: Any, columns: Sequence[str], in_memory: bool) -> np.ndarray:
    """`[steps, columns]`, by their names if it has those, or else in order.

    A run that was trained `in_memory` on an array takes another like that one.
    """
    frame = _as_frame(data, "the history")
    has_names = not frame.columns.equals(pd.RangeIndex(frame.shape[1]))
    found = _positions(frame, columns)
    if found is not None and (frame.shape[1] == len(columns) if has_names else in_memory):
        frame = frame.iloc[:, found]
    if frame.shape[1] != len(columns) or frame.empty:
        raise UsageError(
            f"the history has shape {frame.shape}; expected [steps, {len(columns)}], for {listed(columns)}"
        )
    try:
        return frame.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise UsageError(f"the history holds more than numbers: {error}") from error


def _as_frame(data: Any, name: str) -> pd.DataFrame:
    data = data.to_pandas() if hasattr(data, "to_pandas") else data  # Arrow, Polars or xarray
    if isinstance(data, pd.DataFrame | pd.Series):
        return pd.DataFrame(data)
    is_records = isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data)
    try:
        # pandas would fill up short rows, and so take series of several lengths for steps.
        values = data if is_records or isinstance(data, Mapping) else np.asanyarray(data)
        if isinstance(data, list | tuple) and not is_records and np.asarray(values).dtype.kind in "OU":
            values = list(data)  # Each column finds its own type.
        return pd.DataFrame(values)
    except (TypeError, ValueError) as error:
        is_many = isinstance(data, list | tuple | Mapping) or getattr(data, "ndim", 0) > 2
        advice = f", with as many steps in each column. {_MANY}" if is_many else ""
        raise UsageError(f"{name} is {described(data)}; expected {_FORMS}{advice}") from error


def _as_times(index: pd.Index) -> pd.Index:
    """The reader keeps an index that has a name or a type of times, and knows periods by their starts."""
    if isinstance(index, pd.MultiIndex):
        levels = [_as_times(index.get_level_values(level)) for level in range(index.nlevels)]
        return pd.MultiIndex.from_arrays(levels)
    if isinstance(index, pd.PeriodIndex):
        is_spelled = index.freqstr in ("M", "Q-DEC")  # As 2020-01 and 2020Q1, which a forecast keeps.
        return index if is_spelled else index.to_timestamp()
    if (
        index.name is None
        and index.dtype.kind == "O"
        and looks_like_dates(pd.Series(index[:100].astype(str)))
    ):
        return index.rename("time")
    return index


def _positions(frame: Any, columns: Sequence[str]) -> list[int] | None:
    places = {column_key(str(name)): at for at, name in enumerate(frame.columns)}
    keys = list(map(column_key, columns))
    return [places[key] for key in keys] if {*keys} <= places.keys() else None
