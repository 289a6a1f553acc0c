"""Finding the column of a table that holds its times, and reading it."""

import itertools
import logging
import re

import pandas as pd

from seqjax.data.io.records import column_key
from seqjax.data.series import numbers
from seqjax.data.series.dates import format_of_digits, looks_like_dates, parse_dates
from seqjax.errors import UsageError, listed

# Names that leave no doubt.
SURE_NAMES = ("date", "datetime", "timestamp", "ds", "year")
NO_TIMES = "none"
CLOCK = r"\d\d?(:\d\d)+( ?[AP]M)?"

_log = logging.getLogger(__name__)

_LIKELY_NAMES = ("time", "t", "step", "index", "period", "quarter", "month", "week", "day", "hour")
# Columns that may follow a year, each with what stands before it in a time's spelling.
_NESTED_PARTS = {"month": "-", "day": "-", "hour": " ", "minute": ":", "second": ":"}
_SINGLE_PARTS = {"doy": " day ", "dayofyear": " day ", "week": "-W", "quarter": "-Q"}


def find_time_columns(
    cells: pd.DataFrame, file: str, given: str | None, usual: str | None, date_format: str | None
) -> list[str]:
    """One column, several that spell a time together, or none. `usual` is tried if none is `given`."""
    spellings = {column_key(name): name for name in cells}
    if wanted := given or usual:
        keys = [
            column_key(name) for name in ([wanted] if column_key(wanted) in spellings else wanted.split(","))
        ]
        if set(keys) <= spellings.keys():
            return [spellings[key] for key in keys]
        if keys == [NO_TIMES]:
            return []
        if given:
            raise UsageError(
                f"{file} has no column {given!r}; its columns are {listed(cells)}. Check --time_column"
            )
    parts, clock = _calendar_columns(cells), _clock_columns(cells)[:1]
    for name in (name for name in cells if name not in parts):
        columns = [name] if cells[name].is_unique else list(dict.fromkeys([name, *clock]))
        if looks_like_dates(cells[name], date_format) or (
            date_format and looks_like_dates(joined(cells[columns]), date_format)
        ):
            return columns
    if parts:
        return parts
    if date_format:
        raise UsageError(f"{file} has no column of times like --date_format={date_format}")
    if found := [name for name in cells if cells.shape[1] > 1 and _counts_steps(name, cells[name])]:
        # The last, since an index comes first.
        return ([name for name in found if _is_in_order(_values(cells[name]))] or found)[-1:]
    first = cells.iloc[:, 0]
    if first.is_unique and first.str.contains(r"\d").all() and not numbers.are_mostly_numbers(first):
        _log.warning(
            f"{file}: {first.name!r} holds no times that seqjax can read, so the first row counts as the "
            "oldest. --date_format gives their format."
        )
    return []


def joined(columns: pd.DataFrame) -> pd.Series:
    """The times that these columns spell together."""
    first, *others = columns
    time_texts = columns[first]
    marks = _NESTED_PARTS | _SINGLE_PARTS if column_key(first) == "year" else {}
    for name in others:
        mark, cells = marks.get(column_key(name), " "), columns[name]
        if marks:
            cells = cells.str.lstrip("QW").str.zfill(1 if mark == "-Q" else 2)
        time_texts = time_texts + mark + cells
    return time_texts.rename(",".join(columns))


def with_clock(date_format: str | None, columns: pd.DataFrame) -> str | None:
    """A format of the date alone is completed for a column of clock times."""
    clock = columns.iloc[0, -1]
    found = re.fullmatch(CLOCK, clock) if columns.shape[1] > 1 else None
    if not date_format or not found or re.search("%[HI]", date_format):
        return date_format
    hours, half = ("%I", re.sub("[AP]M", "%p", found[2])) if found[2] else ("%H", "")
    return f"{date_format} {hours}:%M{':%S' * (clock.count(':') > 1)}{half}"


def parse_times(
    cells: pd.Series, file: str, given: str | None, usual: str | None, decimal: str | None
) -> tuple[pd.Series, str | None]:
    """Dates and their format, which is `given` or `usual` if it can be; or else step numbers."""
    if (missing := numbers.are_missing(cells)).any():
        raise UsageError(f"{file}, line {missing.idxmax()}: the row has no time in {cells.name!r}")
    if given or not numbers.are_mostly_numbers(cells):
        return parse_dates(cells, file, given, usual)
    if form := (usual if usual and looks_like_dates(cells, usual) else format_of_digits(cells)):
        return parse_dates(cells, file, form, usual)
    return pd.Series(numbers.parse_numbers(cells, decimal, file, str(cells.name)), cells.index), None


def _calendar_columns(cells: pd.DataFrame) -> list[str]:
    """A year and its parts. A column that holds a year itself, as in 2010-01, is no part."""
    names = {column_key(name): name for name in cells}
    if "year" not in names:
        return []
    known = names.keys() & (_NESTED_PARTS | _SINGLE_PARTS).keys()
    present = {key for key in known if not cells[names[key]].str.contains(r"\d{4}").any()}
    keys = list(itertools.takewhile(present.__contains__, _NESTED_PARTS))
    if not keys and not cells[names["year"]].is_unique:
        keys = [key for key in _SINGLE_PARTS if key in present][:1]
    return [names[key] for key in ("year", *keys)] if keys else []


def _clock_columns(cells: pd.DataFrame) -> list[str]:
    # The first row rules out most columns, which saves a pass over the whole table.
    likely = [name for name, cell in cells.iloc[0].items() if re.fullmatch(CLOCK, cell)]
    clocks = [str(name) for name in likely if cells[name].str.fullmatch(CLOCK).all()]
    return clocks or [name for name in cells if column_key(name) == "hour"]


def _counts_steps(name: str, cells: pd.Series) -> bool:
    """Hours that come round again, or a stock index, are series like any other."""
    if column_key(name) not in _LIKELY_NAMES:
        return column_key(name) in SURE_NAMES
    values = _values(cells)
    is_even = values.sort_values().diff().round(9).value_counts(normalize=True).max() > 0.8
    return cells.nunique() > 0.9 * len(cells) and (values.empty or _is_in_order(values) or is_even)


def _values(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells.str.replace(",", "."), errors="coerce").dropna()


def _is_in_order(values: pd.Series) -> bool:
    """But for a few rows."""
    return not 0.1 < (values.diff().dropna() > 0).mean() < 0.9
