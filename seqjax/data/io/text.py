"""Finding text files, and streaming them: by line, or a block at a time."""

import bz2
import contextlib
import dataclasses
import functools
import glob
import gzip
import hashlib
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from seqjax.data.io.progress import progress
from seqjax.errors import UsageError

STANDARD_INPUT = "-"
MAX_LINE_LENGTH = 2**24
MAX_FILE_BYTES = 2**36  # after any decompression
MAX_PIPE_BYTES = 2**30

_BLOCK = 2**20
_LINES_BETWEEN_REPORTS = 1024
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ADVICE = (
    "Name the file's encoding with --encoding (for example cp1252, latin-1 or utf-16). "
    f"The name of a compressed file ends in one of {', '.join(DECOMPRESSORS)}"
)


def display_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def suffix_of(path: str) -> str:
    """In lower case, and without that of any compression."""
    name = Path(path.lower())
    return (name.with_suffix("") if name.suffix in DECOMPRESSORS else name).suffix


def read_lines(path: str, encoding: str) -> Iterator[str]:
    """Lines that end in LF, but for the last. As for `wc -l`, a stray carriage return ends no line."""
    name = display_name(path)
    with (
        reading(name),
        contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else Path(path).open("rb") as raw,
        _decoded(raw, name, encoding, keep_stray_returns=True) as (file, report),
    ):
        for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise UsageError(
                    f"{name}, line {number}: longer than the limit of {MAX_LINE_LENGTH:,} characters"
                )
            if not line.isascii() or "\0" in line:
                _check_is_text(line, name, number, encoding)
                line = line.removeprefix("\ufeff")  # On any line, for files that were joined.
            if not number % _LINES_BETWEEN_REPORTS:
                report()
            yield line.strip("\r\n") + "\n" if "\r" in line else line


def find_files(path: Path) -> list[Path]:
    """The file itself, or in order of name the visible files that a directory holds or a pattern matches."""
    if path.is_dir():
        pattern = f"{glob.escape(str(path))}/**"
    elif not path.exists() and glob.escape(str(path)) != str(path):
        pattern = str(path)
    else:
        return [path]
    # Unlike pathlib's, this glob takes absolute patterns and leaves hidden files out.
    found = [file for file in sorted(map(Path, glob.glob(pattern, recursive=True))) if not file.is_dir()]  # noqa: PTH207
    if not found:
        raise UsageError(f"{path} {'holds' if path.is_dir() else 'matches'} no files")
    return found


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A file that gives the same text each time that it is read."""

    path: Path
    encoding: str
    stamp: tuple[int, int] | None  # size and time of writing
    piped: bytes | None  # A pipe can be read only once, so its bytes are kept.

    @classmethod
    def find(cls, path: Path, encoding: str) -> Self:
        """Checks that the file starts as text, and is not too large."""
        with reading(str(path)):
            if path.is_file():
                file, size, limit = cls(path, encoding, _stamp(path), None), _stamp(path)[0], MAX_FILE_BYTES
            else:
                with path.open("rb") as pipe:
                    piped = pipe.read(MAX_PIPE_BYTES + 1)
                file, size, limit = cls(path, encoding, None, piped), len(piped), MAX_PIPE_BYTES
        _check_size(path, size, limit)
        next(file.pieces(), None)
        return file

    def sha256(self) -> str:
        with reading(str(self.path)), self._open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def pieces(self) -> Iterator[str]:
        """The text, with LF line ends and no byte-order mark, in pieces that are not empty."""
        name, line, size = str(self.path), 1, 0
        with reading(name), self._open() as raw, _decoded(raw, name, self.encoding) as (file, report):
            while True:
                piece = file.read(_BLOCK)
                if self.stamp and self.stamp != _stamp(self.path):
                    raise UsageError(f"{name} changed while it was being read")
                if not piece:
                    break
                _check_is_text(piece, name, line, self.encoding)
                _check_size(self.path, size + len(piece), MAX_FILE_BYTES)
                report()
                if text := piece if size else piece.removeprefix("\ufeff"):
                    yield text
                line, size = line + piece.count("\n"), size + len(piece)

    def _open(self) -> Any:
        return self.path.open("rb") if self.piped is None else io.BytesIO(self.piped)


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Reports why a file's bytes cannot be had."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None):
            raise UsageError(f"cannot read {name}: {cause}") from error
        raise UsageError(f"{name} is not a whole {Path(name).suffix} file: {error}") from error


@contextlib.contextmanager
def _decoded(
    raw: Any, name: str, encoding: str, keep_stray_returns: bool = False
) -> Iterator[tuple[io.TextIOWrapper, Callable[[], None]]]:
    """The text of `raw`, and a function that logs how much of it has been read."""
    try:
        "".encode(encoding)
    except LookupError as error:
        raise UsageError(f"--encoding={encoding}: no such text encoding. {_ADVICE}") from error
    size = Path(name).stat().st_size if Path(name).is_file() else 0
    show, decompress = progress(f"Reading {name}", size), DECOMPRESSORS.get(Path(name).suffix.lower())
    # A second buffer on a pipe would wait to be filled.
    is_pipe = not (decompress or raw.seekable())
    data = raw if is_pipe else io.BufferedReader(decompress(raw) if decompress else raw, 2**16)
    start = data.peek()
    # Where carriage returns are the line ends, they far outnumber line feeds.
    only_lf = keep_stray_returns and start.count(b"\r") < 3 * start.count(b"\n")
    # Bytes that do not decode become surrogates, so that the message can give their line.
    file = io.TextIOWrapper(data, encoding, "surrogateescape", "\n" if only_lf else None)
    try:
        yield file, lambda: show(size and raw.tell())
    except UnicodeError as error:
        raise UsageError(f"{name} is not {encoding}: {error}. {_ADVICE}") from error
    finally:
        if not raw.closed and file.detach() is not raw:  # Or they would close standard input.
            data.detach()


def _check_is_text(text: str, name: str, first_line: int, encoding: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line, byte = first_line + text.count("\n", 0, error.start), ord(text[error.start]) % 256
        raise UsageError(
            f"{name}, line {line}: cannot decode byte 0x{byte:02x} as {encoding}. {_ADVICE}"
        ) from error
    if "\0" in text:
        raise UsageError(f"{name} holds NUL characters, so it is binary or not {encoding}. {_ADVICE}")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise UsageError(f"{path} is larger than the limit of {limit // 2**30} GiB")
