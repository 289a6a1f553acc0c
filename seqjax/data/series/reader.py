"""A table of time series, each put in order on regular steps."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd

from seqjax.data.io.bulk import read_in_bulk
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.io.tables import Table, TableSource, open_table, place
from seqjax.data.series import margins
from seqjax.data.series.numbers import are_missing, parse_numbers
from seqjax.data.series.schema import NONE, SURE_NAMES, Schema, TimeFormat, find_columns, infer_schema, joined
from seqjax.data.series.stamps import Stamps, parse_stamps
from seqjax.data.series.timeline import Timeline, fit_steps, series_off_steps
from seqjax.errors import UsageError, listed, shortened

MAX_CELLS = 50_000_000

_log = logging.getLogger(__name__)

_INDEX = "time"  # for a first column without a name, as pandas and R save their index
_UNNAMED = re.compile(r"(Unnamed: 0(\.\d+)?)?")


@dataclasses.dataclass(frozen=True, eq=False)
class SeriesTable:
    """Series end to end, each oldest row first. A table without ids is one series, whose id is ()."""

    name: str
    schema: Schema
    cells: pd.DataFrame  # text, indexed by line; without the ids and the times
    ids: list[tuple[str, ...]]
    starts: np.ndarray  # each series' first row, and then the number of rows
    positions: np.ndarray  # each row's step in its series, from 0
    times: Stamps  # without a column of them, each series' rows count from 1
    has_times: bool
    parsed: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # a cache of `numbers`

    def column(self, name: str, flag: str = "") -> str:
        """As this file spells it."""
        if not (found := [column for column in self.cells if column_key(column) == column_key(name)]):
            advice = f". Check --{flag}" if flag else ""
            raise UsageError(
                f"{self.name} has no column {name!r}; its series are {listed(self.cells)}{advice}"
            )
        return found[0]

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """`[rows, columns]`, with NaN for what is missing."""
        for name in (name for name in names if name not in self.parsed):
            self.parsed[name] = parse_numbers(
                self.cells[self.column(name)], self.schema.decimal, self.name, name
            )
        return np.column_stack([self.parsed[name] for name in names])

    def texts(self, name: str) -> np.ndarray:
        """`[rows]`, with "" for what is missing."""
        cells = self.cells[self.column(name)]
        return cells.mask(are_missing(cells), "").to_numpy(object)

    def timeline(self, row: int) -> Timeline:
        assert self.schema.unit
        return Timeline(self.schema.unit.pattern, self.times.rows([row]))

    def take(self, kept: np.ndarray) -> Self:
        """The rows that this mask marks. A series that has none is left out."""
        counts = np.add.reduceat(kept, self.starts[:-1], dtype=int)
        starts, positions = np.append(0, counts[counts > 0].cumsum()), self.positions[kept]
        positions -= np.repeat(positions[starts[:-1]], np.diff(starts))
        parsed = {name: values[kept] for name, values in self.parsed.items()}
        ids, times = list(itertools.compress(self.ids, counts)), self.times.rows(kept)
        return dataclasses.replace(
            self,
            cells=self.cells[kept],
            ids=ids,
            starts=starts,
            positions=positions,
            times=times,
            parsed=parsed,
        )


def read_series(source: TableSource, layout: TableFormat, flags: TimeFormat, usual: Schema) -> SeriesTable:
    """The flags win over the file, and the file over what is `usual`."""
    named = [*usual.columns, flags.time_column, usual.time_column, flags.id_column or usual.id_column]
    names = [*(name for name in named if name and not name.isdecimal()), "time", *SURE_NAMES]
    table = open_table(
        source, names, encoding=layout.encoding, header=layout.header is not False, surely_columns=True
    )
    if layout.header is None and table.has_header:
        _settle_header(table, usual)
    cells, file = _read_cells(table, read_in_bulk(table, source, layout.encoding)), table.name
    filled = cells[(cells != "").any(axis=1)]
    separator = table.separator if len(table.columns) > 1 else ""
    schema = infer_schema(filled, file, flags, layout.decimal, separator, usual)
    id_names, time_names = (find_columns(cells, each) for each in (schema.id_column, schema.time_column))
    if not (time_names or id_names or schema.time_column):
        margins.check_no_total(cells, file, schema.decimal)

    cells = filled if id_names or time_names else cells
    ids, series = _series_of_rows(cells[id_names], file)
    starts = np.append(0, np.bincount(series).cumsum())
    if time_names:
        texts = joined(cells[time_names], schema.date_format)
        times = parse_stamps(texts, schema.date_format, schema.decimal, file)
        order = np.lexsort([times.instants, series])
        times = times.rows(order)
        _check_distinct(texts.iloc[order], times, starts, file)
    else:
        order, steps = series.argsort(stable=True), 1 + np.arange(len(cells))
        times = Stamps(*[steps - np.repeat(starts[:-1], np.diff(starts))] * 2)
    unit, positions = fit_steps(times, starts, file, usual.unit if time_names else None, usual.skips)
    for index in series_off_steps(times, starts, unit) if id_names else ():
        raise UsageError(
            f"{file}: the series {', '.join(ids[index])!r} has other steps than {unit}, which others have. "
            "Resample it, or train a model for each kind"
        )
    schema = dataclasses.replace(schema, header=table.has_header or table.format != "table", unit=unit)
    facts = [f"{len(ids):,} series by {listed(id_names)}"] * bool(id_names)
    spelling = f" as {schema.date_format}" * bool(schema.date_format)
    facts += [f"times in {listed(time_names)}{spelling}, {unit} apart" if time_names else "a step a row"]
    facts += [f"decimal mark {schema.decimal!r}"] * bool(schema.decimal)
    _log.info("%s is read as %s: %s.", file, table.describe(), "; ".join(facts))
    index = [_INDEX] * (_index_position(table) is not None and cells.shape[1] > 1)
    cells = cells.iloc[order].drop(columns=[*id_names, *time_names, *index], errors="ignore")
    return SeriesTable(file, schema, cells, ids, starts, positions, times, bool(time_names))


def _settle_header(table: Table, usual: Schema) -> None:
    """A first row that is data is put back."""
    line, width = table.skipped.total() + 1, len(table.columns)
    first = pd.Series(table.columns, name=line, dtype=object)
    below = pd.DataFrame([row[:width] for row in table.preview()], columns=first.index, dtype=object)
    if usual.header and {*usual.columns} <= {*table.columns}:
        return
    # A run whose file had no header takes a row of numbers for data.
    is_data = usual.header is False and first.str.fullmatch(r"[\d.]+").all()
    if is_data or not margins.is_header(first, below.map(str.strip), table.name):
        if table.separator == "," and width == 2 and table.skipped["above_header"] and first[1].isdecimal():
            raise UsageError(
                f"{table.name} may be one column with decimal commas, or two. "
                "Write decimal points, or name both columns"
            )
        table.records = itertools.chain([(line, table.columns)], table.records)
        table.columns, table.has_header = list(map(str, range(width))), False


def _index_position(table: Table) -> int | None:
    """Each time pandas saves a table, it puts another index in front. The oldest may hold the times."""
    count = len(list(itertools.takewhile(_UNNAMED.fullmatch, table.columns)))
    return count - 1 if count and not table.has(_INDEX) else None


def _read_cells(table: Table, bulk: pd.DataFrame | None) -> pd.DataFrame:
    """Rows of empty cells are kept, except at the ends: with no times, they are steps that are missing."""
    names = {at: name for at, name in enumerate(table.columns) if not _UNNAMED.fullmatch(name)}
    if (index := _index_position(table)) is not None:
        names = {index: _INDEX} | names
    parts, count = [], 0
    for frame in (
        table.frames([], list(names), blank_rows=True) if bulk is None else [bulk.iloc[:, list(names)]]
    ):
        parts.append(frame.astype("string[pyarrow]"))
        if (count := count + frame.size) > MAX_CELLS:
            raise UsageError(f"{table.name} has more than the limit of {MAX_CELLS:,} cells")
    cells = pd.concat(parts) if parts else pd.DataFrame()
    if not len(filled := np.flatnonzero((cells != "").any(axis=1))):
        raise UsageError(f"{table.name} has no rows")
    is_double_spaced = len(filled) > 2 and (np.diff(filled) == 2).all()
    cells = cells.iloc[filled[0] : filled[-1] + 1 : 1 + is_double_spaced]
    top, bottom = margins.header_rows(cells) * table.has_header, len(cells) - margins.footer_rows(cells)
    if len(lines := [*cells.index[:top], *cells.index[bottom:]]):
        _log.info(
            "%s: headings, totals or notes, and no observations: lines %s.",
            table.name,
            ", ".join(map(str, lines)),
        )
    labels = pd.Series(list(names.values()))
    if top:  # A further row tells like names apart, as tickers do, or names the index and nothing else.
        labels = labels.mask(labels.duplicated(keep=False), labels + " " + cells.iloc[0].to_numpy(object))
        labels[0] = (
            cells.iloc[top - 1, 0]
            if (cells.iloc[top - 1, 1:] == "").all() and cells.iloc[top - 1, 0]
            else labels[0]
        )
    if (twice := labels.map(column_key).duplicated()).any():
        raise UsageError(
            f"{table.name} has several columns named {labels[twice].iloc[0]!r}. Rename all but one"
        )
    return cells.iloc[top:bottom].set_axis(labels, axis="columns")


def _series_of_rows(columns: pd.DataFrame, file: str) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """The ids, in an order that the file's own does not change, and each row's place among them."""
    if not columns.shape[1]:
        return [()], np.zeros(len(columns), int)
    if (missing := (columns == "").any(axis=1)).any():
        raise UsageError(f"{place(file, missing.idxmax())}: the row has no id in {listed(columns)}")
    codes, ids = pd.MultiIndex.from_frame(columns).factorize()
    padded = [
        ([re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in each], each) for each in ids
    ]
    order = sorted(range(len(ids)), key=padded.__getitem__)
    return ids[order].tolist(), np.argsort(order)[codes]


def _check_distinct(texts: pd.Series, times: Stamps, starts: np.ndarray, file: str) -> None:
    if len(repeats := np.setdiff1d(1 + np.flatnonzero(np.diff(times.instants) == 0), starts)):
        row = repeats[texts.index[repeats].argmin()]
        raise UsageError(
            f"{place(file, texts.index[row])}: the time stamp {shortened(texts.iloc[row])} is repeated from "
            f"line {texts.index[row - 1]}. If the table holds many series, name the columns that tell them "
            f"apart with --id_column. If the clocks went back, write offsets such as +01:00, or give "
            f"--time_column={NONE}"
        )
