"""The rows of a task's tables: texts, and files that have been found, checked and hashed."""

import contextlib
import dataclasses
import hashlib
import logging
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.progress import progress
from seqjax.data.io.tables import Table, TableSource, open_table, place
from seqjax.data.media import FileKind, StoredArrays
from seqjax.data.splits import row_keys
from seqjax.errors import UsageError, described, listed, shortened
from seqjax.tasks.table.config import Format

_log = logging.getLogger(__name__)

_LOW_HALF = np.uint64(2**32 - 1)
# With more copies among distinct files, there are few possible inputs, and two splits share some by chance.
_MAX_COPIES_IF_UNIQUE = 0.5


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

    def read_files(self, column: str, read: Callable[[Path], np.ndarray], key: Any) -> StoredArrays:
        """Each row's `read(path)`. `key` suits JSON, and is all that this depends on besides the file.

        The arrays are cached on disk, unless the rows are only to be predicted.
        """
        (numbers, firsts), paths, kind = self.numbered(column), self[column], self.layout.kinds[column]

        def make() -> Iterator[np.ndarray]:
            show = progress(f"Reading the {kind.noun}s of {self.name}", len(firsts))
            for done, row in enumerate(firsts):
                show(done)
                with _naming(self._frame["place"].iloc[row], kind, paths[row]):
                    array = read(paths[row])
                yield array

        content = content_hash(self._content(column).iloc[firsts])
        return StoredArrays(make, numbers, [kind.noun, key, content] if self.layout.output else None)

    @classmethod
    def read(cls, data: Any, layout: Layout, format: Format, name: str = "the input") -> Self:
        """From tables, DataFrames, dicts, or the files of the only input. `name` is for what is no file."""
        frames, names, columns, sources = [], list[str](), dict[str, str](), _sources(data, layout, name)
        for origin, source in enumerate(sources):
            table = _open(source, layout, format)
            table.name = table.name if isinstance(source, str) else name
            own = _chosen_columns(table, layout)
            layout = dataclasses.replace(layout, inputs=[[each] for each in own if each != layout.output])
            if isinstance(source, str):
                roles = ", ".join(f"the {role} in {column!r}" for role, column in own.items())
                _log.info("%s is read as %s, with %s.", table.name, table.describe(), roles)
            frames.append(_frame(table, own, layout, source).assign(origin=origin))
            columns, names = columns or own, [*names, table.name]
        frame = pd.concat(frames, ignore_index=True)
        return cls(", ".join(names), columns, layout, file_hashes(sources), frame)

    @property
    def inputs(self) -> list[str]:
        return [column for column in self.columns if column != self.layout.output]

    @property
    def are_unique(self) -> bool:
        """Whether the input is one file, whose copy in another split can only be a leak."""
        first, *others = self.inputs
        if others or first not in self.layout.kinds:
            return False
        return self._content(first).nunique() >= (1 - _MAX_COPIES_IF_UNIQUE) * len(set(self[first]))

    # The rest is what holding rows out needs.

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


def _sources(data: Any, layout: Layout, name: str) -> list[TableSource]:
    is_one = isinstance(data, str | os.PathLike | pd.DataFrame | Mapping) or not isinstance(data, Iterable)
    items = [data] if is_one else list(data)
    if items and all(isinstance(each, Mapping) for each in items):
        with contextlib.suppress(ValueError, TypeError):
            return [pd.DataFrame(data if is_one else items, dtype=object)]
    elif items and all(isinstance(each, str | os.PathLike | pd.DataFrame) for each in items):
        sources = [each if isinstance(each, pd.DataFrame) else os.fspath(each) for each in items]
        for column, kind in layout.kinds.items():
            if all(isinstance(each, str) and each.lower().endswith(kind.suffixes) for each in sources):
                if layout.output or layout.inputs[1:]:
                    raise UsageError(f"{sources[0]} is a {kind.noun}; expected a table that names it")
                return [pd.DataFrame({layout.names[column][0]: sources})]
        return sources
    raise UsageError(
        f"{name} is {described(data)}; expected paths, DataFrames, dicts or a dict of equal lists"
    )


def _open(source: TableSource, layout: Layout, format: Format) -> Table:
    """A list of the only input needs no header."""
    is_list = not (layout.output or layout.inputs[1:] or layout.flagged) and format.header is None
    names = [name for each in layout.names.values() for name in each if format.header is not False]
    header = None if is_list else format.header is not False
    return open_table(source, names, encoding=format.encoding, header=header, surely_columns=True)


def _chosen_columns(table: Table, layout: Layout) -> dict[str, str]:
    if len(table.columns) == 1 and not (table.has_names or layout.output or layout.inputs[1:]):
        return {layout.inputs[0][0]: "0"}
    found = {role: next(filter(table.has, names), names[0]) for role, names in layout.names.items()}
    chosen: dict[str, str] = {}
    for roles in [*layout.inputs, *([[layout.output]] if layout.output else [])]:
        given = [role for role in roles if role in layout.flagged]
        role, *others = given or [role for role in roles if table.has(found[role])] or roles
        if others:
            has = f"has several of the columns {listed(roles)}, and the model reads one"
            lacks = f"has none of the columns {listed(roles)}; its columns are {listed(table.columns)}"
            raise UsageError(
                f"{table.name} {has if table.has(found[role]) else lacks}. Name it with either "
                + " or ".join(f"--{each}_column" for each in roles)
            )
        position = table.position(found[role], f"{role}_column")
        if position in map(table.position, chosen.values()):
            raise UsageError(f"{table.name}: the column {found[role]!r} is named for two purposes")
        chosen[role] = found[role]
    return chosen


def _frame(table: Table, columns: Mapping[str, str], layout: Layout, source: TableSource) -> pd.DataFrame:
    if not (parts := list(table.frames([*map(table.position, columns.values())]))):
        raise UsageError(f"{table.name} has no rows")
    frame = pd.concat(parts).set_axis([f"text:{role}" for role in columns], axis="columns")
    in_memory = not isinstance(source, str)
    frame["place"] = [f"{table.name}, row {n}" if in_memory else place(table.name, n) for n in frame.index]
    folder = Path(source).parent if isinstance(source, str) and Path(source).is_file() else Path()
    for role in columns:
        cells = frame[f"text:{role}"]
        if (empty := cells == "").any():
            raise UsageError(f"{frame['place'][empty].iloc[0]}: the row has no {role}")
        if kind := layout.kinds.get(role):
            firsts, found = frame[~cells.duplicated()], dict[str, tuple[Path, str]]()
            show = progress(f"Checking the {kind.noun}s of {table.name}", len(firsts))
            for cell, where in zip(firsts[f"text:{role}"], firsts["place"], strict=True):
                show(len(found))
                with _naming(where, kind, path := _located(folder, cell)):
                    found[cell] = path, _checked_hash(path, kind)
            for index, label in enumerate(("path", "sha256")):
                frame[f"{label}:{role}"] = [found[cell][index] for cell in cells]
    return frame


def _located(folder: Path, cell: str) -> Path:
    """Windows writes backslashes, and macOS may name a file in another normal form than the table's."""
    forms = (cell, cell.replace("\\", "/"))
    paths = [folder / unicodedata.normalize(form, text) for text in forms for form in ("NFC", "NFD")]
    return next(filter(os.path.exists, paths), paths[0])


def _checked_hash(path: Path, kind: FileKind) -> str:
    size = path.stat().st_size
    if not (path.is_file() and size):
        raise UsageError("it is empty" if path.is_file() else "it is not a file")
    with path.open("rb") as file:
        kind.check(path)
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _naming(where: str, kind: FileKind, path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        shown = repr(str(path)) if len(str(path)) < 1000 else shortened(str(path))
        raise UsageError(f"{where}: cannot use the {kind.noun} {shown}: {cause}") from error
