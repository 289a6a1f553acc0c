"""Rows to classify, from any kind of file.

They come as pandas frames with the columns "file", "line" and "sequence" (a text, or an array `[T, D]`), and
as asked for "label", "number:NAME", "category:NAME" and "kept:NAME".
"""

import collections
import dataclasses
import functools
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.npz import Archive
from seqjax.data.io.records import labelled_lines
from seqjax.data.io.row_settings import FileFormat, RowSettings
from seqjax.data.io.tables import Table, open_table
from seqjax.data.series.numbers import parse_numbers
from seqjax.data.splits import folded, row_keys
from seqjax.errors import UsageError, listed

_log = logging.getLogger(__name__)

_MIN_LINES_TO_DETECT_LABELS = 3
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
        rows = self.frame.drop(columns=["file", "line"]).itertuples(index=False)
        return content_hash(value for row in rows for value in row)


class RowReader:
    """One pass over a file. `found` says which columns were taken for the text and the label.

    `trained_on` is the format of a run's training file, which is tried where `settings` leave things open.
    """

    def __init__(
        self,
        path: str,
        settings: RowSettings,
        *,
        labelled: bool,
        trained_on: FileFormat | None = None,
        known_labels: Collection[str] = (),
        keep: Sequence[str] = (),
    ) -> None:
        self._settings, self._labelled, self._trained_on = settings, labelled, trained_on or FileFormat()
        groups = {"number": settings.numeric_columns, "category": settings.category_columns, "kept": keep}
        self._extras = {f"{kind}:{name}": name for kind, names in groups.items() for name in names}
        self.skipped: collections.Counter[str] = collections.Counter()
        self.found: dict[str, str] = {}
        if Path(path).suffix.lower() == ".npz":
            self.name, self._frames = path, self._from_archive(path)
            return
        names = [
            *_candidates(settings, self._trained_on, "text"),
            *_candidates(settings, self._trained_on, "label"),
        ]
        header = settings.header
        if header is None and self._trained_on.header is not False:
            header = True
        elif header is None:
            names = [name for name in names if not name.isdecimal()]
        table = open_table(
            path,
            [*names, *(name for name in self._extras.values() if header or not name.isdecimal())],
            encoding=settings.encoding,
            format=settings.format,
            header=header,
            surely_columns=bool({settings.text_column, settings.label_column} - {None, "text", "label"}),
            labelled=labelled,
        )
        self.name, self.skipped = table.name, table.skipped
        self._frames = self._from_table(table, known_labels)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for frame in self._frames:
            for name in dict.fromkeys(self._settings.numeric_columns):
                column = f"number:{name}"
                frame[column] = parse_numbers(frame[column], self._settings.decimal, self.name, name)
            if self._labelled:
                frame["label"] = frame["label"].map(self._settings.coarse_label).astype(object)
                if (missing := frame["label"] == "").any():
                    raise UsageError(f"{place(self.name, missing.idxmax())}: the row has no label")
            yield frame.assign(file=pd.Series(self.name, frame.index, object), line=frame.index)

    def _from_archive(self, path: str) -> Iterator[pd.DataFrame]:
        archive = Archive(path, self._settings.text_column or self._trained_on.text_column)
        columns = {role: archive.column(name) for role, name in self._extras.items()}
        if self._labelled:
            columns["label"] = archive.labels(self._settings.label_column or self._trained_on.label_column)
        yield pd.DataFrame(
            {"sequence": pd.Series(archive.sequences(), dtype=object), **columns}, dtype=object
        )
        if self._labelled and (unused := archive.unused()):
            _log.warning(
                '%s: these arrays are not used: %s. Lengths are named "lengths".', path, listed(unused)
            )

    def _from_table(self, table: Table, known_labels: Collection[str]) -> Iterator[pd.DataFrame]:
        if table.format == "lines" and self._settings.format is None:
            self._drop_leading_labels(table, known_labels)
        text, label = _choose_columns(table, self._settings, self._trained_on, self._labelled)
        required = {"sequence": table.position(text, "text_column")}
        if self._labelled:
            required["label"] = table.position(label, "label_column")
        # The run's name for the text serves wherever the text is.
        aliases = {name: text for name in [self._trained_on.text_column] if name and not table.has(name)}
        optional = {role: table.position(aliases.get(name, name)) for role, name in self._extras.items()}
        if required.get("label") in (required["sequence"], *optional.values()):
            raise UsageError(f"{table.name}: the label column {label!r} cannot also be an input")
        taken = ""
        if table.format in ("table", "jsonl"):
            self.found = {"text_column": text, "label_column": label}
            taken = f"; texts are in {text!r}" + f", labels in {label!r}" * self._labelled
        _log.info("%s is read as %s%s.", table.name, table.describe(), taken)
        for frame in table.frames(list(required.values()), list(optional.values())):
            yield frame.set_axis([*required, *optional], axis="columns")

    def _drop_leading_labels(self, table: Table, known_labels: Collection[str]) -> None:
        """A file of `label text` lines is often given to predict. Its labels must not pass for text."""
        starts = [line.split(maxsplit=1)[0] for (line,) in table.preview() if line.strip()]
        if len(starts) >= _MIN_LINES_TO_DETECT_LABELS and all(
            self._settings.coarse_label(start) in known_labels for start in starts
        ):
            table.format, table.columns = "labelled_lines", ["label", "text"]
            table.records = labelled_lines(line for _, (line,) in table.records)


def _candidates(settings: FileFormat, trained_on: FileFormat, role: str) -> list[str]:
    """The names that the "text" or "label" column may have, best first."""
    given, learned = getattr(settings, f"{role}_column"), getattr(trained_on, f"{role}_column")
    return [given] if given else [learned, role] if learned else [role]


def _choose_columns(
    table: Table, settings: FileFormat, trained_on: FileFormat, labelled: bool
) -> tuple[str, str]:
    if table.format in ("lines", "labelled_lines"):
        return "text", "label"
    options = (_candidates(settings, trained_on, role) for role in ("text", "label"))
    text, label = (next(filter(table.has, names), names[0]) for names in options)
    named = [column for column in table.columns if column]
    if table.format == "table" and not table.has_header:
        if len(named) == 1 and not labelled:
            return named[0], ""
        if len(named) == 2 and not (table.has(text) or table.has(label) or settings.label_column):
            rows = table.preview()
            cells = {column: [row[int(column)] for row in rows] for column in named}
            label = min(named, key=lambda column: (len(set(cells[column])), len("".join(cells[column]))))
    if len(named) == 2 and table.has(text) != table.has(label):
        known = table.columns[table.position(text if table.has(text) else label)]
        other = named[1 - named.index(known)]
        return (
            (text, settings.label_column or other)
            if table.has(text)
            else (settings.text_column or other, label)
        )
    return text, label


def read_labelled(paths: Sequence[str], settings: RowSettings) -> tuple[LabelledRows, dict[str, str]]:
    """The rows of these files, and the columns that the first one's were taken from."""
    frames, found = [], dict[str, str]()
    skipped: collections.Counter[str] = collections.Counter()
    for path in paths:
        reader = RowReader(path, settings, labelled=True)
        if not (parts := list(reader)):
            raise UsageError(f"{reader.name} has no rows")
        frames += parts
        skipped += reader.skipped
        found = found or reader.found
    return LabelledRows(
        ", ".join(paths), pd.concat(frames, ignore_index=True), file_hashes(paths), skipped
    ), found


def place(file: str, line: object) -> str:
    """Where a row came from, for a message."""
    return f"{file}, {'row' if file.lower().endswith('.npz') else 'line'} {line}"
