"""What recordings and pictures share: a kind of file, and arrays that stay on disk."""

import dataclasses
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqjax.data.batching import LazyRows
from seqjax.data.cache import cached_file

_SIZE_BYTES = 8
_ROUNDING = 1e-6


@dataclasses.dataclass(frozen=True)
class FileKind:
    """Of the files that a table's column names."""

    noun: str
    suffixes: tuple[str, ...]  # by which one such file is told from a table
    check: Callable[[Path], object]  # It raises a `UsageError` for what the file's header shows.
    library: str | None = None  # that reads them, if it is not always installed


class StoredArrays:
    """An array for each row, read from disk when it is asked for. They differ only in their first axis.

    `make` gives the distinct arrays, and `numbers` says which is each row's. With a `key`, which is all that
    they depend on, they are cached. `refill` replaces what the cache has.
    """

    def __init__(
        self,
        make: Callable[[], Iterable[np.ndarray]],
        numbers: np.ndarray,
        key: Sequence[Any] | None,
        refill: bool = False,
    ) -> None:
        if key is None:
            file: Any = tempfile.TemporaryFile()  # noqa: SIM115
            size = sum(map(file.write, _blocks(make())))
            file.flush()
        else:
            file, size = cached_file("media", key, lambda: _blocks(make()), refill)
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        start = int.from_bytes(self._read(size - _SIZE_BYTES, _SIZE_BYTES))
        index = json.loads(self._read(start, size - _SIZE_BYTES - start))
        self._step = np.zeros(index["shape"], index["dtype"])
        lengths = np.array(index["lengths"], np.int64)
        self._starts = (np.cumsum(lengths) - lengths)[numbers] * self._step.nbytes
        self.lengths = lengths[numbers].astype(np.int32)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> np.ndarray:
        content = self._read(int(self._starts[row]), int(self.lengths[row]) * self._step.nbytes)
        return np.frombuffer(content, self._step.dtype).reshape(-1, *self._step.shape)

    def holds(self, row: int, array: np.ndarray) -> bool:
        """Up to rounding, in which a network's features differ from one machine to the next."""
        stored = self[row]
        if (stored.shape, stored.dtype) != (array.shape, array.dtype):
            return False
        if not np.issubdtype(stored.dtype, np.inexact):
            return stored.tobytes() == array.tobytes()
        scale = float(np.abs(stored[np.isfinite(stored)]).max(initial=0))
        share = max(2 * float(np.finfo(stored.dtype).eps), _ROUNDING)
        return np.allclose(array, stored, share, _ROUNDING * scale, equal_nan=True)

    def padded(self, rows: np.ndarray, width: int) -> np.ndarray:
        """These rows as `[len(rows), width, ...]`, with zeros after each one's end."""
        padded = np.zeros((len(rows), width, *self._step.shape), self._step.dtype)
        for place, row in zip(padded, rows, strict=True):
            place[: self.lengths[row]] = self[row]
        return padded

    def stacked(self) -> LazyRows:
        """For arrays of one shape, which are no sequences."""
        return LazyRows(len(self), lambda rows: self.padded(rows, self.lengths[0]))

    def _read(self, start: int, size: int) -> bytes:
        # The pages of a mapped file would count as the process's memory.
        return os.pread(self._descriptor, size, start)


def _blocks(arrays: Iterable[np.ndarray]) -> Iterator[bytes]:
    """The arrays, then an index of them, and last where that starts."""
    lengths, size, step = [], 0, None
    for array in arrays:
        own = {"shape": array.shape[1:], "dtype": array.dtype.str}
        if own != (step := step or own):
            raise ValueError(f"one file gave steps of {step}, and another of {own}; expected the same")
        lengths.append(len(array))
        size += array.nbytes
        yield array.tobytes()
    yield json.dumps({**(step or {}), "lengths": lengths}).encode() + size.to_bytes(_SIZE_BYTES)
