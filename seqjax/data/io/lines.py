"""Streaming a text file's lines."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path

from seqjax.data.io.decoding import check_is_text, decoding
from seqjax.errors import UsageError

STANDARD_INPUT = "-"
MAX_LINE_LENGTH = 2**24


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def read_lines(path: str, encoding: str) -> Iterator[str]:
    """Lines that end in LF, whatever the file's line ends. The last may have no end."""
    name, count = display_name(path), 0
    with contextlib.ExitStack() as stack, decoding(name, encoding, lines_read=lambda: count):
        try:
            data = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(Path(path).open("rb"))
        except OSError as error:
            raise UsageError(f"cannot read {name}: {error.strerror}") from error
        file = io.TextIOWrapper(data, encoding)
        stack.callback(lambda: data.closed or file.detach())  # Or it would close standard input.
        while line := file.readline(MAX_LINE_LENGTH + 1):
            count += 1
            check_is_text(line, name, encoding)
            if len(line) > MAX_LINE_LENGTH:
                raise UsageError(
                    f"{name}, line {count}: longer than the limit of {MAX_LINE_LENGTH:,} characters"
                )
            yield line.removeprefix("\ufeff")
