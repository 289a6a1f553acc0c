"""Splitting each format into records: some fields, with the number of the line that they start on."""

import collections
import contextlib
import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from seqjax.data.io.text import MAX_LINE_LENGTH
from seqjax.errors import UsageError

# An empty line has no fields.
Record: TypeAlias = tuple[int, Sequence[Any]]

FASTTEXT_LABEL = re.compile(r"__label__\S+ ?")

_log = logging.getLogger(__name__)

_HALF_A_SURROGATE_PAIR = re.compile("[\ud800-\udfff]")
_ROWS_AT_ONCE = 4096


def column_key(name: str) -> str:
    """What is compared when a column is looked for."""
    return " ".join(name.split()).casefold()


def delimited(lines: Iterator[str], number: int, separator: str, width: int, name: str) -> Iterator[Record]:
    """Records of `width` fields, from line `number` on.

    Spreadsheets quote fields, and most other programs that write tabs do not. Reading either kind as the
    other merges or tears rows without an error, so each record is judged by itself.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    dialect = csv.reader((), delimiter=separator, strict=True, skipinitialspace=True).dialect
    ahead: collections.deque[str] = collections.deque()

    def look_ahead() -> Iterator[str]:
        yield from list(ahead)
        for line in lines:
            ahead.append(line)
            yield line

    while line := ahead.popleft() if ahead else next(lines, ""):
        fields, used = [] if line.isspace() else line.removesuffix("\n").split(separator), 1
        if '"' in line:
            quoted, spanned = _unquote(line, look_ahead, dialect)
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


def _unquote(line: str, following: Callable[[], Iterator[str]], dialect: Any) -> tuple[list[str] | None, int]:
    """The fields by CSV's rules, or `None` if it breaks them, and the number of lines that were read."""
    try:
        return next(csv.reader([line.replace("\r", "\n")], dialect)), 1
    except csv.Error:
        pass

    def unpadded(text: str) -> str:
        return re.sub(f'" +(?=[{dialect.delimiter}\n]|$)', '"', text.replace("\r", " "))

    for repair in (lambda text: text.replace("\r", "\n"), unpadded):
        # The empty last line makes a quotation that is still open at the end of the file span two.
        source = map(repair, itertools.chain([line], following(), [""]))
        reader = csv.reader(source, dialect)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            continue
    return None, reader.line_num


def labelled_lines(lines: Iterable[str]) -> Iterator[Record]:
    """A label, white space, and a text that may be empty. A first line of `label text` is a header."""
    for number, line in enumerate(lines, 1):
        if number > 1 or column_key(line) != "label text":
            yield number, [*line.split(maxsplit=1), ""][:2] if line.strip() else []


def fasttext_lines(lines: Iterable[str]) -> Iterator[Record]:
    """The words that are marked as labels, wherever they stand, and the rest of the line."""
    for number, line in enumerate(lines, 1):
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"\s*', line):  # As a column of whole lines is saved.
            line = quoted[1].replace('""', '"')
        labels = dict.fromkeys(map(str.strip, FASTTEXT_LABEL.findall(line)))
        yield number, [" ".join(labels), FASTTEXT_LABEL.sub("", line)] if line.strip() else []


def json_objects(lines: Iterable[str], name: str) -> Iterator[dict[str, Any] | None]:
    """An object for each line, or `None` for an empty one. Plain values become text, as they were written."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
    for number, line in enumerate(lines, 1):
        try:
            value = decode(line) if line.strip() else None
            flat = dict(_flattened(value)) if isinstance(value, dict) else None
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it nests too deeply")
            raise UsageError(
                f"{name}, line {number}: not valid JSON ({cause}). JSON Lines has a whole object on a line"
            ) from error
        if flat is None and line.strip():
            raise UsageError(f"{name}, line {number}: not an object. JSON Lines has one object on each line")
        yield flat


def json_records(lines: Iterable[str], columns: Sequence[str], name: str) -> Iterator[Record]:
    """The values of `columns`, with `None` for a key that an object lacks."""
    keys, key_of = list(map(column_key, columns)), functools.lru_cache(1024)(column_key)
    for number, value in enumerate(json_objects(lines, name), 1):
        by_key = {key_of(key): item for key, item in (value or {}).items()}
        yield number, [] if value is None else list(map(by_key.get, keys))


def _flattened(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _flattened(item, f"{prefix}{key}.")
        else:
            yield prefix + key, _as_text(item)


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    if isinstance(value, str):
        # What is left of an emoji in a text that was cut short. No encoding can write it.
        return value if value.isascii() else _HALF_A_SURROGATE_PAIR.sub("\ufffd", value)
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else value


def ts_records(lines: Iterable[str], name: str) -> Iterator[Record]:
    """The cases of a UEA or UCR `.ts` file: an array `[T, D]`, and its label if the header promises one."""
    has_labels, channels = False, 0
    for number, line in enumerate(map(str.strip, lines), 1):
        if line.startswith(("@", "#", "%")) or not line:
            tag = column_key(line)
            if tag.startswith("@timestamps true"):
                raise UsageError(f"{name}, line {number}: time stamps are not read")
            has_labels = has_labels or tag.startswith(("@classlabel true", "@targetlabel true"))
            continue
        parts = line.split(":")
        label = parts.pop() if has_labels else ""
        channels = channels or max(1, len(parts))
        with contextlib.suppress(ValueError):
            steps = np.array([part.split(",") for part in parts], float).T
            if len(parts) == channels and np.isfinite(steps).all():
                yield number, [steps, label]
                continue
        raise UsageError(
            f"{name}, line {number}: expected {channels} channels of equal length, with no value missing"
            + ", and then a label" * has_labels
        )


def frame_records(frame: pd.DataFrame, show_progress: Callable[[int], None]) -> Iterator[Record]:
    """The rows, numbered from 0, with their plain values as a CSV file would spell them."""
    columns = [column for _, column in frame.items()]
    # Whether a date is written with its time depends on the whole column.
    columns = [each.astype(str).mask(each.isna()) if each.dtype.kind == "M" else each for each in columns]
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        show_progress(start)
        cells = (_as_cells(column.iloc[start : start + _ROWS_AT_ONCE]) for column in columns)
        yield from enumerate(zip(*cells, strict=True), start)


def _as_cells(column: pd.Series) -> list[Any]:
    if column.dtype.kind == "f":
        cells = [text.removesuffix(".0") for text in column.to_numpy().astype(str).tolist()]
    else:
        cells = [cell if isinstance(cell, Sized) else str(cell) for cell in column.tolist()]
    return ["" if missing else cell for cell, missing in zip(cells, column.isna().tolist(), strict=True)]
