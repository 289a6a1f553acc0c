"""Rows to classify, from any kind of file.

They come as pandas frames with the columns "file", "line" and "sequence" (a text, or an array `[T, D]`), and
as asked for "label", "number:NAME", "category:NAME" and "kept:NAME".
"""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from seqjax.data.arrays import Archive
from seqjax.data.numbers import parse_numbers
from seqjax.data.records import labelled_lines
from seqjax.data.row_settings import RowSettings
from seqjax.data.tables import Table, open_table
from seqjax.errors import UsageError

_log = logging.getLogger(__name__)

_FEWEST_LINES_TO_SEE_LABELS = 3
_SKIPPED = {"empty": "empty", "above_header": "above the header", "repeated_header": "repeating the header"}


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledRows:
    name: str
    frame: pd.DataFrame
    files: dict[str, str]  # the sha256 of each file's bytes
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def take(self, chosen: np.ndarray, name: str | None = None) -> Self:
        return dataclasses.replace(self, name=name or self.name, frame=self.frame[chosen])

    def sha256(self) -> str:
        """Identifies what was read, however the file was laid out."""
        digest = hashlib.sha256()
        for row in self.frame.drop(columns=["file", "line"]).itertuples(index=False):
            for value in row:
                data = value.astype(float).tobytes() if isinstance(value, np.ndarray) else str(value).encode()
                digest.update(b"%d:%b" % (len(data), data))
        return digest.hexdigest()


class RowReader:
    """One pass over a file. `found` says which columns were taken for the text and the label."""

    def __init__(
        self,
        path: str,
        settings: RowSettings,
        *,
        labelled: bool,
        known_labels: Collection[str] = (),
        keep: Sequence[str] = (),
    ) -> None:
        self._settings, self._labelled = settings, labelled
        self._extras = [
            (f"{kind}:{name}", name, flag)
            for kind, flag, names in (
                ("number", "numeric_columns", settings.numeric_columns),
                ("category", "category_columns", settings.category_columns),
                ("kept", "keep_columns", keep),
            )
            for name in names
        ]
        self.skipped: collections.Counter[str] = collections.Counter()
        self.found: dict[str, str] = {}
        if Path(path).suffix.lower() == ".npz":
            self.name, self._frames = path, self._from_archive(Archive(path, settings.text_column))
            return
        names = [settings.text_column or "text", settings.label_column or "label"]
        table = open_table(
            path,
            [*names, *(name for _, name, _ in self._extras)],
            encoding=settings.encoding,
            format=settings.format,
            header=settings.header is not False,
            labelled=labelled,
        )
        self.name, self.skipped = table.name, table.skipped
        self._frames = self._from_table(table, known_labels)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for frame in self._frames:
            for name in self._settings.numeric_columns:
                column = f"number:{name}"
                frame[column] = parse_numbers(frame[column], self._settings.decimal, self.name, name)
            if self._labelled:
                frame["label"] = frame["label"].map(self._settings.coarse_label).astype(object)
                if (missing := frame["label"] == "").any():
                    raise UsageError(f"{place(self.name, missing.idxmax())}: the row has no label")
            yield frame.assign(file=pd.Series(self.name, frame.index, object), line=frame.index)
        if counts := [f"{count:,} {_SKIPPED[reason]}" for reason, count in self.skipped.items()]:
            _log.info("%s: lines that are not rows: %s.", self.name, ", ".join(counts))

    def _from_archive(self, archive: Archive) -> Iterator[pd.DataFrame]:
        label = [("label", self._settings.label_column or archive.label_name(), "label_column")]
        wanted = label * self._labelled + self._extras
        columns = {role: archive.column(name, flag) for role, name, flag in wanted}
        yield pd.DataFrame(
            {"sequence": pd.Series(archive.sequences(), dtype=object), **columns}, dtype=object
        )

    def _from_table(self, table: Table, known_labels: Collection[str]) -> Iterator[pd.DataFrame]:
        if table.format == "lines" and self._settings.format is None:
            self._drop_leading_labels(table, known_labels)
        text, label = self._choose_columns(table)
        required = {"sequence": table.position(text, "text_column")}
        if self._labelled:
            required["label"] = table.position(label, "label_column")
        optional = {role: table.position(name, flag) for role, name, flag in self._extras}
        for role, position in ({"sequence": required["sequence"]} | optional).items():
            if position == required.get("label"):
                raise UsageError(f"{table.name}: the label column {label!r} cannot also be an input ({role})")
        if table.format in ("table", "jsonl"):
            self.found = {"text_column": text, "label_column": label}
        else:
            _log.info("%s is read as %s.", table.name, f"`{' '.join(table.columns)}` lines")
        for frame in table.frames(list(required.values()), list(optional.values())):
            yield frame.set_axis([*required, *optional], axis="columns")

    def _choose_columns(self, table: Table) -> tuple[str, str]:
        text, label = self._settings.text_column, self._settings.label_column
        if table.format in ("lines", "labelled_lines"):
            return "text", "label"
        named = [column for column in table.columns if column]
        if table.format == "table" and not table.has_header:
            if len(named) == 1 and not self._labelled:
                return named[0], ""
            if len(named) == 2 and text is None and label is None:
                rows = table.preview()
                label = min(named, key=lambda column: sum(len(row[int(column)]) for row in rows))

        def the_other(column: str) -> str | None:
            if len(named) != 2 or not table.has(column):
                return None
            return next(name for name in named if name != table.columns[table.position(column, "")])

        if text is None and not table.has("text"):
            text = the_other(label or "label")
        if label is None and not table.has("label"):
            label = the_other(text or "text")
        return text or "text", label or "label"

    def _drop_leading_labels(self, table: Table, known_labels: Collection[str]) -> None:
        """A file of `label text` lines is often given to predict. Its labels must not pass for text."""
        starts = [line.split(maxsplit=1)[0] for (line,) in table.preview() if line.strip()]
        if len(starts) >= _FEWEST_LINES_TO_SEE_LABELS and all(
            self._settings.coarse_label(start) in known_labels for start in starts
        ):
            table.format, table.columns = "labelled_lines", ["label", "text"]
            table.records = labelled_lines(line for _, (line,) in table.records)


def read_labelled(paths: Sequence[str], settings: RowSettings) -> tuple[LabelledRows, dict[str, str]]:
    """The rows of these files, and the columns that the first one's were taken from."""
    frames, files, found = [], {}, dict[str, str]()
    skipped: collections.Counter[str] = collections.Counter()
    for path in paths:
        reader = RowReader(path, settings, labelled=True)
        if not (parts := list(reader)):
            raise UsageError(f"{reader.name} has no rows")
        frames += parts
        skipped += reader.skipped
        found = found or reader.found
        if Path(path).is_file():  # A pipe cannot be read again.
            files[path] = file_sha256(path)
    return LabelledRows(", ".join(paths), pd.concat(frames, ignore_index=True), files, skipped), found


def file_sha256(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def place(file: str, line: object) -> str:
    """Where a row came from, for a message."""
    return f"{file}, {'row' if file.lower().endswith('.npz') else 'line'} {line}"
