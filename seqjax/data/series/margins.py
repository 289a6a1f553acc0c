"""The rows at the top and the bottom of a table that are no observations."""

import re

import numpy as np
import pandas as pd

from seqjax.data.io.tables import place
from seqjax.data.series.dates import CLOCK, looks_like_dates
from seqjax.data.series.numbers import are_missing, are_mostly_numbers, to_numbers
from seqjax.errors import UsageError, shortened

_SUMMARY = r"(?i)(grand |sub)?(totals?|sum|mean|average|avg|median|min|max|summe|gesamt|totale|totaal)\b.*"
_MAX_ROWS = 30


def is_header(first: pd.Series, below: pd.DataFrame, file: str) -> bool:
    """A first row is data, unless it has a word above numbers or dates, or is pandas' 0, 1, 2."""
    names, has_digits = first[first != ""], below.apply(lambda cells: cells.str.contains(r"\d").any())
    if below.empty or (len(names) > 1 and names.tolist() == list(map(str, range(len(names))))):
        return True
    is_index = not first.iloc[0] and len(first) > 1 and looks_like_dates(below.iloc[:, 0])
    if is_index or (has_digits & ~are_missing(first) & ~_are_values(first)).any():
        return True
    if names.str.fullmatch(r"\d+").all() and names.is_unique and len(below) > 4:
        ours, theirs = to_numbers(names), below[names.index].apply(to_numbers)
        is_far = (ours - theirs.median()).abs() > 3 * (theirs.max() - theirs.min())
        is_rounder = ((theirs % 1 > 0).mean() > 0.8) & (len(names) > 1)
        if (is_far | is_rounder).all() or (len(names) > 2 and (ours.diff() == 1).iloc[1:].all()):
            raise UsageError(
                f"{place(file, first.name)}: {shortened(','.join(names))} may name the columns, or be their "
                "first values. Give --header or --noheader"
            )
    return not first.str.contains(r"\d").any()


def header_rows(cells: pd.DataFrame) -> int:
    """How many first rows go on with the header, as units or tickers do: they have words and no value."""
    head = cells.head(_MAX_ROWS)
    first = next((index for index in range(len(head)) if _are_values(head.iloc[index]).any()), 0)
    numeric = (column for _, column in head.items() if are_mostly_numbers(column.iloc[first:]))
    return first if cells.shape[1] > 1 and any(not are_missing(each[:first]).all() for each in numeric) else 0


def footer_rows(cells: pd.DataFrame) -> int:
    """How many last rows are totals, or notes with no value. A label that rows above have too is data."""
    for count in range(min(_MAX_ROWS, len(cells) - 1) if cells.shape[1] > 1 else 0):
        row = cells.iloc[-1 - count]
        for name, label in row[row != ""].head(1).items():
            is_note = not (_are_values(row).any() or are_missing(row).all())
            if not (is_note or re.fullmatch(_SUMMARY, label)) or (cells[name] == label).sum() > 1:
                return count
    return 0


def check_no_total(cells: pd.DataFrame, file: str, decimal: str | None) -> None:
    """With no times to give it away, a total under any label would pass for an observation."""
    advice = "Delete that row, or give --time_column=none if it is an observation"
    if (found := cells.iloc[:, 0].str.fullmatch(r"(?i).*\b(sub)?total\b.*")).any() and found.mean() < 0.4:
        line = found.idxmax()
        raise UsageError(f"{place(file, line)}: {shortened(cells.iloc[:, 0][line])} is a total. {advice}")
    for name in filter(lambda name: are_mostly_numbers(cells[name]), cells):
        above, (last,) = np.split(np.nan_to_num(to_numbers(cells[name], decimal)), [-1])
        if np.count_nonzero(above) > 4 and above.min() >= 0 and np.isclose(above.sum(), last, rtol=1e-4):
            raise UsageError(
                f"{place(file, cells.index[-1])}: {name!r} is the sum of the rows above it. {advice}"
            )


def _are_values(cells: pd.Series) -> pd.Series:
    """Numbers, dates and clock times."""
    found = to_numbers(cells).notna() | cells.str.fullmatch(CLOCK)
    others = cells.where(~found & cells.str.contains(r"\d"), "")
    return found | others.map(lambda cell: bool(cell) and looks_like_dates(pd.Series([cell]))).astype(bool)
