"""Results that take long to make from files, kept in $SEQJAX_CACHE.

They give their data away, so only the user may read the cache.
"""

import contextlib
import errno
import functools
import hashlib
import json
import logging
import os
import socket
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

# Raise it when the same key would give other bytes.
_VERSION = 2
_BLOCK = 2**22
_CHECKSUM_BYTES = 4
_PRIVATE_FILE, _PRIVATE_FOLDER, _FOR_OTHERS = 0o600, 0o700, 0o077

_log = logging.getLogger(__name__)


def cached_bytes(key: Sequence[Any], make: Callable[[], Iterable[bytes]]) -> np.ndarray:
    """The content of `cached_file`, mapped into memory."""
    file, size = cached_file("text", key, make)
    with file:
        return np.asarray(np.memmap(file, np.uint8, "r"))[:size]


def cached_file(
    folder: str, key: Sequence[Any], make: Callable[[], Iterable[bytes]], refill: bool = False
) -> tuple[BinaryIO, int]:
    """An open file that starts with the blocks of `make`, and their size.

    `key` is everything that they depend on, and must suit JSON. An entry ends in a checksum, so one that was
    cut short or damaged is made again. So is any, with `refill`.
    """
    import filelock

    name = hashlib.sha256(json.dumps([_VERSION, *key]).encode()).hexdigest()
    path = cache_folder(folder) / name
    lock = filelock.FileLock(path.with_suffix(".lock"), mode=_PRIVATE_FILE)
    try:
        make_private(path.parent)
        if not refill and _is_whole(path):
            return _opened(path)
        lock.acquire()
    except OSError as error:
        _warn_once(
            f"Nothing is cached, since {path.parent} cannot be used ({error.strerror}). Set SEQJAX_CACHE."
        )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            return _opened(_write(Path(directory) / name, make()))
    try:
        return _opened(path if not refill and _is_whole(path) else _write(path, make()))
    finally:
        lock.release()


def cached_json(key: Sequence[Any], make: Callable[[], Any]) -> Any:
    return json.loads(cached_bytes(key, lambda: [json.dumps(make()).encode()]).tobytes())


def cache_folder(name: str) -> Path:
    import pooch

    return Path(os.environ.get("SEQJAX_CACHE") or pooch.os_cache("seqjax")).expanduser() / name


def make_private(directory: Path) -> None:
    """Creates `directory`, or closes it and its entries to other users."""
    directory.parent.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    directory.mkdir(_PRIVATE_FOLDER, exist_ok=True)
    if directory.stat().st_uid != os.getuid():
        raise PermissionError(errno.EPERM, "it belongs to another user")
    for path in (directory, *directory.glob("[0-9a-f]" * 64 + "*")):
        with contextlib.suppress(FileNotFoundError):  # Another process has finished its entry.
            if (mode := path.stat().st_mode) & _FOR_OTHERS and (path == directory or not path.is_symlink()):
                path.chmod(mode & ~_FOR_OTHERS)
    if directory.stat().st_mode & _FOR_OTHERS:
        raise PermissionError(errno.EPERM, "its file system cannot keep it private")


def _write(path: Path, blocks: Iterable[bytes]) -> Path:
    # The lock may not reach other machines, which then write the same bytes to files of their own.
    partial, checksum = path.with_suffix(f".{socket.gethostname()}.partial"), zlib.crc32(path.name.encode())
    try:
        with open(partial, "wb", opener=functools.partial(os.open, mode=_PRIVATE_FILE)) as file:
            for block in blocks:
                file.write(block)
                checksum = zlib.crc32(block, checksum)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))
        return partial.replace(path)
    except OSError as error:
        raise OSError(
            f"cannot write to {path.parent}: {error.strerror}. Make room, or set SEQJAX_CACHE"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _is_whole(path: Path) -> bool:
    checksum = zlib.crc32(path.name.encode())
    try:
        size = path.stat().st_size - _CHECKSUM_BYTES
        with path.open("rb") as file:
            for done in range(0, size, _BLOCK):
                checksum = zlib.crc32(file.read(min(_BLOCK, size - done)), checksum)
            return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)
    except OSError:
        return False


def _opened(path: Path) -> tuple[BinaryIO, int]:
    file = path.open("rb")
    return file, os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES


@functools.cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)
