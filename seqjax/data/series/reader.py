"""A table of time series, each put in order on regular steps."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Collection, Sequence
from typing import Self, TypeAlias

import numpy as np
import pandas as pd

from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import TableFormat
from seqjax.data.io.tables import TableSource, place
from seqjax.data.series.grid import check_no_total, read_grid
from seqjax.data.series.numbers import are_missing, parse_numbers
from seqjax.data.series.schema import NONE, SURE_NAMES, Schema, TimeFormat, find_columns, infer_schema, joined
from seqjax.data.series.stamps import Stamps, parse_stamps
from seqjax.data.series.timeline import Timeline, fit_steps, series_off_steps
from seqjax.errors import UsageError, listed, shortened

# A series' cells in the id columns, of which a single series has none.
Id: TypeAlias = tuple[str, ...]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class SeriesTable:
    """Series end to end, each oldest row first. A table without ids is one series, whose id is ()."""

    name: str
    schema: Schema
    cells: pd.DataFrame  # text, indexed by line; without the ids and the times
    ids: list[Id]
    starts: np.ndarray  # each series' first row, and then the number of rows
    positions: np.ndarray  # each row's step in its series, from 0
    times: Stamps  # without a column of them, each series' rows count from 1
    has_times: bool
    parsed: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # a cache of `numbers`
    floats: Collection[str] = ()  # columns that were floats in memory, to which no decimal comma applies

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
            decimal = "." if column_key(name) in self.floats else self.schema.decimal
            self.parsed[name] = parse_numbers(self.cells[self.column(name)], decimal, self.name, name)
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
    table, cells, index = read_grid(source, layout, names, usual)
    file, filled = table.name, cells[(cells != "").any(axis=1)]
    separator = table.separator if len(table.columns) > 1 else ""
    types = () if isinstance(source, str) else source.dtypes.items()
    if floats := {column_key(str(name)) for name, dtype in types if dtype.kind == "f"}:
        usual = dataclasses.replace(usual, decimal=usual.decimal or ".")
    schema = infer_schema(filled, file, flags, layout.decimal, separator, usual)
    id_names, time_names = (find_columns(cells, each) for each in (schema.id_column, schema.time_column))
    if not (time_names or id_names or schema.time_column):
        check_no_total(cells, file, schema.decimal)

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
    if id_names and len(odd := series_off_steps(times, starts, unit)):
        raise UsageError(
            f"{file}: the series {', '.join(ids[odd[0]])!r} has other steps than {unit}, which others have. "
            "Resample it, or train a model for each kind"
        )
    schema = dataclasses.replace(schema, header=table.has_names, unit=unit)
    _log.info("%s is read as %s: %s.", file, table.describe(), _described(schema, len(ids)))
    cells = cells.iloc[order].drop(columns=[*id_names, *time_names, *index])
    return SeriesTable(file, schema, cells, ids, starts, positions, times, bool(time_names), floats=floats)


def _described(schema: Schema, count: int) -> str:
    facts = [] if schema.id_column in (None, NONE) else [f"{count:,} series by {schema.id_column!r}"]
    spelling = f" as {schema.date_format}" if schema.date_format else ""
    times = f"times in {schema.time_column!r}{spelling}, {schema.unit} apart"
    facts.append("each row is a step" if schema.time_column in (None, NONE) else times)
    return "; ".join([*facts, f"decimal mark {schema.decimal!r}"] if schema.decimal else facts)


def _series_of_rows(columns: pd.DataFrame, file: str) -> tuple[list[Id], np.ndarray]:
    """The ids, in an order that the file's own does not change, and each row's place among them."""
    if not columns.shape[1]:
        return [()], np.zeros(len(columns), int)
    if (missing := (columns == "").any(axis=1)).any():
        raise UsageError(f"{place(file, missing.idxmax())}: the row has no id in {listed(columns)}")
    codes, ids = pd.MultiIndex.from_frame(columns).factorize()
    padded = [(re.sub(r"\d+", lambda digits: digits[0].zfill(20), "\0".join(key)), key) for key in ids]
    order = sorted(range(len(ids)), key=padded.__getitem__)
    return ids[order].tolist(), np.argsort(order)[codes]


def _check_distinct(texts: pd.Series, times: Stamps, starts: np.ndarray, file: str) -> None:
    if len(repeats := np.setdiff1d(1 + np.flatnonzero(np.diff(times.instants) == 0), starts)):
        row = repeats[texts.index[repeats].argmin()]
        raise UsageError(
            f"{place(file, texts.index[row])}: the time stamp {shortened(texts.iloc[row])} is repeated from "
            f"line {texts.index[row - 1]}. If the table holds many series, name the columns that tell them "
            f"apart with --id_column. If another column completes the time, name both, as in "
            f"--time_column=Date,Hour. If the clocks went back, write offsets such as +01:00, or give "
            f"--time_column={NONE}"
        )
