"""Reading text files."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from seqjax.errors import UsageError

MAX_FILE_BYTES = 2**30

_ADVICE = "Name the file's encoding with --encoding (for example cp1252, latin-1 or utf-16)"


@dataclasses.dataclass(frozen=True)
class Text:
    """Text with LF line ends, and the sha256 of each file that it came from."""

    name: str
    content: str
    files: dict[str, str] = dataclasses.field(default_factory=dict)

    def sha256(self) -> str:
        """Identifies the content, however it was encoded and wherever it was stored."""
        return hashlib.sha256(self.content.encode()).hexdigest()

    def hold_out_last_tenth(self, whole_words: bool) -> tuple["Text", "Text"]:
        cut = len(self.content) * 9 // 10
        if whole_words and (space := re.compile(r"\s").search(self.content, cut)):
            cut = space.start()
        return Text(self.name, self.content[:cut]), Text(f"the last tenth of {self.name}", self.content[cut:])


def read_text(paths: Sequence[str | os.PathLike[str]], encoding: str = "utf-8") -> Text:
    """Reads files one after another, each starting on a new line."""
    contents: list[str] = []
    files = {}
    for path in map(Path, paths):
        data = _read_bytes(path)
        if contents and not contents[-1].endswith("\n"):
            contents.append("\n")
        contents.append(_decode(data, path, encoding))
        files[str(path)] = hashlib.sha256(data).hexdigest()
    return Text(", ".join(files), "".join(contents), files)


def with_lf_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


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


def _read_bytes(path: Path) -> bytes:
    too_large = UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20:,} MiB")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise too_large
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size to ask for.
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    return data


def _decode(data: bytes, path: Path, encoding: str) -> str:
    with decoding(str(path), encoding):
        text = with_lf_line_ends(data.decode(encoding).removeprefix("\ufeff"))
    check_is_text(text, str(path), encoding)
    if not text or text.isspace():
        raise UsageError(f"{path} is empty" + (", but for white space" if text else ""))
    return text
