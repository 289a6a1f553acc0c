"""Sources and their target texts, from parallel files, tables and `.npz` files."""

import dataclasses
import itertools
import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from seqjax.data.io.hashes import content_hash, file_hashes
from seqjax.data.io.lines import display_name, read_lines
from seqjax.data.io.npz import Archive
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.tables import Table, format_by_name, open_table
from seqjax.data.splits import row_keys
from seqjax.errors import UsageError, listed

_log = logging.getLogger(__name__)

_SOURCE_NAMES = (
    "source",
    "src",
    "source_text",
    "input_text",
    "text",
    "input",
    "question",
    "prompt",
    "article",
)
_TARGET_NAMES = (
    *("target", "targets", "tgt", "target_text", "output", "translation"),
    *("caption", "captions", "answer", "response", "summary", "label", "labels"),
)
# A first row with two of these is a header too.
_LANGUAGES = (
    "ar bg bn ca cs da de el en es et fa fi fr he hi hu it ja ko nl pl pt ro ru sv ta th tr uk ur vi zh "
    "deu eng fra spa arabic chinese czech danish dutch greek hebrew hungarian norwegian persian romanian "
    "english finnish french german hindi italian japanese korean polish portuguese russian spanish swedish "
    "turkish ukrainian vietnamese"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    name: str
    sources: list[Any]  # texts, or arrays [S, D]
    targets: list[str]
    files: dict[str, str]  # the sha256 of each file's bytes
    origins: np.ndarray  # the number of each pair's file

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


def read_pairs(
    paths: Sequence[str], settings: FileFormat, trained_on: FileFormat | None = None
) -> tuple[Pairs, dict[str, str]]:
    """The pairs of two parallel files, or of files that hold both sides, and the columns that were taken."""
    sources, targets, found = list[Any](), list[str](), dict[str, str]()
    starts = []
    if len(paths) == 2 and not _holds_columns(paths[1], settings) and not _is_archive(paths[1]):
        if _holds_columns(paths[0], settings):
            raise UsageError(f"{paths[0]} is a table, and {paths[1]} is not. Give parallel files, or tables")
        sources, targets = _read_parallel(paths, settings)
    else:
        for path in paths:
            starts.append(len(targets))
            if _is_archive(path):
                archive = Archive(path, settings.text_column, vectors=True)
                sources += archive.sequences()
                targets += map(cleaned, archive.labels(settings.label_column, _TARGET_NAMES))
                continue
            table, columns = _open(path, settings, trained_on or FileFormat(), both=True)
            found = found or dict(zip(("text_column", "label_column"), columns, strict=True))
            flags = zip(columns, ("text_column", "label_column"), strict=True)
            for frame in table.frames([table.position(*flag) for flag in flags]):
                sources += map(cleaned, frame[0])
                targets += map(cleaned, frame[1])
    origins = np.searchsorted(starts, np.arange(len(targets)), "right")
    pairs = Pairs(", ".join(paths), sources, targets, file_hashes(paths), origins)
    pairs = pairs.take(np.array([len(s) or len(t) for s, t in zip(sources, targets, strict=True)]))
    if not len(pairs):
        raise UsageError(f"{pairs.name} holds no pairs")
    return pairs, found


def read_sources(path: str, settings: FileFormat, trained_on: FileFormat | None = None) -> Iterator[Any]:
    """One for each line or row. If the run was trained on a table, a tab ends a line's source."""
    trained_on = trained_on or FileFormat()
    if _is_archive(path):
        usual = None if (trained_on.text_column or "").isdecimal() else trained_on.text_column
        yield from Archive(path, settings.text_column or usual, vectors=True).sequences()
    elif _holds_columns(path, settings):
        table, (column, *_) = _open(path, settings, trained_on, both=False)
        for frame in table.frames([table.position(column, "text_column")], blank_rows=True):
            yield from map(cleaned, frame[0])
    elif trained_on.text_column and settings.format is None:
        positions = _positions(trained_on) or [0]
        for line in read_lines(path, settings.encoding):
            if len(fields := line.split("\t")) > max(positions):
                yield cleaned(fields[positions[0]])
            else:
                yield cleaned(next(itertools.filterfalse(_is_id, fields), fields[0]))
    else:
        yield from map(cleaned, read_lines(path, settings.encoding))


def cleaned(text: str) -> str:
    """On one line, trimmed, and in Unicode's NFC."""
    return unicodedata.normalize("NFC", " ".join(text.splitlines()).replace("\t", " ").strip())


def _is_archive(path: str) -> bool:
    return os.fspath(path).lower().endswith(".npz")


def _holds_columns(path: str, settings: FileFormat) -> bool:
    if _is_archive(path) or settings.format == "lines":
        return False
    return bool(settings.format or format_by_name(path) or settings.header)


def _read_parallel(paths: Sequence[str], settings: FileFormat) -> tuple[list[Any], list[str]]:
    """Empty lines at the end of the longer file are dropped."""
    lines = [list(read_lines(path, settings.encoding)) for path in paths if not _is_archive(path)]
    tabbed = [bool(side) and all("\t" in line.strip() for line in side[:9]) for side in lines]
    if settings.format is None and tabbed == [True, True]:
        raise UsageError(
            f"{paths[0]} and {paths[1]} both hold columns. If they are tables, give --format=table; "
            "if they are parallel files, give --format=lines"
        )
    targets = list(map(cleaned, lines.pop()))
    sources = list(map(cleaned, lines[0]) if lines else read_sources(paths[0], settings))
    for longer, shorter in ((sources, targets), (targets, sources)):
        while len(longer) > len(shorter) and not len(longer[-1]):
            longer.pop()
    if len(sources) != len(targets):
        raise UsageError(
            f"{paths[0]} has {len(sources):,} {'rows' if _is_archive(paths[0]) else 'lines'}, and {paths[1]} "
            f"has {len(targets):,} lines. Parallel files must be of equal length, with a pair on each line"
        )
    return sources, targets


def _open(path: str, settings: FileFormat, trained_on: FileFormat, both: bool) -> tuple[Table, list[str]]:
    """A table, and the names of its source and target columns."""
    if settings.format in ("lines", "labelled_lines"):
        raise UsageError(
            f"--format={settings.format}: {path} alone holds no pairs. Give a table, or two files"
        )
    given = [settings.text_column, settings.label_column]
    learned = [trained_on.text_column, trained_on.label_column]
    wanted = [
        [name] if name else [*filter(None, [old]), *usual]
        for name, old, usual in zip(given, learned, (_SOURCE_NAMES, _TARGET_NAMES), strict=True)
    ]
    header = settings.header
    if header is None and any(name and not name.isdecimal() for name in given):
        header = True
    names = [name for options in wanted for name in options if not name.isdecimal()]
    table = open_table(
        path,
        names,
        encoding=settings.encoding,
        format=settings.format,
        header=header,
        surely_columns=any(given),
        labelled=False,
    )
    first, *below = table.preview() or [[]]
    numbered = [i for i in range(len(table.columns)) if below and all(_is_id(row[i]) for row in below)]
    numbered = numbered if len(table.columns) - len(numbered) > both else []
    is_header = len(set(_languages(first))) >= 2 or not all(_is_id(first[i]) for i in numbered)
    if header is None and not table.has_header and is_header and table.format == "table":
        table.columns, table.has_header = [cell.strip() for cell in next(table.records)[1]], True
    named = [column for index, column in enumerate(table.columns) if column and index not in numbered]
    if both and len(named) < 2:
        raise UsageError(
            f"{display_name(path)} is not a table of two columns. Give sources and targets with a tab "
            "between them, or two parallel files with a comma between their names"
        )
    if table.format == "table" and not table.has_header and (positions := _positions(trained_on)):
        if max(positions) >= len(table.columns):  # This table lacks some of the training table's columns.
            wanted = [[name] if name else [] for name in given]
        elif not any(given) and len(named) > 1 and set(positions) & set(numbered):
            raise UsageError(
                f"{table.name} may have ids where the training table had texts. Give the position of the "
                "sources with --text_column" + ", and of the targets with --label_column" * both
            )
    columns = [next(filter(table.has, options), name) for options, name in zip(wanted, given, strict=True)]
    others = [name for name in named if column_key(name) not in [column_key(c or "") for c in columns]]
    if len(named) > 2 and (table.has_header or table.format == "jsonl"):
        others = _languages(others) if len(_languages(named)) == 2 else []
    chosen = [column or (others.pop(0) if others else "") for column in columns][: 1 + both]
    if not all(chosen):
        raise UsageError(
            f"{table.name} has the columns {listed(named)}. Name the sources with --text_column"
            + ", and the targets with --label_column" * both
        )
    taken = f"sources are in {chosen[0]!r}" + (f", targets in {chosen[-1]!r}" if both else "")
    _log.info("%s is read as %s; %s.", table.name, table.describe(), taken)
    return table, chosen


def _positions(trained_on: FileFormat) -> list[int]:
    """Of the sources and the targets, in a training table that had no header."""
    columns = (trained_on.text_column, trained_on.label_column)
    return [int(column) for column in columns if column and column.isdecimal()]


def _is_id(cell: Any) -> bool:
    return str(cell).strip().isdecimal()


def _languages(cells: Sequence[Any]) -> list[str]:
    return [cell for cell in cells if column_key(str(cell)) in _LANGUAGES.split()]
