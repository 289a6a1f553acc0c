"""Splitting lines into fields. Each reader yields a record with the number of the line that it starts on."""

import collections
import contextlib
import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from seqjax.data.io.lines import MAX_LINE_LENGTH
from seqjax.errors import UsageError

# An empty line has no fields.
Record: TypeAlias = tuple[int, Sequence[Any]]

_log = logging.getLogger(__name__)

_HALF_A_SURROGATE_PAIR = re.compile("[\ud800-\udfff]")


def column_key(name: str) -> str:
    """What is compared when a column is looked for."""
    return " ".join(name.split()).casefold()


def delimited(lines: Iterator[str], number: int, separator: str, width: int, name: str) -> Iterator[Record]:
    """Records of `width` fields, from line `number` on.

    Spreadsheets quote fields, and most other programs that write tabs do not. Reading either kind as the
    other merges or tears rows without an error, so each record is judged by itself.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    ahead: collections.deque[str] = collections.deque()

    def look_ahead() -> Iterator[str]:
        yield from list(ahead)
        for line in lines:
            ahead.append(line)
            yield line

    while line := ahead.popleft() if ahead else next(lines, ""):
        fields, used = line.removesuffix("\n").split(separator) if line.strip() else [], 1
        if '"' in line:
            quoted, spanned = _unquote(line, look_ahead, separator)
            whole_as_it_is = len(fields) == width
            if separator == "\t" and whole_as_it_is:
                if quoted is None or len(quoted) != width:
                    pass
                elif any(ahead[i].count("\t") == width - 1 for i in range(spanned - 1)):
                    _log.warning(
                        f"{name}, line {number}: the quotation that opens here spans lines that look like "
                        "rows, and they are read as rows. If it is one text, save the file as CSV."
                    )
                else:
                    fields, used = quoted, spanned
            elif quoted is not None:
                fields, used = quoted, spanned
            elif spanned > 1 or not whole_as_it_is:
                raise UsageError(
                    f"{name}, line {number}: a field starts with a quotation mark and does not end with one. "
                    'Inside a quoted field, write " as ""'
                )
        for _ in range(used - 1):
            ahead.popleft()
        yield number, fields
        number += used


def _unquote(
    line: str, following: Callable[[], Iterator[str]], separator: str
) -> tuple[list[str] | None, int]:
    """The fields by CSV's rules, or `None` if it breaks them, and the number of lines that were read."""
    without_padding = functools.partial(re.sub, f'" +(?=[{separator}\n]|$)', '"')
    for repair in (str, without_padding):
        # The empty last line makes a quotation that is still open at the end of the file span two.
        source = map(repair, itertools.chain([line], following(), [""]))
        reader = csv.reader(source, delimiter=separator, strict=True, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            return next(reader), reader.line_num
    return None, reader.line_num


def labelled_lines(lines: Iterable[str]) -> Iterator[Record]:
    """A label, white space, and a text that may be empty. A first line of `label text` is a header."""
    for number, line in enumerate(lines, 1):
        if number > 1 or column_key(line) != "label text":
            yield number, [*line.split(maxsplit=1), ""][:2] if line.strip() else []


def json_objects(lines: Iterable[str], name: str) -> Iterator[dict[str, Any] | None]:
    """An object for each line, or `None` for an empty one. Plain values become text, as they were written."""
    for number, line in enumerate(lines, 1):
        try:
            value = (
                json.loads(line, parse_int=str, parse_float=str, parse_constant=str) if line.strip() else None
            )
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it nests too deeply")
            raise UsageError(
                f"{name}, line {number}: not valid JSON ({cause}). JSON Lines has a whole object on a line"
            ) from error
        if line.strip() and not isinstance(value, dict):
            raise UsageError(f"{name}, line {number}: not an object. JSON Lines has one object on each line")
        yield value if value is None else {key: _as_text(item) for key, item in value.items()}


def json_records(lines: Iterable[str], columns: Sequence[str], name: str) -> Iterator[Record]:
    """The values of `columns`, with `None` for a key that an object lacks."""
    keys = [column_key(column) for column in columns]
    for number, value in enumerate(json_objects(lines, name), 1):
        by_key = {column_key(key): item for key, item in (value or {}).items()}
        yield number, [] if value is None else [by_key.get(key) for key in keys]


def _as_text(value: Any) -> Any:
    if isinstance(value, str):
        # What is left of an emoji in a text that was cut short. No encoding can write it.
        return _HALF_A_SURROGATE_PAIR.sub("\ufffd", value)
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else value
