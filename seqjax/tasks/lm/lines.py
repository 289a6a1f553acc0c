"""The files of a text a line that a trained language model reads and writes."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from seqjax.data.io.records import json_records
from seqjax.data.io.text import STANDARD_INPUT, display_name, read_lines, suffix_of
from seqjax.errors import UsageError
from seqjax.settings import Section, Settings, setting
from seqjax.strict_json import to_json

_MAX_CHARACTERS = 2**18
_BLOCK_TEXTS, _BLOCK_CHARACTERS = 2**13, 2**19
# JSON allows them in a string, and many readers end a line at them.
_LINE_SEPARATORS = re.compile("[\x85\u2028\u2029]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineFormat(Settings):
    encoding: str = setting("utf-8", "The encoding of --input.", section=Section.FILES)
    format: str | None = setting(
        None,
        "One text a line, or JSON Lines, whose texts may hold line breaks. Default: jsonl for a name that "
        "ends in .jsonl or .ndjson, or else lines.",
        choices=("lines", "jsonl"),
    )


def lines_of(path: str, encoding: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        yield _checked(line.removesuffix("\n"), path, number)


def blocks_of(path: str, files: LineFormat, key: str) -> Iterator[list[str]]:
    """A file's texts, many at a time unless someone is typing them. In JSON Lines they are under `key`."""
    path = os.path.expanduser(path)  # noqa: PTH111
    is_json = files.format == "jsonl" if files.format else suffix_of(path) in (".jsonl", ".ndjson")
    most = 1 if path == STANDARD_INPUT and sys.stdin.isatty() else _BLOCK_TEXTS
    block, size = [], 0
    for text in _values(path, files.encoding, key) if is_json else lines_of(path, files.encoding):
        block.append(text)
        size += len(text)
        if len(block) == most or size >= _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    yield block


def json_line(row: dict[str, Any]) -> str:
    text = to_json(row, ensure_ascii=False).removesuffix("\n")
    return _LINE_SEPARATORS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _values(path: str, encoding: str, key: str) -> Iterator[str]:
    for number, fields in json_records(read_lines(path, encoding), [key], display_name(path)):
        for text in fields:  # An empty line has none.
            if not isinstance(text, str):
                raise UsageError(
                    f'{display_name(path)}, line {number}: expected a string under "{key}". '
                    "To read each line as it stands, give --format=lines"
                )
            yield _checked(text, path, number)


def _checked(text: str, path: str, number: int) -> str:
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(
            f"{display_name(path)}, line {number}: longer than the limit of {_MAX_CHARACTERS:,} characters"
        )
    return text
