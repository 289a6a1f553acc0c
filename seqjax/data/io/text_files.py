"""Finding text files, and decoding them a block at a time."""

import codecs
import contextlib
import dataclasses
import glob
import gzip
import hashlib
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from seqjax.data.io.decoding import check_is_text, decoding
from seqjax.errors import UsageError

MAX_FILE_BYTES = 2**36  # after any decompression
MAX_PIPE_BYTES = 2**30

_BLOCK = 2**20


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
    path: Path
    encoding: str
    stamp: tuple[int, int] | None  # size and time of writing
    piped: bytes | None  # A pipe can be read only once, so its bytes are kept.

    @classmethod
    def find(cls, path: Path, encoding: str) -> Self:
        """Checks that the file starts as text, and is not too large."""
        with _reading(path):
            if path.is_file():
                file, size, limit = cls(path, encoding, _stamp(path), None), _stamp(path)[0], MAX_FILE_BYTES
            else:
                with path.open("rb") as pipe:
                    piped = pipe.read(MAX_PIPE_BYTES + 1)
                file, size, limit = cls(path, encoding, None, piped), len(piped), MAX_PIPE_BYTES
        _check_size(path, size, limit)
        next(file.pieces(), None)
        return file

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    def sha256(self) -> str:
        with _reading(self.path), self._open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def pieces(self) -> Iterator[str]:
        """The text, with LF line ends and no byte-order mark, in pieces that are not empty."""
        name, lines, started = str(self.path), 0, False
        with decoding(name, self.encoding, lambda: lines), _reading(self.path), self._open() as raw:
            file = gzip.open(raw) if self.is_compressed else raw  # noqa: SIM115
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self.encoding)(), True)
            for count in itertools.count():
                block = file.read(_BLOCK)
                if self.stamp and self.stamp != _stamp(self.path):
                    raise UsageError(f"{name} changed while it was being read")
                _check_size(self.path, count * _BLOCK if block else 0, MAX_FILE_BYTES)
                piece = decoder.decode(block, final=not block)
                piece, started = piece if started else piece.removeprefix("\ufeff"), started or bool(piece)
                check_is_text(piece, name, self.encoding)
                lines += piece.count("\n")
                if piece:
                    yield piece
                if not block:
                    break

    def _open(self) -> Any:
        return self.path.open("rb") if self.piped is None else io.BytesIO(self.piped)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise UsageError(f"{path} is larger than the limit of {limit // 2**30} GiB")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is not a whole gzip file: {error}") from error
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
