"""Sources and their target texts, from parallel files and tables."""

import itertools
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seqjax.data.io.layout import MAX_TITLE_ROWS
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.schema import (
    Schema,
    are_codes,
    are_numbers,
    check_for_new_codes,
    is_id_name,
    named_columns,
    schema_of,
)
from seqjax.data.io.tables import Table, TableSource, format_by_name, name_of, open_table
from seqjax.data.io.text import read_lines
from seqjax.errors import UsageError, listed

_log = logging.getLogger(__name__)

_SOURCE_NAMES = (
    *("source", "src", "source_text", "input_text", "text", "input", "question", "prompt", "article"),
    *("instruction", "context", "document", "source text", "input text"),
)
_TARGET_NAMES = (
    *("target", "targets", "tgt", "target_text", "output", "translation", "caption", "captions"),
    *("answer", "response", "summary", "label", "labels", "target text", "output text"),
)
# These codes are common words too, so two of them may be a pair.
_WORDS_OR_LANGUAGES = "ca da de el es et he hi it ja ta vi"
_SPELLINGS = (
    "ar arabic|bg|bn|ca|cs czech|da danish|de deu german deutsch|el greek|en eng english englisch anglais|et|"
    "es spa spanish español|fa persian|fi finnish|fr fra french français|he hebrew|hi hindi|hu hungarian|"
    "it italian|ja japanese|ko korean|nl dutch|norwegian|pl polish|pt portuguese|ro romanian|ru russian|"
    "sv swedish|ta|th|tr turkish|uk ukrainian|ur|vi vietnamese|zh chinese"
)
_LANGUAGES = {name: names for names in _SPELLINGS.split("|") for name in names.split()}
_CLEAR_NAMES = {*_SOURCE_NAMES, *_TARGET_NAMES, *_LANGUAGES} - {*_WORDS_OR_LANGUAGES.split()}
_HEAD_ROWS = 20
_LICENCE = re.compile("CC[- ]BY|CC0")
_COUNT = re.compile(r"[^\d\s]*(\d{1,30})")
_ROLES = (("sources", "text_column", _SOURCE_NAMES), ("targets", "label_column", _TARGET_NAMES))
_NAME_THE_COLUMNS = "Name the sources with --text_column, and the targets with --label_column"


def are_parallel(files: Sequence[TableSource], settings: FileFormat) -> bool:
    return len(files) == 2 and not _holds_columns(files[1], settings)


def read_parallel(files: Sequence[TableSource], settings: FileFormat) -> tuple[list[Any], list[str]]:
    """Empty lines at the end of the longer file are dropped."""
    first, second = map(name_of, files)
    is_archive = format_by_name(files[0]) == "npz"
    if _holds_columns(files[0], settings) and not is_archive:
        raise UsageError(f"{first} is a table, and {second} is not. Give parallel files, or tables")
    lines = [list(read_lines(path, settings.encoding)) for path in files[is_archive:]]
    tabbed = [bool(side) and all("\t" in line.strip() for line in side[:9]) for side in lines]
    headers = [side[0] for side in lines if side and re.fullmatch(r"[^ ]+[,;|][^ ]+", side[0])]
    if settings.format is None and (tabbed == [True, True] or len(set(headers)) < len(headers)):
        raise UsageError(
            f"{first} and {second} both hold columns. If they are tables, give --format=table; "
            "if they are parallel files, give --format=lines"
        )
    _log.info("%s and %s are read as parallel files, of sources and of targets.", first, second)
    targets = list(map(cleaned, lines.pop()))
    sources = list(map(cleaned, lines[0]) if lines else read_sources(files[0], settings, Schema()))
    for longer, shorter in ((sources, targets), (targets, sources)):
        while len(longer) > len(shorter) and not len(longer[-1]):
            longer.pop()
    if len(sources) != len(targets):
        raise UsageError(
            f"{first} has {len(sources):,} {'rows' if is_archive else 'lines'}, and {second} "
            f"has {len(targets):,} lines. Parallel files must be of equal length, with a pair on each line"
        )
    return sources, targets


def read_columns(
    file: TableSource, settings: FileFormat, trained_on: Schema, both: bool = True
) -> tuple[Schema, Iterator[tuple[Any, ...]]]:
    """Each row's source and, if `both`, its target."""
    if settings.format in ("lines", "labelled_lines") and format_by_name(file) != "npz":
        raise UsageError(
            f"--format={settings.format}: {name_of(file)} alone holds no pairs. Give a table, or two files"
        )
    given = named_columns(settings)
    unclear = [] if trained_on.header is False else ["id", *_WORDS_OR_LANGUAGES.split()]
    table = open_table(
        file,
        [*_CLEAR_NAMES, *unclear, *given, *named_columns(trained_on)],
        encoding=settings.encoding,
        format=settings.format,
        header=True if given and settings.header is None else settings.header,
        surely_columns=bool(settings.text_column or settings.label_column),
        labelled=False,
        vectors=True,
        min_names=1 if given or settings.header else 2,
    )
    is_open = table.format == "table" and settings.header is None and not given
    if is_open and _starts_with_header(table, table.preview(), trained_on):
        names = next(fields for _, fields in table.records if "".join(fields).strip())
        table.columns, table.has_header = list(map(str.strip, names)), True
    schema = infer_schema(table, table.preview(), settings, trained_on, both)
    positions = [table.position(str(schema.text_column), "text_column")]
    positions += [table.position(str(schema.label_column), "label_column")] if both else []
    if len(set(positions)) < len(positions):
        raise UsageError(
            f"{table.name}: the targets' column {schema.label_column!r} cannot also be the sources'"
        )
    roles = f"sources are in {schema.text_column!r}" + f", targets in {schema.label_column!r}" * both
    _log.info("%s is read as %s; %s.", table.name, table.describe(), roles)
    frames = table.frames(positions, blank_rows=not both, arrays=True)
    return schema, (tuple(map(cleaned, row)) for frame in frames for row in frame.to_numpy().tolist())


def read_sources(file: TableSource, settings: FileFormat, trained_on: Schema) -> Iterator[Any]:
    """One for each line or row. If the run was trained on a table, a tab ends a line's source."""
    if _holds_columns(file, settings) or (settings.text_column and settings.format != "lines"):
        yield from (source for (source,) in read_columns(file, settings, trained_on, both=False)[1])
        return
    lines, name = read_lines(file, settings.encoding), name_of(file)
    first = list(itertools.islice(lines, 1))
    if not trained_on.text_column or settings.format:
        yield from map(cleaned, itertools.chain(first, lines))
        return
    positions, cells = _positions(trained_on), "".join(first).split(trained_on.separator or "\t")
    if not positions and cells[1:] and (header := _counterpart(trained_on.text_column, cells)):
        if "\t" not in first[0]:
            raise UsageError(f"{name} starts with a table's header. Give --format=table or --format=lines")
        positions, first = [cells.index(header)], []

    def source(fields: list[str]) -> str:
        if positions and len(fields) > max(positions):
            return fields[positions[0]]
        return next((field for field in fields[:-1] if not are_numbers([field])), fields[-1])

    sources = (cleaned(source(line.split("\t"))) for line in itertools.chain(first, lines))
    head = list(itertools.islice(sources, _HEAD_ROWS * ("\t" in "".join(first))))
    check_for_new_codes(name, str([*positions, 0][0]), head, trained_on)
    yield from itertools.chain(head, sources)


def cleaned(source: Any) -> Any:
    """A text on one line, trimmed, and in Unicode's NFC. An array stays as it is."""
    if not isinstance(source, str):
        return source
    return unicodedata.normalize("NFC", " ".join(source.splitlines()).replace("\t", " ").strip())


def infer_schema(
    table: Table, rows: Sequence[Sequence[Any]], settings: FileFormat, trained_on: Schema, both: bool
) -> Schema:
    """From a table's names and first rows. Raises where they leave more than one reading."""
    cells = {name: [row[index] for row in rows] for index, name in enumerate(table.columns) if name}
    if both and (len(cells) < 2 or table.format == "fasttext"):
        raise UsageError(
            f"{table.name} is not a table of two columns. Give sources and targets with a tab between them, "
            "or two parallel files with a comma between their names"
        )
    texts = _text_columns(cells, both)
    chosen = [settings.text_column, settings.label_column]
    learned = [
        _counterpart(name, table.columns) for name in (trained_on.text_column, trained_on.label_column)
    ]
    if table.has_names or max(_positions(trained_on), default=0) < len(cells):
        is_alike = table.has_names or len(cells) == trained_on.width
        if not (is_alike or any(chosen)) and len(texts) > 1 and set(learned) & (cells.keys() - texts):
            raise UsageError(
                f"{table.name} may have ids where the training table had texts. {_NAME_THE_COLUMNS}"
            )
        chosen = [name or old for name, old in zip(chosen, learned, strict=True)]

    arrays = [name for name in cells if rows and getattr(cells[name][0], "ndim", 0) == 2]
    for role, (noun, flag, usual) in enumerate(_ROLES[: 1 + both]):
        named = [name for name in _others(cells, chosen) if column_key(name) in usual]
        named = arrays if arrays and not role else [name for name in named if name in texts] or named
        if len(named) > 1 and not chosen[role]:
            raise UsageError(
                f"{table.name}: the {noun} may be in any of {listed(named)}. Name one with --{flag}, or join "
                "them in one column"
            )
        has_spare_text = len(_others(texts, [*chosen, *named])) > (both and not chosen[1 - role])
        if named and has_spare_text and not (chosen[role] or arrays):
            _check_vague_name(table.name, named[0], cells[named[0]], named[0] in texts, noun)
        chosen[role] = chosen[role] or next(iter(named), None)
    languages = list(filter(_language, texts))
    if _language(trained_on.text_column or "") and languages and not chosen[0]:
        texts = []  # They are not the run's.
    elif len(texts) > 2:
        texts = languages if len(languages) == 2 and not _others(filter(None, chosen), languages) else []
    others = iter(_others(texts, chosen))
    source, target = (name or next(others, None) for name in chosen)
    if not source or (both and not target):
        first = listed(map(str, rows[0] if rows else ()))
        raise UsageError(
            f"{table.name} has the columns {listed(cells)}, which start with {first}, and nothing shows "
            f"which hold the pairs. {_NAME_THE_COLUMNS}"
        )
    return schema_of(table, cells, source, target, settings, trained_on)


def _check_vague_name(name: str, column: str, cells: list[Any], is_text: bool, noun: str) -> None:
    """A column named source may say where a pair is from, and one named label how good it is."""
    values = set(map(str, cells))
    if column_key(column) in ("source", "label", "labels") and (
        not is_text or 10 * len(values) <= len(cells)
    ):
        raise UsageError(
            f"{name}: {column!r} holds {listed(sorted(values), 3)}, which may not be the {noun}. "
            + _NAME_THE_COLUMNS
        )


def _language(column: str) -> str | None:
    """As in "en", "English", "translation.en" and "text_en"."""
    return _LANGUAGES.get(re.split("[._]", column_key(column))[-1])


def _counterpart(name: str | None, columns: Sequence[str]) -> str | None:
    """The column of that name, or else the one of its language."""
    same = [column for column in columns if name and column_key(column) == column_key(name)]
    alike = [column for column in columns if name and _language(column) == (_language(name) or "")]
    return same[0] if same else alike[0] if len(alike) == 1 else None


def _starts_with_header(table: Table, rows: Sequence[Sequence[str]], trained_on: Schema) -> bool:
    """Whether the first row is a header that its names did not give away. Raises if that is in doubt."""
    top = table.columns if table.has_header else next(iter(rows), [])
    first, below = list(map(column_key, top)), rows[1:]
    is_the_runs = bool(set(map(column_key, named_columns(trained_on))).intersection(first))
    has_name = any(_CLEAR_NAMES.intersection([cell, *cell.split("_")]) for cell in first)
    has_name = has_name or (
        bool(first) and all(_CLEAR_NAMES.intersection(re.split("[ /-]", cell)[:1]) for cell in first)
    )
    if table.has_header and (has_name or is_the_runs):
        return False
    above_numbers = len(first) > 2 and any(
        are_numbers(row[index] for row in below) and not are_numbers([cell]) and (cell or not index)
        for index, cell in enumerate(first)
    )
    is_from_pandas = first == ["0", "1"] and not any(
        are_numbers(column) for column in zip(*below, strict=True)
    )
    if not table.has_header and (above_numbers or is_the_runs or is_from_pandas):
        return True
    if table.has_header or (has_name and trained_on.header is not False):
        line = table.skipped.total() + 1
        raise UsageError(
            f"{table.name}, line {line}: {listed(top)} may be a header or a pair. Give --header or --noheader"
        )
    for row in below[:MAX_TITLE_ROWS] if trained_on.header is not False else ():
        if len(_CLEAR_NAMES.intersection(map(column_key, row))) > 1:
            raise UsageError(
                f"{table.name}: line 1 may be a pair, or a title above the header {listed(row)}. "
                "Give --header or --noheader"
            )
    return False


def _text_columns(cells: dict[str, list[Any]], both: bool) -> list[str]:
    """Without those that are empty, or of ids, scores and, as in Tatoeba's files, licences."""
    if len(cells) > 1 + both:
        filled = [name for name in cells if not cells[name] or any(str(cell).strip() for cell in cells[name])]
        texts = [name for name in filled if not (is_id_name(name) or are_numbers(cells[name]))]
        return texts[:2] + [name for name in texts[2:] if not all(map(_LICENCE.match, map(str, cells[name])))]
    # With no column to spare, numbers are there to be translated, unless they count rows or are scores.
    first = [str(cell).strip() for cell in next(iter(cells.values()), [])]
    counts = [int(found[1]) for cell in first if (found := _COUNT.fullmatch(cell))]
    are_counts = len(counts) == len(first) > 2 and all(a < b for a, b in itertools.pairwise(counts))
    are_scores = are_numbers(first) and any("." in cell or "," in cell for cell in first)
    are_names = are_codes(first) and any(map(str.isalpha, "".join(first)))
    are_alike = are_codes(list(cells.values())[-1]) if cells else False  # As in 12 and 21.
    texts = list(cells)[both and (are_scores or ((are_counts or are_names) and not are_alike)) :]
    return [name for name in texts if not (is_id_name(name) and re.search(r"\d", str(cells[name][:1])))]


def _others(columns: Iterable[str], taken: Sequence[str | None]) -> list[str]:
    return [name for name in columns if column_key(name) not in [column_key(each or "") for each in taken]]


def _holds_columns(file: TableSource, settings: FileFormat) -> bool:
    if (format := format_by_name(file)) in ("npz", "parquet", "dataframe"):
        return True
    return settings.format != "lines" and bool(settings.format or format or settings.header)


def _positions(trained_on: Schema) -> list[int]:
    """Of the sources and the targets, in a training table that had no header."""
    columns = (trained_on.text_column, trained_on.label_column)
    return [int(column) for column in columns if column and column.isdecimal()]
