"""Tables as people save them: CSV, TSV, JSON Lines and lines of text, streamed as pandas frames of text."""

import collections
import dataclasses
import itertools
import logging
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from seqjax.data.io import layout, records
from seqjax.data.io.lines import display_name, read_lines
from seqjax.data.io.records import Record, column_key
from seqjax.errors import UsageError, listed, shortened

_log = logging.getLogger(__name__)

_HEAD_LINES = 100
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".npy", ".pkl", ".gz", ".zip")
_FRAME_ROWS = 2048
_FRAME_CHARACTERS = 2**23
_SKIPPED = {"empty": "empty", "above_header": "above the header", "repeated_header": "repeating the header"}
_FORMATS_BY_SUFFIX = {
    ".csv": "table",
    ".tsv": "table",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}


@dataclasses.dataclass(eq=False)
class Table:
    """A file that is open for one pass."""

    name: str
    format: str
    columns: list[str]  # "" where a column has no name; positions from "0" where there is no header
    records: Iterator[Record]
    has_header: bool = False
    separator: str = ""
    # Lines that gave no row, by reason.
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def describe(self) -> str:
        if self.format == "table":
            between = (
                f"with {layout.SEPARATORS[self.separator]}" if len(self.columns) > 1 else "of one column"
            )
            return f"a table {between}" + ("" if self.has_header else " and no header")
        return {"jsonl": "JSON Lines", "labelled_lines": "`label text` lines", "lines": "one text a line"}[
            self.format
        ]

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
        return [fields for _, fields in first if len(fields) >= len(self.columns)]

    def frames(
        self, required: Sequence[int], optional: Sequence[int] = (), *, blank_rows: bool = False
    ) -> Iterator[pd.DataFrame]:
        """These columns, trimmed and in Unicode's NFC, indexed by line. JSON may lack the optional ones.

        With `blank_rows`, a line that has a table's fields is a row even if they are all empty.
        """
        rows: dict[int, list[str]] = {}
        characters = 0
        for line, fields in self._rows(blank_rows):
            rows[line] = [self._cell(line, fields, i, i in required) for i in (*required, *optional)]
            characters += sum(map(len, rows[line]))
            if len(rows) == _FRAME_ROWS or characters > _FRAME_CHARACTERS:
                yield pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)
                rows, characters = {}, 0
        if rows:
            yield pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)
        if counts := [f"{count:,} {_SKIPPED[reason]}" for reason, count in self.skipped.items()]:
            _log.info("%s: lines that are not rows: %s.", self.name, ", ".join(counts))

    def _rows(self, blank_rows: bool) -> Iterator[Record]:
        if self.format != "table":
            for line, fields in self.records:
                if fields:
                    yield line, fields
                else:
                    self.skipped["empty"] += 1
            return
        width, keys = len(self.columns), list(map(column_key, self.columns))
        named = max((i + 1 for i, name in enumerate(self.columns) if name), default=0)
        spills, first_spill, usual_width = 0, 0, 0
        for line, fields in self.records:
            if blank_rows and max(1, len(fields)) == width and not "".join(fields).strip():
                yield line, [""] * width
                continue
            if not fields or (width > 1 and not "".join(fields).strip()):
                self.skipped["empty"] += 1
                continue
            if self.has_header and width > 1 and all(map(_is_named, fields, keys)) and len(fields) >= named:
                self.skipped["repeated_header"] += 1
                continue
            usual_width = usual_width or len(fields)
            # Empty fields at the end are harmless, unless a comma in a text has pushed one there.
            shifted = len(fields) > max(width, usual_width) and any(field[:1] == " " for field in fields)
            if len(fields) < named or shifted or "".join(fields[width:]).strip():
                raise UsageError(
                    f"{self.name}, line {line}: expected {width} fields, and found {len(fields)}. "
                    "A text that holds the separator or a line break needs quotation marks around it"
                )
            if "".join(fields[named:]).strip():
                spills, first_spill = spills + 1, first_spill or line
            yield line, fields
        if spills:
            _log.warning(
                f"{self.name}: {spills:,} rows, the first on line {first_spill}, hold something in columns "
                "that have no name. Those columns are not read."
            )

    def _cell(self, line: int, fields: Sequence[Any], position: int, required: bool) -> str:
        value = fields[position]
        if isinstance(value, str):
            return unicodedata.normalize("NFC", value.strip())
        if value is None and not required:
            return ""
        cause = "is missing" if value is None else f"is {shortened(str(value))}; expected text or a number"
        raise UsageError(f"{self.name}, line {line}: the field {self.columns[position]!r} {cause}")


def _is_named(field: str, key: str) -> bool:
    return len(field) < 1000 and column_key(field) == key


def format_by_name(path: str) -> str | None:
    return _FORMATS_BY_SUFFIX.get(Path(path).suffix.lower())


def open_table(
    path: str,
    names: Collection[str],
    *,
    encoding: str = "utf-8",
    format: str | None = None,
    header: bool | None = True,
    surely_columns: bool = False,
    labelled: bool = True,
) -> Table:
    """Opens a file whose header would hold some of `names`. With no `format`, its name and content decide.

    Unless `surely_columns`, what is no table is read as lines, each starting with a label if `labelled`.
    A `header` of `None` means that there may be one.
    """
    if Path(path).suffix.lower() in _BINARY_SUFFIXES:
        raise UsageError(
            f"{path} is not a text file. Save or unpack it as CSV, TSV or JSON Lines, or use .npz"
        )
    name, rest = display_name(path), read_lines(path, encoding)
    head = list(itertools.islice(rest, _HEAD_LINES))
    lines, start = itertools.chain(head, rest), "".join(head).lstrip()
    if not start and (labelled or not head):
        raise UsageError(f"{name} is empty" + (f", or its first {len(head)} lines are" if head else ""))
    format = format or format_by_name(path)
    if format == "jsonl" or (format is None and start.startswith(('{"', '{ "'))):
        keys = (key for value in records.json_objects(head, name) for key in value or ())
        columns = list({column_key(key): key.strip() for key in keys}.values())
        return Table(name, "jsonl", columns, records.json_records(lines, columns, name))
    if start and format in (None, "table"):
        sure = surely_columns or format == "table"
        if header is not False and (found := layout.find_header(head, names, sure)):
            return _delimited_table(name, lines, found, header=True)
        if found := layout.find_grid(head, sure, labelled):
            return _delimited_table(name, lines, found, header=bool(header))
    if format == "labelled_lines" or (format is None and labelled):
        return Table(name, "labelled_lines", ["label", "text"], records.labelled_lines(lines))
    return Table(name, "lines", ["text"], ((number, [line]) for number, line in enumerate(lines, 1)))


def _delimited_table(name: str, lines: Iterator[str], found: layout.Layout, header: bool) -> Table:
    width = found.width
    if not header:
        # With no header to mark the start, a line that does not fit is an error and not a title.
        rows = records.delimited(lines, 1, found.separator, width, name)
        return Table(
            name, "table", [str(position) for position in range(width)], rows, False, found.separator
        )
    above = list(itertools.islice(lines, found.first_line))
    rows = records.delimited(lines, found.first_line + 1, found.separator, width, name)
    table = Table(name, "table", [cell.strip() for cell in next(rows)[1]], rows, True, found.separator)
    table.skipped.update("above_header" if line.strip() else "empty" for line in above)
    return table
