"""The labelled rows of a split, from files or from a named data set."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.row_settings import RowSettings
from seqjax.data.io.rows import RowReader
from seqjax.data.io.schema import Schema
from seqjax.data.io.tables import TableSource, name_of
from seqjax.data.splits import folded, row_keys
from seqjax.errors import UsageError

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

    def answers(self) -> list[str]:
        return self.frame["label"].tolist()

    def classes(self) -> list[tuple[str]]:
        return [(label,) for label in self.answers()]

    def take(self, chosen: np.ndarray, name: str | None = None) -> Self:
        return dataclasses.replace(self, name=name or self.name, frame=self.frame[chosen])

    def sha256(self) -> str:
        """Identifies what was read, however the file was laid out."""
        rows = self.frame.drop(columns=["file", "line"]).to_numpy(object)
        return content_hash(rows.ravel().tolist())


def read_labelled(
    files: Sequence[TableSource], settings: RowSettings, trained_on: Schema | None = None
) -> tuple[LabelledRows, Schema]:
    """The rows of these files, and the first one's schema."""
    frames, schemas, skipped = [], [], collections.Counter[str]()
    for file in files:
        reader = RowReader(file, settings, labelled=True, trained_on=trained_on)
        if not (parts := list(reader)):
            raise UsageError(f"{reader.name} has no rows")
        frames += parts
        schemas.append(reader.schema)
        skipped += reader.skipped
    name = ", ".join(map(name_of, files))
    return LabelledRows(name, pd.concat(frames, ignore_index=True), file_hashes(files), skipped), schemas[0]


def read_named_set(name: str, label_delimiter: str | None = None) -> dict[str, LabelledRows]:
    """The official splits. A set that has none gets a fixed test split, of about a fifth."""
    named = LABELLED_SETS[name]
    settings = RowSettings.from_stored(named.settings)
    settings = dataclasses.replace(settings, label_delimiter=label_delimiter or settings.label_delimiter)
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
    return {"train": rows.take(~tested), "test": rows.take(tested, f"a fixed fifth of {rows.name}")}


def _a_file_a_class(paths: list[str], settings: RowSettings) -> LabelledRows:
    frames = [
        frame.assign(label=Path(path).suffix[1:])
        for path in paths
        for frame in RowReader(path, settings, labelled=False)
    ]
    return LabelledRows(", ".join(paths), pd.concat(frames, ignore_index=True), file_hashes(paths))
