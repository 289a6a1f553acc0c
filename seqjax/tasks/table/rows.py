"""The rows of a task's tables: texts, and files that have been found, checked and hashed."""

import contextlib
import dataclasses
import logging
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from seqjax.data.io.hashes import content_hash
from seqjax.data.io.progress import progress
from seqjax.data.media import FileKind, StoredArrays
from seqjax.data.splits import row_keys
from seqjax.errors import UsageError, shortened

_log = logging.getLogger(__name__)

_LOW_HALF = np.uint64(2**32 - 1)
# With more copies among distinct files, there are few possible inputs, and two splits share some by chance.
_MAX_COPIES_IF_UNIQUE = 0.5
_RECHECKED_FILES = 8


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns to read, by the names that the task has for them."""

    inputs: Sequence[Sequence[str]]  # For each, the table has one of these.
    output: str | None
    kinds: Mapping[str, FileKind]  # of those that name files
    names: Mapping[str, Sequence[str]]  # that the table may have for each, best first
    flagged: frozenset[str] = frozenset()  # those that a flag names


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """`rows["caption"]` is a column's texts, and `rows["image"]` a column's paths.

    Attributes:
      columns: the table's name for each column, with the inputs first.
    """

    name: str
    columns: dict[str, str]
    layout: Layout
    files: dict[str, str]  # the sha256 of each table
    _frame: pd.DataFrame  # with "origin" and "place", and for files "path:NAME" and "sha256:NAME"

    def __len__(self) -> int:
        return len(self._frame)

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def __getitem__(self, column: str) -> list[Any]:
        return self._frame[f"path:{column}" if column in self.layout.kinds else f"text:{column}"].tolist()

    def lines(self, column: str) -> list[str]:
        """A column's texts, each on one line and with single spaces."""
        return [" ".join(text.split()) for text in self[column]]

    def cells(self, column: str) -> list[str]:
        """As the table has them."""
        return self._frame[f"text:{column}"].tolist()

    def error(self, row: int | np.integer, cause: str) -> UsageError:
        """To raise. It names the table and the line."""
        return UsageError(f"{self._frame['place'].iloc[row]}: {cause}")

    def check_known(self, unknown_share: float, what: str) -> None:
        """For training rows: warns if the model lacks some of `what` they hold, and raises for most."""
        message = (
            f"{self.name}: {unknown_share:.1%} of its {what} are not in the model's vocabulary, so it cannot "
            "learn them. The vocabulary is limited by --vocab_size, or comes from --init_from"
        )
        if unknown_share > 0.5:
            raise UsageError(message)
        if unknown_share:
            _log.warning("%s.", message)

    def numbered(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """A number for each row, which those with the same content share, and each number's first row."""
        numbers = pd.factorize(self._content(column))[0]
        return numbers, np.unique(numbers, return_index=True)[1]

    def read_files(
        self, column: str, read: Callable[[Path], np.ndarray], key: Any, *, _recheck: bool = True
    ) -> StoredArrays:
        """Each row's `read(path)`. `key` suits JSON, and holds the settings that this depends on.

        The arrays are cached on disk, unless the rows are only to be predicted. An edit of `read` shows in
        its code, and one of what it calls in a few files that are read again.
        """
        (numbers, firsts), paths, kind = self.numbered(column), self[column], self.layout.kinds[column]
        is_fresh = False

        def read_row(row: int) -> np.ndarray:
            with naming(self._frame["place"].iloc[row], kind, paths[row]):
                return read(paths[row])

        def make() -> Iterator[np.ndarray]:
            nonlocal is_fresh
            is_fresh, show = True, progress(f"Reading the {kind.noun}s of {self.name}", len(firsts))
            for done, row in enumerate(firsts):
                show(done)
                yield read_row(row)

        content = content_hash(self._content(column).iloc[firsts])
        code = _code_text(getattr(read, "__code__", None))
        whole_key = [kind.noun, key, content, code] if self.layout.output else None
        stored = StoredArrays(make, numbers, whole_key)
        if is_fresh or not (_recheck and len(firsts)):
            return stored
        # From the shortest to the longest, since a limit or a padding changes only those.
        by_length = firsts[np.argsort(stored.lengths[firsts], kind="stable")]
        sample = np.unique(by_length[np.linspace(0, len(firsts) - 1, _RECHECKED_FILES).astype(int)])
        if all(stored.holds(row, read_row(row)) for row in sample):
            return stored
        _log.info("The cache holds other arrays than the %ss now give, so all are read again.", kind.noun)
        return StoredArrays(make, numbers, whole_key, refill=True)

    @property
    def inputs(self) -> list[str]:
        return [column for column in self.columns if column != self.layout.output]

    @property
    def has_one_file(self) -> bool:
        """Whether that is all of a row's input."""
        return len(self.inputs) == 1 and self.inputs[0] in self.layout.kinds

    @property
    def are_unique(self) -> bool:
        """Whether the input is one file, whose copy in another split can only be a leak."""
        first = self.inputs[0]
        fewest = (1 - _MAX_COPIES_IF_UNIQUE) * len(set(self[first]))
        return self.has_one_file and self._content(first).nunique() >= fewest

    # The rest is what reading splits and holding rows out need.

    @property
    def schema(self) -> dict[str, str]:
        return self.columns

    @property
    def origins(self) -> np.ndarray:
        return self._frame["origin"].to_numpy()

    def keys(self) -> np.ndarray:
        """The high half is of the first input alone, so a picture's questions are held out together."""
        joined = row_keys(map("|".join, zip(*map(self._content, self.inputs), strict=True)))
        return self.groups(row_keys(self._content(self.inputs[0]))) | joined & _LOW_HALF

    @staticmethod
    def groups(keys: np.ndarray) -> np.ndarray:
        return keys & ~_LOW_HALF

    def answers(self) -> list[Any]:
        return self[str(self.layout.output)]

    def classes(self) -> list[tuple[bool]]:
        return [(True,)] * len(self)  # Training needs some row.

    def take(self, chosen: np.ndarray, name: str | None = None) -> Self:
        return dataclasses.replace(self, name=name or self.name, _frame=self._frame[chosen])

    def sha256(self) -> str:
        return content_hash(cell for column in self.columns for cell in self._content(column))

    def _content(self, column: str) -> pd.Series:
        return self._frame[f"sha256:{column}" if column in self.layout.kinds else f"text:{column}"]


@contextlib.contextmanager
def naming(where: str, kind: FileKind, path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into an error that names its row."""
    try:
        yield
    except (ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        shown = repr(str(path)) if len(str(path)) < 1000 else shortened(str(path))
        raise UsageError(f"{where}: cannot use the {kind.noun} {shown}: {cause}") from error


def _code_text(code: Any) -> str:
    """A function's code or one of its constants, alike in every process and wherever it stands in a file."""
    if isinstance(code, types.CodeType):
        return repr([code.co_code, code.co_names, *map(_code_text, code.co_consts)])
    return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)
