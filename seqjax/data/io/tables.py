"""The one table type that every file format, and a DataFrame, is read as: named columns of text."""

import collections
import dataclasses
import itertools
import logging
import re
import sys
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from seqjax.data.io import records
from seqjax.data.io.layout import MAX_TITLE_LINES, SEPARATORS, infer_layout
from seqjax.data.io.npz import read_archive
from seqjax.data.io.progress import progress
from seqjax.data.io.records import Record, column_key
from seqjax.data.io.text import display_name, read_lines, reading, suffix_of
from seqjax.errors import UsageError, listed, shortened

# A path, or a DataFrame that stands in for a file.
TableSource: TypeAlias = str | pd.DataFrame

_log = logging.getLogger(__name__)

_HEAD_LINES = 100
_FRAME_ROWS = 2048
_FRAME_BYTES = 2**23
_DATAFRAME = "the DataFrame"
_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".npy", ".pkl", ".zip", ".tar", ".zst")
_FORMATS_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **{f".{format}": format for format in ("parquet", "npz", "ts")},
}
_DESCRIPTIONS = {
    "jsonl": "JSON Lines",
    "parquet": "Parquet",
    "dataframe": "a table",
    "npz": "arrays",
    "ts": "a .ts file",
    "labelled_lines": "`label text` lines",
    "fasttext": "fastText lines",
    "lines": "one text a line",
}
_SKIPPED = {
    "empty": "empty",
    "above_header": "above the header",
    "repeated_header": "repeating the header",
    "footer": "of notes below the table",
}


@dataclasses.dataclass(eq=False)
class Table:
    """A source that is open for one pass."""

    name: str
    format: str
    columns: list[str]  # "" where a column has no name; positions from "0" where there is no header
    records: Iterator[Record]
    has_header: bool = False  # whether a line of the file names the columns
    separator: str = ""
    # Lines that gave no row, by reason.
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def has_names(self) -> bool:
        """Whether the columns have names, and not only positions."""
        return self.has_header or self.format != "table"

    def describe(self) -> str:
        if self.format != "table":
            return _DESCRIPTIONS[self.format]
        between = f"with {SEPARATORS[self.separator]}" if len(self.columns) > 1 else "of one column"
        return f"a table {between}" + ("" if self.has_header else " and no header")

    def has(self, column: str) -> bool:
        return column_key(column) in map(column_key, self.columns)

    def position(self, column: str, flag: str = "") -> int:
        found = [i for i, name in enumerate(self.columns) if column_key(name) == column_key(column)]
        if len(found) > 1:
            raise UsageError(f"{self.name} has {len(found)} columns named {column!r}. Rename all but one")
        if not found:
            advice = f". Name one with --{flag}" if flag else ""
            advice += ", or give --noheader if that line is data" if flag and self.has_header else ""
            names = listed(filter(None, self.columns))
            raise UsageError(f"{self.name} has no column {column!r}; its columns are {names}{advice}")
        return found[0]

    def preview(self) -> list[Sequence[Any]]:
        """The first rows, which stay to be read."""
        first = list(itertools.islice(self.records, _HEAD_LINES))
        self.records = itertools.chain(first, self.records)
        width = len(self.columns)
        return [row[:width] for _, row in first if len(row) >= width and not _is_empty(row)]

    def frames(
        self,
        required: Sequence[int],
        optional: Sequence[int] = (),
        *,
        blank_rows: bool = False,
        arrays: bool = False,
    ) -> Iterator[pd.DataFrame]:
        """These columns, trimmed and in Unicode's NFC, indexed by line. JSON may lack the optional ones.

        With `blank_rows`, a line that has a table's fields is a row even if they are all empty. With
        `arrays`, the first column may hold numeric sequences `[T, D]`.
        """
        # Where a column of text is required, a short line of prose may be a faulty row.
        positions, rows = [*required, *optional], self._rows(blank_rows, of_numbers=not required)
        while batch := list(_batch(rows, positions[0])):
            columns = {
                index: self._cells(batch, position, index < len(required), arrays and not index)
                for index, position in enumerate(positions)
            }
            yield pd.DataFrame(columns, index=np.array([line for line, _ in batch]), dtype=object)
        if counts := [f"{count:,} {_SKIPPED[reason]}" for reason, count in self.skipped.items()]:
            _log.info("%s: lines that are not rows: %s.", self.name, ", ".join(counts))

    def _rows(self, blank_rows: bool, of_numbers: bool) -> Iterator[Record]:
        if self.format == "table":
            yield from self._delimited_rows(blank_rows, of_numbers)
            return
        keeps_blanks = blank_rows or len(self.columns) == 1 or self.format == "jsonl"
        for line, fields in self.records:
            if fields and (keeps_blanks or not _is_empty(fields)):
                yield line, fields
            else:
                self.skipped["empty"] += 1

    def _delimited_rows(self, blank_rows: bool, of_numbers: bool) -> Iterator[Record]:
        width, keys = len(self.columns), list(map(column_key, self.columns))
        named = max((i + 1 for i, name in enumerate(self.columns) if name), default=0)
        spills, first_spill, usual_width, last_empty = 0, 0, 0, -1
        for line, fields in self.records:
            # Most rows are told from an empty one and from the header by one character.
            if len(fields) == width == named and fields[-1].lstrip()[:1].casefold() not in keys[-1][0]:
                usual_width = usual_width or width
            elif blank_rows and max(1, len(fields)) == width and _is_empty(fields):
                fields = [""] * width
            elif not fields or (width > 1 and _is_empty(fields)):
                self.skipped["empty"] += 1
                last_empty = line
                continue
            elif self.has_header and width > 1 and len(fields) >= named and all(map(_is_named, fields, keys)):
                self.skipped["repeated_header"] += 1
                continue
            elif len(fields) < named and self._is_footer(fields, named, last_empty == line - 1, of_numbers):
                break
            else:
                usual_width = usual_width or len(fields)
                # Empty fields at the end are harmless, unless a comma in a text has pushed one there.
                shifted = len(fields) > max(width, usual_width) and any(field[:1] == " " for field in fields)
                if len(fields) < named or shifted or not _is_empty(fields[width:]):
                    raise UsageError(
                        f"{self.name}, line {line}: expected {width} fields, and found {len(fields)}. "
                        "A text that holds the separator or a line break needs quotation marks around it"
                    )
                if not _is_empty(fields[named:]):
                    spills, first_spill = spills + 1, first_spill or line
            yield line, fields
        if spills:
            _log.warning(
                f"{self.name}: {spills:,} rows, the first on line {first_spill}, hold something in columns "
                "that have no name. Those columns are not read."
            )

    def _is_footer(self, first: Sequence[str], width: int, is_set_apart: bool, of_numbers: bool) -> bool:
        """Whether a short line starts a few last ones. Below numbers, prose needs no empty line above it."""
        if not (self.has_header and (is_set_apart or (of_numbers and re.match(r"\D{3}.* ", first[0])))):
            return False
        rest = [fields for _, fields in itertools.islice(self.records, MAX_TITLE_LINES) if fields]
        if is_footer := all(len(fields) < width for fields in rest) and next(self.records, None) is None:
            self.skipped["footer"] += 1 + len(rest)
        return is_footer

    def _cells(
        self, batch: list[Record], position: int, required: bool, arrays: bool
    ) -> pd.Series | list[str]:
        try:
            return [unicodedata.normalize("NFC", fields[position].strip()) for _, fields in batch]
        except (AttributeError, TypeError):
            cells = {line: self._cell(line, row[position], position, required, arrays) for line, row in batch}
            return pd.Series(cells, dtype=object)

    def _cell(self, line: int, value: Any, position: int, required: bool, arrays: bool) -> Any:
        if isinstance(value, str) or (value is None and not required):
            return unicodedata.normalize("NFC", (value or "").strip())
        is_sequence = isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "biuf"
        if arrays and is_sequence and np.isfinite(value).all():
            return value
        expected = "text, or finite numbers of shape [T, D]" if arrays else "text or a number"
        cause = "is missing" if value is None else f"is {shortened(str(value))}; expected {expected}"
        raise UsageError(f"{place(self.name, line)}: the field {self.columns[position]!r} {cause}")


def name_of(source: TableSource) -> str:
    return display_name(source) if isinstance(source, str) else _DATAFRAME


def place(name: str, line: object) -> str:
    """Where a row came from, for a message."""
    has_lines = not name.startswith((_DATAFRAME, 'data["')) and format_by_name(name) not in ("npz", "parquet")
    return f"{name}, {'line' if has_lines else 'row'} {line}"


def format_by_name(source: TableSource) -> str | None:
    return _FORMATS_BY_SUFFIX.get(suffix_of(source)) if isinstance(source, str) else "dataframe"


def open_table(
    source: TableSource,
    names: Collection[str],
    *,
    encoding: str = "utf-8",
    format: str | None = None,
    header: bool | None = True,
    surely_columns: bool = False,
    labelled: bool = True,
    vectors: bool = False,
    min_names: int = 1,
) -> Table:
    """Opens a source whose header would hold some of `names`. Its name and content give the default format.

    Unless `surely_columns`, what is no table is read as lines, each starting with a label if `labelled`.
    A `header` of `None` means that there is one only if a line holds `min_names` of the names. `vectors` is
    as for `read_archive`.
    """
    name, named_format = name_of(source), format_by_name(source)
    if not isinstance(source, str):
        return _from_frame(name, "dataframe", source)
    if named_format == "parquet":
        return _from_frame(name, "parquet", _read_parquet(source))
    if named_format == "npz":
        arrays = read_archive(source, set(map(str.casefold, names)), vectors)
        columns = {key: each if getattr(each, "ndim", 0) == 1 else list(each) for key, each in arrays.items()}
        return _from_frame(name, "npz", pd.DataFrame({key: pd.Series(each) for key, each in columns.items()}))
    if suffix_of(source) in _UNREAD_SUFFIXES:
        raise UsageError(f"{name} is not a text file. Save or unpack it as CSV, TSV, JSON Lines or Parquet")

    rest = read_lines(source, encoding)
    head = list(itertools.islice(rest, _HEAD_LINES))
    if not "".join(head).strip() and (labelled or not head):
        raise UsageError(f"{name} is empty" + (f", or its first {len(head)} lines are" if head else ""))
    lines = itertools.chain(head, rest)
    layout = infer_layout(head, names, format or named_format, header, surely_columns, labelled, min_names)
    match layout.format:
        case "jsonl":
            keys = (key for value in records.json_objects(head, name) for key in value or ())
            found = list({column_key(key): key.strip() for key in keys}.values())
            return Table(name, "jsonl", found, records.json_records(lines, found, name))
        case "ts":
            return Table(name, "ts", ["sequence", "label"], records.ts_records(lines, name))
        case "labelled_lines":
            return Table(name, "labelled_lines", ["label", "text"], records.labelled_lines(lines))
        case "fasttext":
            return Table(name, "fasttext", ["label", "text"], records.fasttext_lines(lines))
        case "lines":
            return Table(name, "lines", ["text"], enumerate(([line] for line in lines), 1))
    above = list(itertools.islice(lines, layout.header or 0))
    rows = records.delimited(lines, len(above) + 1, layout.separator, layout.width, name)
    found = list(map(str, range(layout.width)) if layout.header is None else map(str.strip, next(rows)[1]))
    skipped = collections.Counter("above_header" if line.strip() else "empty" for line in above)
    return Table(name, "table", found, rows, layout.header is not None, layout.separator, skipped)


def _from_frame(name: str, format: str, frame: pd.DataFrame) -> Table:
    """An index is a column if it has a name or holds times, as it would be in a CSV file."""
    if any(frame.index.names) or isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex):
        frame = frame.reset_index(names=[each or "" for each in frame.index.names], allow_duplicates=True)
    columns = [".".join(map(str, each)) if isinstance(each, tuple) else str(each) for each in frame.columns]
    rows = records.frame_records(frame, progress(f"Reading {name}", len(frame)))
    return Table(name, format, [column.strip() for column in columns], rows)


def _read_parquet(path: str) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Given a name and not a file, the library would take some names for addresses.
    with reading(path), open(path, "rb") as file:  # noqa: PTH123
        try:
            table = pq.ParquetFile(file).read()
            while any(pa.types.is_struct(field.type) for field in table.schema):
                table = table.flatten()
            return table.to_pandas(integer_object_nulls=True)
        except pa.ArrowException as error:
            raise UsageError(f"{path} is not a whole Parquet file: {error}") from error


def _batch(rows: Iterator[Record], position: int) -> Iterator[Record]:
    size = 0
    for row in itertools.islice(rows, _FRAME_ROWS):
        yield row
        if (size := size + sys.getsizeof(row[1][position])) > _FRAME_BYTES:
            return


def _is_empty(fields: Sequence[Any]) -> bool:
    return all(isinstance(field, str) and not field.strip() for field in fields)


def _is_named(field: str, key: str) -> bool:
    return len(field) < 1000 and column_key(field) == key
