"""Numeric sequences from `.npz` files."""

import zipfile
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from seqjax.errors import UsageError, listed

MAX_ARCHIVE_BYTES = 2**33

_LENGTHS = ("lengths", "length", "lens", "seq_len", "seq_lens", "seq_lengths")
_LABELS = ("labels", "label", "y")


class Archive:
    """Sequences `[N, T, D]`, their lengths if they are padded, and further arrays with a value for each."""

    def __init__(
        self, path: str, sequences_name: str | None, renaming: bool = True, vectors: bool = False
    ) -> None:
        """`renaming` is whether flags can name arrays. With `vectors`, `[N, D]` is sequences of one step."""
        self.path, self._arrays = path, _load(path)
        if vectors and not any(array.ndim == 3 for array in self._arrays.values()):
            for name, array in self._arrays.items():
                if array.ndim == 2 and array.dtype.kind in "biuf" and name.casefold() not in _LENGTHS:
                    self._arrays[name] = array[:, None]
        self._used: set[str] = set()
        cubes = [name for name, array in self._arrays.items() if array.ndim == 3]
        if sequences_name is None and len(cubes) != 1:
            raise UsageError(
                f"{path} should hold one array of shape {'[N, D] or ' * vectors}[N, T, D], "
                f"and holds {self._contents()}. "
                + ("--text_column names the sequences, and " if renaming else "")
                + "x[..., None] makes [N, T] into [N, T, 1]"
            )
        self.sequences_name = sequences_name or cubes[0]
        self._padded = self._array(self.sequences_name, "text_column")
        if self._padded.ndim != 3 or self._padded.dtype.kind not in "biuf" or not self._padded.size:
            raise UsageError(
                f"{path}: {self.sequences_name!r} is {self._padded.dtype} of shape {self._padded.shape}; "
                "expected numbers of shape [N, T, D]"
            )

    def sequences(self) -> list[np.ndarray]:
        """Each row's real steps."""
        count, steps, _ = self._padded.shape
        name = self._first(_LENGTHS)
        lengths = np.full(count, steps) if name is None else self._vector(name)
        if lengths.dtype.kind not in "iuf":
            raise UsageError(f"{self.path}: {name!r} is {lengths.dtype}; expected whole numbers")
        rows = []
        for index, (row, length) in enumerate(zip(self._padded, lengths.tolist(), strict=True)):
            if not 0 <= length <= steps or length != int(length):
                raise UsageError(f"{self.path}, row {index}: a length of {length}; expected 0 to {steps}")
            rows.append(row[: int(length)])
            if not np.isfinite(rows[-1]).all():
                raise UsageError(
                    f"{self.path}, row {index}: NaN or infinity within its {length} steps. "
                    'If that is padding, give the real lengths in an array named "lengths"'
                )
        return rows

    def labels(self, name: str | None, usual_names: Sequence[str] = _LABELS) -> list[str]:
        return self.column(name or self._first(usual_names) or usual_names[0], "label_column")

    def numbers(self, name: str, width: int) -> np.ndarray:
        """`width` finite numbers for each row."""
        values, shape = self._array(name, ""), (len(self._padded), width)
        fits = values.shape == shape or (width == 1 and values.shape == shape[:1])
        if not (fits and values.dtype.kind in "biuf" and np.isfinite(values).all()):
            raise UsageError(
                f"{self.path}: {name!r} is {values.dtype} of shape {values.shape}; "
                f"expected finite numbers of shape {shape}"
            )
        return values.reshape(shape).astype(np.float32)

    def unused(self) -> list[str]:
        return [name for name in self._arrays if name not in self._used]

    def column(self, name: str, flag: str = "") -> list[str]:
        """A value for each row, as a table would spell it."""
        values = self._vector(name, flag)
        if values.dtype.kind == "f":
            return ["" if np.isnan(value) else str(value).removesuffix(".0") for value in values]
        texts = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values.astype(str)
        return [text.strip() for text in texts.tolist()]

    def _vector(self, name: str, flag: str = "") -> np.ndarray:
        values, count = self._array(name, flag), len(self._padded)
        if values.shape not in ((count,), (count, 1)):
            raise UsageError(f"{self.path}: {name!r} has shape {values.shape}; expected ({count},)")
        return values.reshape(count)

    def _array(self, name: str, flag: str) -> np.ndarray:
        found = self._first([name, name.casefold()])
        if found is None:
            raise UsageError(
                f"{self.path} has no array {name!r}; it holds {self._contents()}"
                + (f". Name one with --{flag}" if flag else "")
            )
        self._used.add(found)
        return self._arrays[found]

    def _first(self, names: Iterable[str]) -> str | None:
        spellings = {name.casefold(): name for name in self._arrays} | {name: name for name in self._arrays}
        return next((spellings[name] for name in names if name in spellings), None)

    def _contents(self) -> str:
        return listed(f"{name} {list(array.shape)}" for name, array in self._arrays.items()) or "nothing"


def _load(path: str) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_ARCHIVE_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                return {name: np.asarray(array) for name, array in arrays.items()}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UsageError(f"{path} is not a whole .npz file ({error}). numpy.savez writes one") from error
    except ValueError as error:
        raise UsageError(
            f"{path}: {error}. Pickles can run code, so they are never loaded: save numbers padded "
            "to [N, T, D], and labels as integers or with astype(str)"
        ) from error
    raise UsageError(f"{path} unpacks to more than the limit of {MAX_ARCHIVE_BYTES // 2**30} GiB")
