"""Rows to classify, from any table.

They come as pandas frames with the columns "file", "line" and "sequence" (a text, or an array `[T, D]`), and
as asked for "label" (a text, or in regression a number), "number:NAME", "category:NAME" and "kept:NAME".
"""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from seqjax.data.io.npz import check_no_lengths
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import RowSettings
from seqjax.data.io.schema import Schema, are_codes, are_numbers, is_id_name, schema_of
from seqjax.data.io.tables import Table, TableSource, format_by_name, open_table, place
from seqjax.data.series.numbers import decimal_mark, parse_numbers
from seqjax.errors import UsageError, listed, shortened

_log = logging.getLogger(__name__)

# Fewer lines show nothing about a file by what they have in common.
_MIN_LINES = 3


class RowReader:
    """One pass over a source. `trained_on` is tried where `settings` leave things open.

    `name` stands for a DataFrame in messages.
    """

    def __init__(
        self,
        source: TableSource,
        settings: RowSettings,
        *,
        labelled: bool,
        trained_on: Schema | None = None,
        known_labels: Collection[str] = (),
        keep: Sequence[str] = (),
        name: str | None = None,
    ) -> None:
        self._settings, trained_on = settings, trained_on or Schema()
        groups = {"number": settings.numeric_columns, "category": settings.category_columns, "kept": keep}
        extras = {f"{kind}:{name}": name for kind, names in groups.items() for name in names}
        header = (
            None if settings.header is None and trained_on.header is False else settings.header is not False
        )
        texts, labels = _candidates(settings, trained_on, format_by_name(source))
        self._table = table = open_table(
            source,
            [name for name in (*texts, *labels, *extras.values()) if header or not name.isdecimal()],
            encoding=settings.encoding,
            format=settings.format,
            header=header,
            surely_columns=bool({settings.text_column, settings.label_column} - {None, "text", "label"}),
            labelled=labelled,
        )
        table.name = name or table.name
        self.name, self.skipped = table.name, table.skipped
        self.schema = infer_schema(table, table.preview(), settings, trained_on, labelled, known_labels)
        text, label = self.schema.text_column or "text", self.schema.label_column or "label"
        self._required = {"sequence": table.position(text, "text_column")}
        if labelled:
            self._required["label"] = table.position(label, "label_column")
        # Numbers that were never text have a decimal point, whatever the run's files have.
        are_typed = table.format in ("npz", "ts") or (
            isinstance(source, pd.DataFrame) and label in source.select_dtypes("number")
        )
        self._label_decimal = "." if are_typed else settings.decimal
        # The run's name for the text serves wherever the text is.
        aliases = {name: text for name in [trained_on.text_column] if name and not table.has(name)}
        self._optional = {role: table.position(aliases.get(name, name)) for role, name in extras.items()}
        if self._required.get("label") in (self._required["sequence"], *self._optional.values()):
            raise UsageError(f"{table.name}: the label column {label!r} cannot also be an input")
        roles = f"; inputs are in {text!r}" + f", labels in {label!r}" * labelled
        _log.info("%s is read as %s%s.", table.name, table.describe(), roles * bool(self.schema.text_column))
        used = {*self._required.values(), *self._optional.values()}
        unused = [name for position, name in enumerate(table.columns) if position not in used]
        if unused and isinstance(source, pd.DataFrame):
            _check_for_padding(self.name, source, table.columns[self._required["sequence"]], unused)
        if labelled and unused and table.format == "npz":
            _log.warning(f"{self.name}: these arrays are not used: {listed(unused)}.")

    def __iter__(self) -> Iterator[pd.DataFrame]:
        required, optional = self._required, self._optional
        for frame in self._table.frames([*required.values()], [*optional.values()], arrays=True):
            frame = frame.set_axis([*required, *optional], axis="columns")
            for name in dict.fromkeys(self._settings.numeric_columns):
                column = f"number:{name}"
                frame[column] = parse_numbers(frame[column], self._settings.decimal, self.name, name)
            if "label" in frame:
                frame["label"] = pd.Series(self._labels(frame["label"]), frame.index, object)
                if self._settings.regression:
                    frame["label"] = self._as_numbers(frame["label"])
            yield frame.assign(file=pd.Series(self.name, frame.index, object), line=frame.index)

    def _labels(self, cells: pd.Series) -> list[str]:
        labels = {cell: self._settings.coarse_label(cell) for cell in cells.unique()}
        for cell, label in labels.items():
            if not label or cell.count("__label__") > 1:
                cause = f"several labels, {shortened(cell)}; a classifier learns one" if label else "no label"
                raise UsageError(f"{place(self.name, (cells == cell).idxmax())}: the row has {cause}")
        return [labels[cell] for cell in cells.tolist()]

    def _as_numbers(self, labels: pd.Series) -> np.ndarray:
        decimal, table = self._label_decimal, self._table
        if not decimal and (table.format == "table" or labels.str.contains(",").any()):
            decimal = decimal_mark(labels.to_frame(), self.name, None, table.separator)
        return parse_numbers(labels, decimal, self.name, self.schema.label_column or "label", required=True)


def infer_schema(
    table: Table,
    rows: Sequence[Sequence[Any]],
    settings: RowSettings,
    trained_on: Schema,
    labelled: bool,
    known_labels: Collection[str],
) -> Schema:
    """From a table's names and first rows. Raises where they leave more than one reading."""
    if table.format in ("lines", "labelled_lines", "fasttext"):
        if settings.format is None and table.format == "lines":
            _check_for_leading_labels(table.name, rows, settings, known_labels)
        elif (
            settings.format is None and table.format == "labelled_lines" and trained_on.format != table.format
        ):
            _check_labelled_lines(table.name, rows, settings.regression)
        return Schema(table.format)
    text, label = (
        next(filter(table.has, names), names[0]) for names in _candidates(settings, trained_on, table.format)
    )
    cells = {name: [row[index] for row in rows] for index, name in enumerate(table.columns) if name}
    arrays = [name for name, each in cells.items() if each and getattr(each[0], "ndim", 0) == 2]
    if not (table.has(text) or settings.text_column) and len(arrays) == 1:
        text = arrays[0]
    if not table.has_names and len(cells) == 1 and not labelled:
        text = "0"
    elif len(cells) == 2 and table.format != "npz":
        if not (table.has_names or table.has(text) or table.has(label) or settings.label_column):
            numeric = [name for name in cells if settings.regression and are_numbers(cells[name])]
            label = min(numeric or cells, key=lambda name: (len(set(cells[name])), len("".join(cells[name]))))
        if table.has(text) and not (table.has(label) or settings.label_column) and labelled:
            label = _other_column(table, text, cells, "label")
        elif table.has(label) and not (table.has(text) or settings.text_column):
            text = _other_column(table, label, cells, "text")
    return schema_of(table, cells, text, label, settings, trained_on)


def _candidates(settings: RowSettings, trained_on: Schema, format: str | None) -> tuple[list[str], list[str]]:
    """The names that the columns of the text and of the label may have, best first."""

    def names(given: str | None, learned: str | None, *usual: str) -> list[str]:
        return [given] if given else [*filter(None, [learned]), *usual]

    labels = ("labels", "label", "y") if format == "npz" else ("label",)
    return (
        names(settings.text_column, trained_on.text_column, "text"),
        names(settings.label_column, trained_on.label_column, *labels),
    )


def _other_column(table: Table, known: str, cells: dict[str, list[Any]], role: str) -> str:
    """Of two columns, unless it holds ids. In sorted rows those predict the label, and teach nothing."""
    (other,) = (name for name in cells if table.position(name) != table.position(known))
    values = [str(cell).strip() for cell in cells[other]]
    have_digits = len(values) >= _MIN_LINES and all(
        re.fullmatch(r"(?=\S*\d)\S+( [\d:.]+)?", each) for each in values
    )
    if is_id_name(other) or (role == "text" and (have_digits or are_codes(values) or are_numbers(values))):
        raise UsageError(
            f"{table.name} has no column {role!r}, and {other!r} looks like a column of ids or numbers "
            f"({listed(values, 3)}). If it does hold the {role}s, give --{role}_column={other}"
        )
    return other


def _check_for_padding(name: str, frame: pd.DataFrame, inputs: str, unused: Collection[str]) -> None:
    """As in a .npz file, if the sequences are all of one length."""
    columns = {str(key).strip(): column for key, column in frame.items()}

    def stacked(key: str) -> np.ndarray:
        try:
            return np.array(columns[key].tolist())
        except (KeyError, ValueError):  # It is the index, or its cells differ in shape.
            return np.array(None)

    has_arrays = inputs in columns and any(getattr(cell, "ndim", 0) == 2 for cell in columns[inputs].head(1))
    if has_arrays and (padded := stacked(inputs)).ndim == 3:
        advice = 'cut the rows to their lengths, or give a dict of arrays that has "lengths"'
        check_no_lengths(name, padded, {key: stacked(key) for key in unused}, advice)


def _check_for_leading_labels(
    name: str, rows: Sequence[Sequence[str]], settings: RowSettings, known_labels: Collection[str]
) -> None:
    lines = [line.strip() for (line,) in rows if column_key(line) != "label text"]
    suspects = [line for line in lines if settings.coarse_label(line.split(maxsplit=1)[0]) in known_labels]
    if len(suspects) >= max(_MIN_LINES, 0.9 * len(lines)):
        raise UsageError(
            f"{name}: its lines start with the run's labels, as {shortened(suspects[0])} does. "
            "Give --format=labelled_lines to leave those words out, or --format=lines to keep them"
        )


def _check_labelled_lines(name: str, rows: Sequence[Sequence[str]], regression: bool) -> None:
    quoted = [line for line in map(" ".join, rows) if re.match(r'"|\S+ ".*"\s*$', line)]
    if len(quoted) > len(rows) / 2:
        raise UsageError(
            f"{name}: {shortened(quoted[0].strip())} looks like quoted fields with spaces between them. Save "
            "the table with commas or tabs. If the marks belong to the data, give --format=labelled_lines"
        )
    # Labels take few values, where the first words of texts take many.
    firsts, lasts = {label for label, _ in rows}, {" ".join(row).split()[-1] for row in rows}
    are_targets = are_numbers(firsts) and (regression or not all(map(str.isdecimal, firsts)))
    are_words = all(any(map(str.isalnum, last)) for last in lasts)
    if 1 < len(lasts) < len(firsts) / 2 and are_words and not are_targets:
        raise UsageError(
            f"{name}: the labels may be the lines' last words ({listed(sorted(lasts), 5)}). If so, save "
            "it as a table with the columns text and label. If they are the first words, give "
            "--format=labelled_lines"
        )
    if are_codes(text for _, text in rows):
        raise UsageError(
            f"{name}: each line's text is only a number or a code, as an id is. If those are the texts, "
            "give --format=labelled_lines"
        )
