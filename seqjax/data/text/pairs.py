"""The sources and targets of a split."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from seqjax.data.io import pair_lists
from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.pairs import are_parallel, cleaned, read_columns, read_parallel, read_sources
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.schema import Schema
from seqjax.data.io.tables import TableSource
from seqjax.data.splits import row_keys
from seqjax.errors import UsageError, shortened

_A_SOURCE = "a text, or finite numbers of shape [D] or [S, D]"


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    name: str
    sources: list[Any]  # texts, or arrays [S, D]
    targets: list[Any]  # texts, or tuples of numbers
    files: dict[str, str]  # the sha256 of each file's bytes
    origins: np.ndarray  # the number of each pair's file
    schema: Schema = dataclasses.field(default_factory=Schema)  # of the first file

    @classmethod
    def read(
        cls, data: Any, settings: FileFormat, trained_on: Schema | None = None, name: str = "the data"
    ) -> Self:
        """From two parallel files, or tables, DataFrames, dicts or lists. `name` is for what is no file."""
        items = pair_lists.as_items(data, name)
        if pair_lists.are_tables(items):
            name, tables = pair_lists.name_of_tables(items, name), _from_tables(items, settings, trained_on)
        else:
            tables = [(Schema("lines"), _from_lists(items, name) if items else [])]
        rows = [(*row, n) for n, (_, each) in enumerate(tables) for row in each if any(map(len, row))]
        if not rows:
            raise UsageError(f"{name} holds no pairs")
        sources, targets, origins = map(list, zip(*rows, strict=True))
        return cls(name, sources, targets, file_hashes(items), np.array(origins), tables[0][0])

    def __len__(self) -> int:
        return len(self.targets)

    def keys(self) -> np.ndarray:
        """Of the sources, since one with several translations would otherwise be on both sides."""
        return row_keys(self.sources)

    def answers(self) -> list[str]:
        return self.targets

    def classes(self) -> list[tuple[bool, ...]]:
        """Training needs a pair with both its sides."""
        return [(True,) if whole else () for whole in self.have_both_sides()]

    def have_both_sides(self) -> np.ndarray:
        return np.array([bool(len(s) and t) for s, t in zip(self.sources, self.targets, strict=True)])

    def take(self, chosen: np.ndarray, name: str | None = None) -> Self:
        rows = np.flatnonzero(chosen)
        sources, targets = [self.sources[row] for row in rows], [self.targets[row] for row in rows]
        return dataclasses.replace(
            self, name=name or self.name, sources=sources, targets=targets, origins=self.origins[rows]
        )

    def sha256(self) -> str:
        return content_hash([*self.sources, *self.targets])


def sources_in_memory(data: Any, read_schema: Callable[[], Schema] = Schema) -> list[Any]:
    """From sources alone, DataFrames or dicts, or from tuples that hold the targets too.

    `read_schema` gives that of the training table, which only another table needs.
    """
    if isinstance(data, str):
        raise TypeError("sources is one text; expected a list of them")
    items, settings = pair_lists.as_items(data, name := "the input"), FileFormat()
    if items and all(isinstance(each, pd.DataFrame) for each in items):
        trained_on = read_schema()
        frames = (_with_arrays(each, settings, trained_on) for each in items)
        return [source for frame in frames for source in read_sources(frame, settings, trained_on)]
    sources = list(map(_as_source, items))
    if not (wrong := [index for index, source in enumerate(sources) if source is None]):
        return sources
    # Lists of texts are more likely words, which would pass for sources.
    if any(isinstance(each, tuple) and len(each) == 2 for each in (data, items[0])):
        return [source for source, _ in _from_lists(items, name)]
    raise UsageError(f"sources[{wrong[0]}] is not {_A_SOURCE}")


def _checked_pair(source: Any, target: Any) -> tuple[Any, str]:
    """As a file's would be read."""
    if (found := _as_source(source)) is None:
        raise UsageError(f"has the source {shortened(str(source))}; expected {_A_SOURCE}")
    if not pair_lists.is_text(target):
        raise UsageError(f"has the target {shortened(str(target))}; expected a text")
    return found, cleaned(str(target))


def _from_tables(
    files: Sequence[TableSource], settings: FileFormat, trained_on: Schema | None
) -> list[tuple[Schema, list[Any]]]:
    if are_parallel(files, settings):
        return [(Schema("lines"), list(zip(*read_parallel(files, settings), strict=True)))]
    tables = []
    for file in files:
        own = trained_on or Schema()
        table = file if isinstance(file, str) else _with_arrays(file, settings, own)
        schema, pairs = read_columns(table, settings, own)
        tables.append((schema, list(pairs)))
        # A later table may have the same languages in another order.
        trained_on = trained_on or (schema if schema.header else None)
    return tables


def _from_lists(items: Sequence[Any], name: str) -> list[tuple[Any, str]]:
    readings = {
        "(source, target) pairs": pair_lists.by_row(items),
        "(sources, targets)": pair_lists.by_column(items),
    }
    return pair_lists.only_reading(name, readings, _checked_pair, ("source", "target"))


def _with_arrays(frame: pd.DataFrame, settings: FileFormat, trained_on: Schema) -> pd.DataFrame:
    """With vectors as arrays `[S, D]`. Beside two other columns they may be ids, so they need a name."""
    frame, wanted = frame.copy(deep=False), settings.text_column or trained_on.text_column or "source"
    for index, (name, column) in enumerate(list(frame.items())):
        may_be_sources = frame.shape[1] <= 2 or column_key(str(name)) == column_key(wanted)
        if may_be_sources and len(column) and pair_lists.is_list(column.iloc[0]):
            frame.isetitem(index, column.map(lambda x: x if (found := _as_source(x)) is None else found))
    return frame


def _as_source(value: Any) -> Any:
    """A clean text, an array `[S, D]`, or else `None`."""
    if pair_lists.is_text(value):
        return cleaned(str(value))
    try:
        array = np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return None
    is_usable = array.dtype.kind in "biuf" and array.ndim in (1, 2) and np.isfinite(array).all()
    return np.atleast_2d(array) if is_usable else None
