"""A table of time series, put in order on regular steps."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from seqjax.data.io.records import column_key
from seqjax.data.io.tables import Table, open_table
from seqjax.data.series import numbers, time_columns
from seqjax.data.series.dates import looks_like_dates, on_the_clock
from seqjax.data.series.time_columns import CLOCK, NO_TIMES, SURE_NAMES
from seqjax.data.series.timeline import Timeline, fit_timeline
from seqjax.data.series.units import Unit
from seqjax.errors import UsageError, listed, shortened
from seqjax.settings import Section, Settings, setting

MAX_CELLS = 50_000_000

_log = logging.getLogger(__name__)

_INDEX = "time"  # for a first column without a name, as pandas and R save their index
_UNNAMED = re.compile(r"(Unnamed: 0(\.\d+)?)?")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimeFormat(Settings):
    time_column: str | None = setting(
        None,
        f"A series' column of dates or step numbers; several, as in Date,Time; or {NO_TIMES}. "
        "Default: the first that holds dates, or one with a name such as year or step.",
        defines_result=False,
        section=Section.FILES,
    )
    date_format: str | None = setting(
        None,
        "The strptime format of a series' dates, as in %d/%m/%Y. Default: inferred from the file.",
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
    times: pd.Series | None = None  # each row's

    def column(self, name: str, flag: str = "") -> str:
        """As this file spells it."""
        found = [column for column in self.cells if column_key(column) == column_key(name)]
        if not found:
            is_time = column_key(name) == column_key(self.time_column or "")
            cause = f"holds its times in {name!r}" if is_time else f"has no column {name!r}"
            advice = f". Check --{flag}" if flag else ""
            raise UsageError(f"{self.name} {cause}; its series are {listed(self.cells)}{advice}")
        return found[0]

    def rows(self, first: int, stop: int) -> "Series":
        cells, positions = self.cells.iloc[first:stop], self.positions[first:stop] - self.positions[first]
        times = None if self.times is None else self.times.iloc[first:stop]
        timeline = dataclasses.replace(self.timeline, last=len(cells) if times is None else times.iloc[-1])
        return dataclasses.replace(self, cells=cells, positions=positions, timeline=timeline, times=times)

    def head(self, rows: int) -> "Series":
        return self.rows(0, rows)

    def continues(self, earlier: "Series") -> bool:
        """Whether its first time is the step after that one's last."""
        if (
            self.times is None
            or earlier.times is None
            or not self.timeline.unit.matches(earlier.timeline.unit)
        ):
            return False
        return [self.times.iloc[0]] == earlier.timeline.times(np.array([1]))

    def instants(self) -> np.ndarray:
        """Each row's time as a number, by which the rows of two files can be paired. NaN without times."""
        if self.times is None:
            return np.full(len(self.cells), np.nan)
        if not self.timeline.date_format:
            return self.times.to_numpy(float)
        return self.times.to_numpy("datetime64[us]").astype(float)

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
    usual_decimal: str | None = None,
    usual_unit: Unit | None = None,
    earlier: Series | None = None,
    skips: bool = True,
) -> Series:
    """`columns` are names that its header is likely to hold.

    `trained_on`, what is `usual` and the `earlier` file serve where the flags and the file leave a doubt.
    `skips` is as in `Unit`.
    """
    trained_on = trained_on or TimeFormat()
    known = [*columns, *filter(None, [times.time_column, trained_on.time_column])]
    names = [*(name for name in known if not name.isdecimal()), "time", *SURE_NAMES]
    table = open_table(path, names, encoding=encoding, header=header is not False, surely_columns=True)
    if header is None and table.has_header:
        _take_back_header(table)
    cells = _read_cells(table)
    usual = trained_on.time_column if table.has_header or trained_on.time_column == NO_TIMES else None
    filled = (cells != "").any(axis=1)
    parts = time_columns.find_time_columns(
        cells[filled], table.name, times.time_column, usual, times.date_format
    )
    if _index_position(table) is not None and parts != [_INDEX] and cells.shape[1] > 1:
        cells = cells.drop(columns=_INDEX)
    separator = table.separator if len(table.columns) > 1 else ""
    decimal = decimal or numbers.decimal_mark(cells.drop(columns=parts), table.name, usual_decimal, separator)
    time = ",".join(parts)
    order = f"times are in {time!r}" if time else "each row is a step"
    _log.info("%s is read as %s; %s.", table.name, table.describe(), order)
    if not time:
        return Series(table.name, cells, np.arange(len(cells)), Timeline(len(cells)), None, decimal)

    cells = cells[filled]
    time_texts = time_columns.joined(cells[parts])
    given = time_columns.with_clock(times.date_format, cells[parts])
    stamps, date_format = time_columns.parse_times(
        time_texts, table.name, given, trained_on.date_format, decimal
    )
    if (repeated := stamps.duplicated()).any():
        line = repeated.idxmax()
        raise UsageError(
            f"{table.name}, line {line}: the time stamp {shortened(time_texts[line])} is repeated from line "
            f"{(stamps == stamps[line]).idxmax()}. Each time needs one row, with a column for each series. "
            f"If the clocks went back, write offsets such as +01:00, or give --time_column={NO_TIMES}"
        )
    if not stamps.is_monotonic_increasing:
        _log.info("%s: the rows are sorted by time, oldest first.", table.name)
    stamps = stamps.sort_values()
    if earlier and earlier.time_column and (timeline := earlier.timeline.continued_by(stamps)):
        positions = np.arange(len(stamps))
    else:
        clock = on_the_clock(stamps, time_texts[stamps.index]) if date_format else stamps
        timeline, positions = fit_timeline(stamps, clock, date_format, table.name, usual_unit, skips)
    cells = cells.loc[stamps.index].drop(columns=parts)
    return Series(table.name, cells, positions, timeline, time, decimal, stamps)


def _take_back_header(table: Table) -> None:
    """A first row is data, unless it has a word above numbers or dates, or is pandas' 0, 1, 2."""
    positions, below = [str(index) for index in range(len(table.columns))], table.preview()
    names = [name for name in table.columns if name]
    if len(names) > 1 and names == positions[: len(names)]:
        return
    for index, name in enumerate(table.columns):
        has_digits = any(re.search(r"\d", str(row[index])) for row in below)
        cell = pd.Series([name], dtype=object)
        is_time = re.fullmatch(CLOCK, name) or looks_like_dates(cell)
        is_value = is_time or numbers.are_missing(cell).all() or numbers.are_mostly_numbers(cell)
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


def _index_position(table: Table) -> int | None:
    """Each time pandas saves a table, it puts another index in front. The oldest may hold the times."""
    count = len(list(itertools.takewhile(_UNNAMED.fullmatch, table.columns)))
    return count - 1 if count and not table.has(_INDEX) else None


def _read_cells(table: Table) -> pd.DataFrame:
    """Rows of empty cells are kept, except at the ends: with no times, they are steps that are missing."""
    names = {table.position(name): name for name in table.columns if not _UNNAMED.fullmatch(name)}
    if (index := _index_position(table)) is not None:
        names = {index: _INDEX} | names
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
