"""A table of time series, put in order on regular steps."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from seqjax.data import numbers
from seqjax.data.dates import looks_like_dates, parse_dates
from seqjax.data.records import column_key
from seqjax.data.tables import Table, open_table
from seqjax.data.timeline import Timeline
from seqjax.errors import UsageError, listed, shortened
from seqjax.settings import Settings, setting

MAX_CELLS = 50_000_000

_log = logging.getLogger(__name__)

_TIME_NAMES = (
    *("date", "datetime", "time", "timestamp", "ds", "t", "step", "index", "period"),
    *("year", "quarter", "month", "week", "day", "hour"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimeFormat(Settings):
    time_column: str | None = setting(
        None,
        "A series' column of dates or step numbers. Default: the first that holds dates, if any does.",
        defines_result=False,
    )
    date_format: str | None = setting(
        None,
        "How a series spells its dates, as in %d/%m/%Y. Default: seen from the file.",
        defines_result=False,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    name: str
    cells: pd.DataFrame  # text, oldest row first, indexed by line; without the times
    positions: np.ndarray  # each row's step, from 0
    timeline: Timeline
    time_column: str | None
    decimal: str | None

    def column(self, name: str, flag: str = "") -> str:
        """As this file spells it."""
        found = [column for column in self.cells if column_key(column) == column_key(name)]
        if not found:
            is_time = column_key(name) == column_key(self.time_column or "")
            cause = f"holds its times in {name!r}" if is_time else f"has no column {name!r}"
            advice = f". Check --{flag}" if flag else ""
            raise UsageError(f"{self.name} {cause}; its series are {listed(self.cells)}{advice}")
        return found[0]

    def holds_numbers(self, name: str) -> bool:
        return numbers.are_mostly_numbers(self.cells[self.column(name)])

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """`[steps, columns]`, with NaN for what is missing."""
        values = np.full((self.positions[-1] + 1, len(names)), np.nan)
        for index, name in enumerate(map(self.column, names)):
            values[self.positions, index] = numbers.parse_numbers(
                self.cells[name], self.decimal, self.name, name
            )
        return values

    def texts(self, name: str) -> np.ndarray:
        """`[steps]`, with "" for what is missing."""
        values, cells = np.full(self.positions[-1] + 1, "", object), self.cells[self.column(name)]
        values[self.positions] = cells.mask(numbers.are_missing(cells), "")
        return values


def read_series(
    path: str,
    times: TimeFormat,
    *,
    trained_on: TimeFormat | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
    header: bool | None = None,
    decimal: str | None = None,
) -> Series:
    """`columns` are names that its header is likely to hold. `trained_on` is tried where `times` is open."""
    trained_on = trained_on or TimeFormat()
    known = [*columns, *filter(None, [times.time_column, trained_on.time_column])]
    names = [*(name for name in known if not name.isdecimal()), *_TIME_NAMES[:4]]
    table = open_table(path, names, encoding=encoding, header=header is not False, surely_columns=True)
    if header is None and table.has_header:
        _take_back_header(table)
    cells = _read_cells(table)
    decimal = decimal or numbers.decimal_mark(cells)
    time = _time_column(table, cells, times.time_column, trained_on.time_column)
    _log.info("%s is read as %s%s.", table.name, table.describe(), f"; times are in {time!r}" if time else "")
    if time is None:
        return Series(table.name, cells, np.arange(len(cells)), Timeline(len(cells)), None, decimal)

    cells = cells[(cells != "").any(axis=1)]
    stamps, date_format = _parse_times(cells[time], table.name, time, times, trained_on, decimal)
    if (repeated := stamps.duplicated()).any():
        line = repeated.idxmax()
        raise UsageError(
            f"{table.name}, line {line}: the time stamp {shortened(cells[time][line])} is repeated from line "
            f"{(stamps == stamps[line]).idxmax()}. Each time needs one row, with a column for each series"
        )
    if not stamps.is_monotonic_increasing:
        _log.info("%s: the rows are sorted by time, oldest first.", table.name)
    stamps = stamps.sort_values()
    timeline, positions = Timeline.fit(stamps, date_format, table.name)
    return Series(table.name, cells.loc[stamps.index].drop(columns=time), positions, timeline, time, decimal)


def _take_back_header(table: Table) -> None:
    """A first row is data, unless it has a word above numbers or dates, or is pandas' 0, 1, 2."""
    positions, below = [str(index) for index in range(len(table.columns))], table.preview()
    names = [name for name in table.columns if name]
    if len(names) > 1 and names == positions[: len(names)]:
        return
    for index, name in enumerate(table.columns):
        has_digits = any(re.search(r"\d", str(row[index])) for row in below)
        cell = pd.Series([name], dtype=object)
        is_value = (
            numbers.are_missing(cell).all() or numbers.are_mostly_numbers(cell) or looks_like_dates(cell)
        )
        if not below or (has_digits and not is_value):
            return
    if not any(re.search(r"\d", name) for name in names):
        return
    if table.separator == "," and len(names) == 2 and table.skipped["above_header"] and names[1].isdecimal():
        raise UsageError(
            f"{table.name} may be one column with decimal commas, or two. "
            "Write decimal points, or name both columns"
        )
    table.records = itertools.chain([(table.skipped.total() + 1, table.columns)], table.records)
    table.columns, table.has_header = positions, False


def _read_cells(table: Table) -> pd.DataFrame:
    """Rows of empty cells are kept, except at the ends: with no times, they are steps that are missing."""
    names = {table.position(name): name for name in table.columns if name}
    if table.columns[:1] == [""] and not table.has("time"):  # As pandas saves its index.
        names = {0: "time"} | names
    parts, count = [], 0
    for frame in table.frames([], list(names), blank_rows=True):
        parts.append(frame.set_axis(list(names.values()), axis="columns"))
        if (count := count + frame.size) > MAX_CELLS:
            raise UsageError(f"{table.name} has more than the limit of {MAX_CELLS:,} cells")
    cells = pd.concat(parts) if parts else pd.DataFrame()
    if not len(filled := np.flatnonzero((cells != "").any(axis=1))):
        raise UsageError(f"{table.name} has no rows")
    is_double_spaced = len(filled) > 2 and (np.diff(filled) == 2).all()
    return cells.iloc[filled[0] : filled[-1] + 1 : 1 + is_double_spaced]


def _time_column(table: Table, cells: pd.DataFrame, given: str | None, usual: str | None) -> str | None:
    spellings = {column_key(name): name for name in cells}
    if given:
        return spellings.get(column_key(given)) or table.columns[table.position(given, "time_column")]
    if usual and table.has_header and column_key(usual) in spellings:
        return spellings[column_key(usual)]
    named = [name for name in cells if column_key(name) in _TIME_NAMES and cells.shape[1] > 1]
    for name in cells:
        if not numbers.are_mostly_numbers(cells[name]) and looks_like_dates(cells[name]):
            return name
    # A column of hours or months that come round again is a series like any other.
    return next((name for name in named if cells[name].nunique() > 0.9 * len(cells)), None)


def _parse_times(
    cells: pd.Series, file: str, column: str, times: TimeFormat, trained_on: TimeFormat, decimal: str | None
) -> tuple[pd.Series, str | None]:
    if (missing := numbers.are_missing(cells)).any():
        raise UsageError(f"{file}, line {missing.idxmax()}: the row has no time in {column!r}")
    is_compact_date = cells.str.fullmatch(r"(1[6-9]|2[01])\d\d(0[1-9]|1[0-2])([0-3]\d)?").all()
    if times.date_format or is_compact_date or not numbers.are_mostly_numbers(cells):
        compact = "%Y%m" if is_compact_date and len(cells.iloc[0]) == 6 else None
        return parse_dates(cells, file, times.date_format or compact, trained_on.date_format)
    return pd.Series(numbers.parse_numbers(cells, decimal, file, column), cells.index), None
