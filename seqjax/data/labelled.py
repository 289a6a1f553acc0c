"""The labelled rows of a split, from files, from memory or from a named data set."""

import collections
import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.labelled_objects import as_tables
from seqjax.data.io.row_settings import RowSettings
from seqjax.data.io.rows import RowReader
from seqjax.data.io.schema import Schema
from seqjax.data.splits import folded, row_keys
from seqjax.errors import UsageError

MADE_TEST = "a fixed fifth of"  # starts the name of a test split that is not official

# A shorter text, such as an empty one or a name, may be that of many different rows.
_MIN_DISTINCTIVE_LENGTH = 20


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledRows:
    name: str
    frame: pd.DataFrame
    files: dict[str, str]  # the sha256 of each file's bytes
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @functools.cached_property
    def origins(self) -> np.ndarray:
        files, lines = self.frame["file"].to_numpy(), self.frame["line"].to_numpy()
        return np.cumsum(np.append(True, (files[1:] != files[:-1]) | (lines[1:] < lines[:-1])))

    def keys(self) -> np.ndarray:
        """Of the sequences, and with a short text of the further columns too."""
        inputs = self.frame["sequence"].tolist()
        if further := sorted(name for name in self.frame if name.startswith(("number:", "category:"))):
            for index, cells in enumerate(self.frame[further].itertuples(index=False)):
                if isinstance(text := inputs[index], str) and len(folded(text)) < _MIN_DISTINCTIVE_LENGTH:
                    inputs[index] = "|".join([text, *map(str, cells)])
        return row_keys(inputs)

    def answers(self) -> list[Any]:
        return self.frame["label"].tolist()

    def classes(self) -> list[tuple[str]]:
        """Numbers count as one class."""
        return [(label if isinstance(label, str) else "",) for label in self.answers()]

    def take(self, chosen: np.ndarray, name: str | None = None) -> Self:
        return dataclasses.replace(self, name=name or self.name, frame=self.frame[chosen])

    def sha256(self) -> str:
        """Identifies what was read, however the file was laid out."""
        rows = self.frame.drop(columns=["file", "line"]).to_numpy(object)
        return content_hash(rows.ravel().tolist())


def read_labelled(
    data: Any, settings: RowSettings, trained_on: Schema | None = None, name: str | None = None
) -> tuple[LabelledRows, Schema]:
    """The rows of files or objects, and the first one's schema. `name` stands for objects in messages."""
    frames, readers, tables = [], [], as_tables(data, settings, name or "the data")
    for table in tables:
        own_name = None if isinstance(table, str) else name
        reader = RowReader(table, settings, labelled=True, trained_on=trained_on, name=own_name)
        if not (parts := list(reader)):
            raise UsageError(f"{reader.name} has no rows")
        frames += parts
        readers.append(reader)
    names = ", ".join(reader.name for reader in readers)
    skipped = sum((reader.skipped for reader in readers), collections.Counter[str]())
    rows = LabelledRows(names, pd.concat(frames, ignore_index=True), file_hashes(tables), skipped)
    return rows, readers[0].schema


def read_named_set(
    name: str, label_delimiter: str | None = None, regression: bool = False
) -> dict[str, LabelledRows]:
    """The official splits. A set that has none gets a fixed test split, of about a fifth."""
    named = LABELLED_SETS[name]
    delimiter = label_delimiter or named.settings.get("label_delimiter")
    settings = RowSettings.from_stored(
        {**named.settings, "label_delimiter": delimiter, "regression": regression}
    )
    if regression and settings.format == "lines":
        raise UsageError(f"--regression needs numbers, and the labels of --dataset={name} are classes")
    splits = {
        split: _a_file_a_class(paths, settings)
        if settings.format == "lines"
        else read_labelled(paths, settings)[0]
        for split, paths in named.fetch().items()
    }
    if "test" in splits:
        return splits
    # Chosen by text, so that no copy of a test text is left to train on.
    rows = splits["train"]
    digests = (hashlib.sha256(text.encode()).digest() for text in rows.frame["sequence"])
    tested = np.array([int.from_bytes(digest) % 5 == 0 for digest in digests])
    return {"train": rows.take(~tested), "test": rows.take(tested, f"{MADE_TEST} {rows.name}")}


def _a_file_a_class(paths: list[str], settings: RowSettings) -> LabelledRows:
    frames = [
        frame.assign(label=Path(path).suffix[1:])
        for path in paths
        for frame in RowReader(path, settings, labelled=False)
    ]
    return LabelledRows(", ".join(paths), pd.concat(frames, ignore_index=True), file_hashes(paths))
