"""How a file of inputs and their answers is read. A run stores that of its training file."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import FileFormat, TagFormat
from seqjax.data.io.tables import Table
from seqjax.errors import UsageError, listed

_ID_NAME = re.compile(r"(.*[_ .-])?(id|idx|index|uu?id|key|no|nr|file|filename|path)|unnamed: \d+|#")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?(e[+-]?\d+)?", re.IGNORECASE)
_CODE = re.compile(r"((doc|document|id|img|image|record|case) )?\S*0\S*", re.IGNORECASE)
_COUNT_OR_HASH = re.compile(r"(?=[a-f-]*\d)[\da-f-]{16,}|\d+", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Schema:
    format: str | None = None
    separator: str = ""
    header: bool | None = None  # whether the columns have names, and not only positions
    text_column: str | None = None
    label_column: str | None = None
    width: int = 0  # the number of columns
    has_codes: bool | None = None  # whether the inputs looked like ids


def named_columns(schema: Schema | FileFormat | TagFormat) -> list[str]:
    """Those of its two columns that are given by name, and not by position."""
    return [name for name in (schema.text_column, schema.label_column) if name and not name.isdecimal()]


def is_id_name(column: str) -> bool:
    return bool(_ID_NAME.fullmatch(column_key(re.sub("(?<=[a-z])(?=I[Dd]$)", " ", column))))


def are_numbers(cells: Iterable[object]) -> bool:
    """Whether all that are filled are, and some are filled."""
    filled = [text for cell in cells if cell is not None and (text := str(cell).strip())]
    return bool(filled) and all(map(_NUMBER.fullmatch, filled))


def are_codes(cells: Iterable[object]) -> bool:
    """Whether three or more cells are numbers, or names that differ only in a number or a hash."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    shape, *others = {_COUNT_OR_HASH.sub("0", text) for text in texts} or [""]
    is_name = bool(_CODE.fullmatch(shape)) and any(map(str.isalpha, "".join(texts)))
    return len(texts) > 2 and (are_numbers(texts) or (is_name and not others))


def check_for_new_codes(name: str, column: str, cells: list[object], trained_on: Schema) -> None:
    """A position says nothing about a later file that has ids where the training file had its inputs."""
    if trained_on.has_codes is False and column.isdecimal() and are_codes(cells):
        raise UsageError(
            f"{name}: column {column} holds {listed(map(str, cells), 3)}, which look like ids, where the "
            "training table had texts. Give the texts' position, from 0, with --text_column"
        )


def schema_of(
    table: Table,
    cells: dict[str, list[Any]],
    text: str,
    label: str | None,
    settings: FileFormat,
    trained_on: Schema,
) -> Schema:
    """Of a table whose columns have been chosen. `cells` are its first rows, by column."""
    inputs = cells.get(text, [])
    if len(cells) > 1 and not settings.text_column:
        check_for_new_codes(table.name, text, inputs, trained_on)
    width = len(table.columns)
    return Schema(table.format, table.separator, table.has_names, text, label, width, are_codes(inputs))
