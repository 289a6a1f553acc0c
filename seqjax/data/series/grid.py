"""A table's observations as a grid of text, without its headings, totals and notes."""

import itertools
import logging
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from seqjax.data.io.bulk import read_in_bulk
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.io.tables import Table, TableSource, open_table, place
from seqjax.data.series.dates import CLOCK, looks_like_dates
from seqjax.data.series.numbers import are_missing, are_mostly_numbers, to_numbers
from seqjax.data.series.schema import Schema
from seqjax.errors import UsageError, shortened

MAX_CELLS = 50_000_000

_log = logging.getLogger(__name__)

_INDEX = "time"  # for a first column without a name, as pandas and R save their index
_UNNAMED = re.compile(r"(Unnamed: 0(\.\d+)?)?")
_SUMMARY = r"(?i)(grand |sub)?(totals?|sum|mean|average|avg|median|min|max|summe|gesamt|totale|totaal)\b.*"
_MAX_ROWS = 30


def read_grid(
    source: TableSource, layout: TableFormat, likely: Sequence[str], usual: Schema
) -> tuple[Table, pd.DataFrame, list[str]]:
    """The table, its cells by line, and any index column. `likely` names help to find its header."""
    has_header = layout.header is not False
    table = open_table(source, likely, encoding=layout.encoding, header=has_header, surely_columns=True)
    if layout.header is None and table.has_header:
        _settle_header(table, usual)
    names = {at: name for at, name in enumerate(table.columns) if not _UNNAMED.fullmatch(name)}
    # Each time pandas saves a table, it puts another index in front. The oldest may hold the times.
    unnamed = 0 if table.has(_INDEX) else len(list(itertools.takewhile(_UNNAMED.fullmatch, table.columns)))
    names = {unnamed - 1: _INDEX} | names if unnamed else names
    cells, labels = _read_cells(table, source, layout.encoding, list(names)), pd.Series([*names.values()])

    top, bottom = _header_rows(cells) * table.has_header, len(cells) - _footer_rows(cells)
    if lines := ", ".join(map(str, [*cells.index[:top], *cells.index[bottom:]])):
        _log.info("%s: lines of headings, totals or notes: %s.", table.name, lines)
    if top:  # A further row tells like names apart, as tickers do, or names the index and nothing else.
        labels = labels.mask(labels.duplicated(keep=False), labels + " " + cells.iloc[0].to_numpy(object))
        first, *others = cells.iloc[top - 1]
        labels[0] = first if first and not any(others) else labels[0]
    if len(twice := labels[labels.map(column_key).duplicated()]):
        raise UsageError(f"{table.name} has several columns named {twice.iloc[0]!r}. Rename all but one")
    index = [labels[0]] if unnamed and len(labels) > 1 else []
    return table, cells.iloc[top:bottom].set_axis(labels, axis="columns"), index


def check_no_total(cells: pd.DataFrame, file: str, decimal: str | None) -> None:
    """With no times to give it away, a total under any label would pass for an observation."""
    advice = "Delete that row, or give --time_column=none if it is an observation"
    if (found := cells.iloc[:, 0].str.fullmatch(r"(?i).*\b(sub)?total\b.*")).any() and found.mean() < 0.4:
        line = found.idxmax()
        raise UsageError(f"{place(file, line)}: {shortened(cells.iloc[:, 0][line])} is a total. {advice}")
    for name in filter(lambda name: are_mostly_numbers(cells[name]), cells):
        values = np.nan_to_num(to_numbers(cells[name], decimal))
        for row in range(max(0, len(values) - 3), len(values)):  # A mean may follow it.
            above = values[:row]
            is_large = np.count_nonzero(above) > 4 and abs(values[row]) > np.abs(above).max()
            is_doubling = is_large and np.isclose(2 * above[-1], values[row])
            if is_large and not is_doubling and np.isclose(above.sum(), values[row], rtol=1e-4):
                raise UsageError(
                    f"{place(file, cells.index[row])}: {name!r} is the sum of the rows above it. {advice}"
                )


def _read_cells(table: Table, source: TableSource, encoding: str, positions: list[int]) -> pd.DataFrame:
    """Rows of empty cells are kept, except at the ends: with no times, they are steps that are missing."""
    parts, count, bulk = [], 0, read_in_bulk(table, source, encoding)
    for frame in table.frames([], positions, blank_rows=True) if bulk is None else [bulk.iloc[:, positions]]:
        parts.append(frame.astype("string[pyarrow]"))
        if (count := count + frame.size) > MAX_CELLS:
            raise UsageError(f"{table.name} has more than the limit of {MAX_CELLS:,} cells")
    cells = pd.concat(parts) if parts else pd.DataFrame()
    if not len(filled := np.flatnonzero((cells != "").any(axis=1))):
        raise UsageError(f"{table.name} has no rows")
    is_double_spaced = len(filled) > 2 and (np.diff(filled) == 2).all()
    return cells.iloc[filled[0] : filled[-1] + 1 : 1 + is_double_spaced]


def _settle_header(table: Table, usual: Schema) -> None:
    """A first row that is data is put back."""
    line, width = table.skipped.total() + 1, len(table.columns)
    first = pd.Series(table.columns, name=line, dtype=object)
    below = pd.DataFrame([row[:width] for row in table.preview()], columns=first.index, dtype=object)
    if usual.header and {*usual.columns} <= {*table.columns}:
        return
    # A run whose file had no header takes a row of numbers for data.
    by_position = usual.header is None and any(map(str.isdecimal, {*usual.columns} - {*table.columns}))
    is_data = (usual.header is False or by_position) and first.str.fullmatch(r"[\d.]*").all()
    if is_data or not _is_header(first, below.map(str.strip), table.name):
        if table.separator == "," and width == 2 and table.skipped["above_header"] and first[1].isdecimal():
            raise UsageError(
                f"{table.name} may be one column with decimal commas, or two. "
                "Write decimal points, or name both columns"
            )
        table.records = itertools.chain([(line, table.columns)], table.records)
        table.columns, table.has_header = list(map(str, range(width))), False


def _is_header(first: pd.Series, below: pd.DataFrame, file: str) -> bool:
    """A first row is data, unless it has a word above numbers or dates, or is pandas' 0, 1, 2."""
    names, has_digits = first[first != ""], below.apply(lambda cells: cells.str.contains(r"\d").any())
    if below.empty or (
        len(first) > 1
        and names.tolist() == list(map(str, range(len(names))))
        and (len(names) > 1 or not first.iloc[0])
    ):
        return True
    is_corner = re.fullmatch(r"\d?", first.iloc[0]) and len(first) > 1  # above an index of dates
    is_index = is_corner and looks_like_dates(below.iloc[:, 0])
    if is_index or (has_digits & ~are_missing(first) & ~_are_values(first)).any():
        return True
    if (ours := to_numbers(names)).notna().all() and names.is_unique and len(below) > 4:
        theirs, are_whole = below[names.index].apply(to_numbers), names.str.isdecimal().all()
        is_far = (ours - theirs.median()).abs() > 3 * (theirs.max() - theirs.min())
        is_rounder = len(names) > 1 and ((theirs % 1 > 0).mean() > 0.8).all()
        fewest = 2 if ours.max() < theirs.min(axis=None) / 2 else 3
        counts_up = len(names) >= fewest and (ours.diff() == 1).iloc[1:].all()
        if (is_far.any() or is_rounder or counts_up) if are_whole else is_far.sum() > max(1, len(names) / 2):
            raise UsageError(
                f"{place(file, first.name)}: {shortened(','.join(names))} may name the columns, or be their "
                "first values. Give --header or --noheader"
            )
    return not first.str.contains(r"\d").any()


def _header_rows(cells: pd.DataFrame) -> int:
    """How many first rows go on with the header, as units or tickers do: they have words and no value."""
    head = cells.head(_MAX_ROWS)
    first = next((index for index in range(len(head)) if _are_values(head.iloc[index]).any()), 0)
    numeric = (column for _, column in head.items() if are_mostly_numbers(column.iloc[first:]))
    return first if cells.shape[1] > 1 and any(not are_missing(each[:first]).all() for each in numeric) else 0


def _footer_rows(cells: pd.DataFrame) -> int:
    """How many last rows are totals, or notes with no value. A label that rows above have too is data."""
    for count in range(min(_MAX_ROWS, len(cells) - 1) if cells.shape[1] > 1 else 0):
        row = cells.iloc[-1 - count]
        for name, label in row[row != ""].head(1).items():
            is_note = not (_are_values(row).any() or are_missing(row).all())
            is_summary = re.fullmatch(_SUMMARY, label) and not any(
                looks_like_dates(row[[at]]) for at in row.index
            )
            if not (is_note or is_summary) or (cells[name] == label).sum() > 1:
                return count
    return 0


def _are_values(cells: pd.Series) -> pd.Series:
    """Numbers, dates and clock times."""
    found = to_numbers(cells).notna() | cells.str.fullmatch(CLOCK)
    others = cells.where(~found & cells.str.contains(r"\d"), "")
    return found | others.map(lambda cell: bool(cell) and looks_like_dates(pd.Series([cell]))).astype(bool)
