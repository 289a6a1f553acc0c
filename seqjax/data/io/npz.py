"""Numeric sequences from `.npz` files."""

import zipfile
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from seqjax.data.io.text import reading
from seqjax.errors import UsageError, listed

MAX_ARCHIVE_BYTES = 2**33

_LENGTHS = ("lengths", "length", "lens", "seq_len", "seq_lens", "seq_lengths", "sequence_lengths")
_ANSWERS = ("label", "labels", "y", "target", "targets")


def read_archive(path: str, wanted: Collection[str] = (), vectors: bool = False) -> dict[str, Any]:
    """The arrays that have a value for each row. Those of shape `[N, T, D]` come first, without padding.

    The `wanted` arrays must have one. With `vectors`, `[N, D]` is sequences of one step.
    """
    columns = as_columns(path, arrays := _load(path), wanted, vectors)
    if not any(name.casefold() in _LENGTHS for name in arrays):
        sequences = [x for x in arrays.values() if x.ndim == 3 and x.dtype.kind in "biuf" and x.size]
        unused = {name: x for name, x in arrays.items() if name.casefold() not in wanted}
        for padded in sequences:
            check_no_lengths(path, padded, unused, 'give their lengths in an array named "lengths"')
    return columns


def check_no_lengths(path: str, padded: np.ndarray, unused: dict[str, np.ndarray], advice: str) -> None:
    """Lengths or a mask that go unused would leave the padding to be read as steps."""
    for name, x in unused.items():
        if name.casefold() not in _ANSWERS and _marks_padding(x, padded):
            raise UsageError(
                f"{path}: {name!r} is not used, and may mark the padding of the rows. If it does, {advice}. "
                "If not, leave it out, or give it a role with a flag such as --label_column"
            )


def _marks_padding(x: np.ndarray, padded: np.ndarray) -> bool:
    count, steps = padded.shape[:2]
    if x.dtype.kind not in "biuf" or steps < 2:
        return False
    if x.shape == (count, steps) and np.isin(x, (0, 1)).all():
        return bool(np.count_nonzero(np.diff(x), axis=1).max() == 1)
    if x.shape not in ((count,), (count, 1)) or not (x == np.abs(np.trunc(1.0 * x))).all() or x.max() < 2:
        return False
    beyond = np.arange(steps) >= x.reshape(count, 1)
    # Rows that were cut to fit may have kept their full lengths.
    return bool(beyond.any() and (x.max() <= steps or np.ptp(padded[beyond].astype(float)) == 0))


def as_columns(
    path: str, arrays: dict[str, np.ndarray], wanted: Collection[str] = (), vectors: bool = False
) -> dict[str, Any]:
    """As `read_archive`, of arrays in memory. `path` names them in messages."""
    lengths_name = next((name for name in arrays if name.casefold() in _LENGTHS), None)
    numeric = {
        name: array
        for name, array in arrays.items()
        if array.dtype.kind in "biuf" and array.size and name != lengths_name
    }
    padded = {name: array for name, array in numeric.items() if array.ndim == 3}
    if vectors and not padded:
        padded = {name: array[:, None] for name, array in numeric.items() if array.ndim == 2}
    padded = {name: array for name, array in padded.items() if name.casefold() in wanted} or padded
    if not padded:
        contents = listed(f"{name} {list(array.shape)}" for name, array in arrays.items()) or "nothing"
        raise UsageError(
            f"{path} should hold one array of shape {'[N, D] or ' * vectors}[N, T, D], and holds {contents}. "
            "x[..., None] makes [N, T] into [N, T, 1]"
        )
    count = len(next(iter(padded.values())))
    columns = {}
    for name, array in arrays.items():
        array = np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
        if array.shape[:1] == (count,):
            columns[name] = array.reshape(count) if array.shape[1:] == (1,) else array
        elif name == lengths_name or name.casefold() in wanted:
            raise UsageError(f"{path}: {name!r} has shape {array.shape}; expected ({count},)")
    lengths = columns.pop(lengths_name) if lengths_name else None
    if lengths is not None and (lengths.ndim != 1 or lengths.dtype.kind not in "iuf"):
        raise UsageError(f"{path}: {lengths_name!r} should hold a whole number for each row")
    sequences = {name: _unpadded(path, array, lengths) for name, array in padded.items() if name in columns}
    return sequences | {name: array for name, array in columns.items() if name not in sequences}


def read_tokens(path: str) -> dict[str, Any]:
    """As `read_archive`, where the sequences are `[N, T]`. Any "targets" stay as they are."""
    arrays = _load(path)
    tokens = [
        name for name, x in arrays.items() if name.casefold() not in ("targets", *_LENGTHS) and x.ndim > 1
    ]
    if len(tokens) != 1 or arrays[tokens[0]].ndim != 2 or not arrays[tokens[0]].size:
        contents = listed(f"{name} {list(array.shape)}" for name, array in arrays.items()) or "nothing"
        raise UsageError(f"{path} should hold one array of tokens, of shape [N, T], and holds {contents}")
    others = [
        name
        for name, x in arrays.items()
        if x.ndim == 1 and x.dtype.kind in "iu" and name.casefold() != "targets"
    ]
    if others and not any(name.casefold() in _LENGTHS for name in others):
        raise UsageError(
            f'{path}: if {others[0]!r} holds the lengths of the rows, name it "lengths". If not, leave it out'
        )
    columns = as_columns(path, arrays | {tokens[0]: arrays[tokens[0]][..., None]})
    targets = {name: x for name, x in arrays.items() if name.casefold() == "targets"}
    return {tokens[0]: [row[:, 0] for row in columns[tokens[0]]]} | targets


def read_arrays(path: str) -> np.ndarray | dict[str, np.ndarray]:
    """The array of a .npy file, or those of a .npz file by name, as they are."""
    if not path.lower().endswith(".npy"):
        return _load(path)
    with reading(path):
        try:
            return np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise UsageError(f"{path} is not a whole .npy file of numbers: {error}") from error


def _unpadded(path: str, padded: np.ndarray, lengths: np.ndarray | None) -> list[np.ndarray]:
    rows, steps = [], padded.shape[1]
    for index, row in enumerate(padded):
        length = steps if lengths is None else lengths[index].item()
        if not 0 <= length <= steps or length != int(length):
            raise UsageError(f"{path}, row {index}: a length of {length}; expected 0 to {steps}")
        rows.append(row[: int(length)])
        if not np.isfinite(rows[-1]).all():
            raise UsageError(
                f"{path}, row {index}: NaN or infinity within its {length} steps. "
                'If that is padding, give the real lengths in an array named "lengths"'
            )
    return rows


def _load(path: str) -> dict[str, np.ndarray]:
    with reading(path):
        try:
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            if size <= MAX_ARCHIVE_BYTES:
                with np.load(path, allow_pickle=False) as arrays:
                    return {name: np.asarray(array) for name, array in arrays.items()}
        except (zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{path} is not a whole .npz file ({error}). numpy.savez writes one") from error
        except ValueError as error:
            raise UsageError(
                f"{path}: {error}. Pickles can run code, so they are never loaded: save numbers padded "
                "to one length, and labels as integers or with astype(str)"
            ) from error
    raise UsageError(f"{path} unpacks to more than the limit of {MAX_ARCHIVE_BYTES // 2**30} GiB")
