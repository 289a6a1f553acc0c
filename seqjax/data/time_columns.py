"""Finding the column of a table that holds its times, and reading it."""

import itertools
import logging

import pandas as pd

from seqjax.data import numbers
from seqjax.data.dates import format_of_digits, looks_like_dates, parse_dates
from seqjax.data.records import column_key
from seqjax.errors import UsageError, listed

# Names that leave no doubt.
SURE_NAMES = ("date", "datetime", "timestamp", "ds", "year")
NO_TIMES = "none"

_log = logging.getLogger(__name__)

_LIKELY_NAMES = ("time", "t", "step", "index", "period", "quarter", "month", "week", "day", "hour")
_PARTS = ("year", "month", "day", "hour")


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
    parts = [spellings[key] for key in itertools.takewhile(spellings.__contains__, _PARTS)]
    parts = parts if len(parts) > 1 else []
    for name in cells:
        if name not in parts and looks_like_dates(cells[name], date_format):
            return [name] if cells[name].is_unique else [name, *_clock_columns(cells)[:1]]
    if parts:
        return parts
    if date_format:
        raise UsageError(f"{file} has no column of times like --date_format={date_format}")
    # The last, since an index comes first.
    if found := [name for name in cells if cells.shape[1] > 1 and _counts_steps(name, cells[name])]:
        return found[-1:]
    first = cells.iloc[:, 0]
    if first.is_unique and first.str.contains(r"\d").all() and not numbers.are_mostly_numbers(first):
        _log.warning(
            f"{file}: {first.name!r} holds no times that seqjax can read, so the first row counts as the "
            "oldest. --date_format gives their spelling."
        )
    return []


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


def _clock_columns(cells: pd.DataFrame) -> list[str]:
    return [name for name in cells if cells[name].str.fullmatch(r"\d\d?(:\d\d)+( ?[AP]M)?").all()]


def _counts_steps(name: str, cells: pd.Series) -> bool:
    """Hours that come round again, or a stock index, are series like any other."""
    if column_key(name) not in _LIKELY_NAMES:
        return column_key(name) in SURE_NAMES
    values = pd.to_numeric(cells[cells != ""].str.replace(",", "."), errors="coerce")
    in_order = values.is_monotonic_increasing or values.is_monotonic_decreasing
    is_measured = not in_order and (values % 1 > 0).any()
    return cells.nunique() > 0.9 * len(cells) and not is_measured
