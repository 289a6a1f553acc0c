"""How a file of inputs and their answers is read. A run stores that of its training file."""

import dataclasses
import re
from collections.abc import Iterable

from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import FileFormat, TagFormat

_ID_NAME = re.compile(r"(.*[_ .-])?(id|idx|index|uu?id|key|no|nr|file|filename|path)|unnamed: \d+|#")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?(e[+-]?\d+)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Schema:
    format: str | None = None
    separator: str = ""
    header: bool | None = None  # whether the columns have names, and not only positions
    text_column: str | None = None
    label_column: str | None = None
    width: int = 0  # the number of columns


def named_columns(schema: Schema | FileFormat | TagFormat) -> list[str]:
    """Those of its two columns that are given by name, and not by position."""
    return [name for name in (schema.text_column, schema.label_column) if name and not name.isdecimal()]


def is_id_name(column: str) -> bool:
    return bool(_ID_NAME.fullmatch(column_key(re.sub("(?<=[a-z])(?=I[Dd]$)", " ", column))))


def are_numbers(cells: Iterable[object]) -> bool:
    """Whether all that are filled are, and some are filled."""
    filled = [text for cell in cells if cell is not None and (text := str(cell).strip())]
    return bool(filled) and all(map(_NUMBER.fullmatch, filled))
