"""Saying why bytes are not text."""

import contextlib
import re
from collections.abc import Callable, Iterator

from seqjax.errors import UsageError

_ADVICE = "Name the file's encoding with --encoding (for example cp1252, latin-1 or utf-16)"
_GZIP_MAGIC = b"\x1f\x8b"


@contextlib.contextmanager
def decoding(name: str, encoding: str, lines_read: Callable[[], int] = lambda: 0) -> Iterator[None]:
    """Reports a failure to decode with its file and line."""
    try:
        "".encode(encoding)
    except LookupError as error:
        raise UsageError(f"--encoding={encoding}: no such text encoding. {_ADVICE}") from error
    try:
        yield
    except UnicodeDecodeError as error:
        if error.object.startswith(_GZIP_MAGIC):
            raise UsageError(f"{name} is compressed with gzip. Unpack it first") from error
        line = lines_read() + len(re.findall(b"\r\n?|\n", error.object[: error.start])) + 1
        byte = error.object[error.start]
        raise UsageError(
            f"{name}, line {line}: cannot decode byte 0x{byte:02x} as {encoding}. {_ADVICE}"
        ) from error
    except UnicodeError as error:
        raise UsageError(f"{name} is not {encoding}: {error}. {_ADVICE}") from error


def check_is_text(text: str, name: str, encoding: str) -> None:
    if "\0" in text:
        raise UsageError(f"{name} holds NUL characters, so it is binary or not {encoding}. {_ADVICE}")
