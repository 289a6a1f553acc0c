"""Tagged sentences: CoNLL-U, column files, tables, and for prediction a sentence on each line."""

import csv
import dataclasses
import io
import itertools
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from seqjax.data.io.conll_layout import (
    CONLLU_ID,
    DOCUMENT_START,
    TOKEN_NAMES,
    TagLayout,
    infer_layout,
    is_role,
    split,
)
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import TagFormat
from seqjax.data.io.schema import Schema, named_columns
from seqjax.data.io.tables import TableSource, format_by_name, name_of, open_table, place
from seqjax.data.io.text import read_lines
from seqjax.errors import UsageError, listed, shortened
from seqjax.spreadsheets import as_text

MAX_WORDS = 10_000

_log = logging.getLogger(__name__)

_HEAD_LINES = 200
_OTHER_MARK = re.compile(r"//|%|;|<\w")  # of a comment
_MISSING = ("", " ", "NA", "NaN", "nan")
_DESCRIPTIONS = {"conllu": "CoNLL-U", "columns": "a column file", "lines": "a sentence on each line"}


@dataclasses.dataclass(eq=False)
class Sentence:
    """Words, with the lines that hold them and any other lines up to the next sentence."""

    lines: list[str] = dataclasses.field(default_factory=list)
    places: list[int] = dataclasses.field(default_factory=list)  # of each word, in `lines`
    words: list[str] = dataclasses.field(default_factory=list)
    tags: list[str] = dataclasses.field(default_factory=list)


class TaggedFile:
    """One pass over a source. `trained_on` is tried where `settings` leave things open.

    With `known_tags` it is read for prediction: it needs no tags, and may be lines of text.
    """

    def __init__(
        self,
        source: TableSource,
        settings: TagFormat,
        trained_on: Schema | None = None,
        known_tags: Collection[str] | None = None,
        as_lines: bool | None = None,
    ) -> None:
        self.name, self._labelled = name_of(source), known_tags is None
        format, own = format_by_name(source), trained_on or Schema()
        rest: Iterator[tuple[int, str]]
        if format in (None, "table"):
            rest = enumerate((line.removesuffix("\n") for line in read_lines(source, settings.encoding)), 1)
        else:
            rest = _lines_of_table(source, settings, own)
            settings = dataclasses.replace(settings, header=True, comments=False)
        self._comments, first = settings.comments, list(itertools.islice(rest, _HEAD_LINES))
        self._doubts_comments = self._labelled and trained_on is None and settings.comments is None
        self._lines, head = itertools.chain(first, rest), [line for _, line in first]
        layout, is_table = TagLayout("lines"), bool(format) or as_lines is False
        if not as_lines:
            layout = infer_layout(self.name, head, settings, own, known_tags, is_table)
        self._layout = layout
        columns = dict(enumerate(layout.names))
        token, tag = (columns.get(index, str(index)) for index in (layout.token, layout.tag))
        # A position that was not asked for says nothing about a file of another width.
        kept = (token, tag) if layout.names else (settings.text_column, settings.label_column)
        self.schema = Schema(layout.format, layout.separator, layout.header >= 0, *kept, layout.width)
        roles = f"; tokens are in {token!r}" + f", tags in {tag!r}" * self._labelled
        _log.info("%s is read as %s%s.", self.name, _DESCRIPTIONS[layout.format], roles * bool(layout.width))

    def __iter__(self) -> Iterator[Sentence]:
        """Every line is in one of the sentences, of which some may have no words."""
        layout, sentence, sentence_id = self._layout, Sentence(), ""
        read = self._read_conllu if layout.format == "conllu" else self._read_columns
        word_tags, marked_tags = set[str](), dict[str, int]()
        for index, (number, line) in enumerate(self._lines):
            fields = split(line, layout.separator, layout.width)
            is_end = layout.format == "lines" or not "".join(fields).strip()
            if layout.format == "lines":
                sentence.words = [_normalized(word) for word in line.split()]
            elif not is_end and index > layout.header and (word := read(line, fields, number, sentence)):
                if layout.sentence is not None and fields[layout.sentence] not in (*_MISSING, sentence_id):
                    yield sentence
                    sentence, sentence_id = Sentence(), fields[layout.sentence]
                sentence.places.append(len(sentence.lines))
                sentence.words.append(_normalized(word[0]))
                sentence.tags += map(_normalized, word[1:])
                if line[0] == "#" or (
                    len(sentence.words) == 1 and _OTHER_MARK.match(line) and re.search(r"\d", word[-1])
                ):
                    marked_tags.setdefault(word[-1], number)
                else:
                    word_tags.add(word[-1])
            is_csv_header = index == layout.header and layout.separator.strip()
            sentence.lines.append(f"{line}{layout.separator}predicted" if is_csv_header else line)
            if len(sentence.words) > MAX_WORDS:
                raise UsageError(
                    f"{place(self.name, number)}: a sentence is longer than the limit of {MAX_WORDS:,} words"
                    + ". An empty line ends one" * (layout.format != "lines")
                )
            if is_end and layout.splits_at_empty_lines:
                yield sentence
                sentence = Sentence()
        if sentence.lines:
            yield sentence
        for tag, number in marked_tags.items():
            is_tag = tag in word_tags or tag == "#" or (tag.isupper() and not re.search(r"\d", tag))
            if self._doubts_comments and not is_tag:
                raise UsageError(
                    f"{self.name}, line {number}: this may be a comment, since only lines that start as it "
                    f"does have the tag {shortened(tag)}. Give --comments or --nocomments"
                )

    def with_tags(self, sentence: Sentence, tags: Sequence[str]) -> str:
        """The sentence's lines, with these tags: in CoNLL-U's column, as a new last one, or as word/TAG."""
        layout, lines = self._layout, list(sentence.lines)
        if layout.format == "lines":
            return " ".join(map("/".join, zip(lines[0].split(), tags, strict=True))) + "\n"
        for index, tag in zip(sentence.places, tags, strict=True):
            if layout.format == "conllu":
                fields = split(lines[index])
                lines[index] = "\t".join([*fields[: layout.tag], tag, *fields[layout.tag + 1 :]])
            elif layout.separator:
                lines[index] += _csv_line(["", as_text(tag)], layout.separator)
            else:
                line = lines[index].rstrip(" \t")
                lines[index] = line + (" " if " " in line and "\t" not in line else "\t") + tag
        return "".join(f"{line}\n" for line in lines)

    def _read_conllu(self, line: str, fields: list[str], number: int, sentence: Sentence) -> list[str]:
        layout = self._layout
        if line.lstrip().startswith("#"):
            return []
        if len(fields) != layout.width or not CONLLU_ID.fullmatch(fields[0]):
            raise UsageError(
                f"{self.name}, line {number}: expected a number and 9 more fields with tabs between, as "
                f"CoNLL-U has, and found {shortened(line)}"
            )
        if not fields[0].isdecimal():  # A multiword range, or an empty node.
            return []
        if int(fields[0]) == 1 and sentence.words:
            raise UsageError(
                f"{self.name}, line {number}: a sentence starts here, with no empty line before it"
            )
        # Elsewhere, an underscore is a value: a word may have no features.
        if self._labelled and fields[layout.tag] in ("", "_" if layout.tag == 3 else ""):
            raise UsageError(
                f"{self.name}, line {number}: {shortened(fields[1])} has no {layout.names[layout.tag]} tag. "
                "--label_column names another column"
            )
        return [fields[layout.token], fields[layout.tag]]

    def _read_columns(self, line: str, fields: list[str], number: int, sentence: Sentence) -> list[str]:
        layout = self._layout
        is_mark = fields[0] == DOCUMENT_START or tuple(fields) == layout.names
        if is_mark or self._is_comment(line, fields, sentence):
            return []
        if len(fields) != layout.width and (self._labelled or layout.names):
            raise UsageError(
                f"{place(self.name, number)}: expected {layout.width} fields, as other lines have, and found "
                f"{shortened(line)}. A token that holds a space needs tabs between the columns"
            )
        token = fields[min(layout.token, len(fields) - 1)]
        # A program that quotes only where it must writes a quotation mark as four.
        word = ['"' if token == '""""' else token, *fields[layout.tag : layout.tag + 1] * self._labelled]
        if len(word) < 1 + self._labelled or not all(word):
            raise UsageError(
                f"{place(self.name, number)}: expected a token and its tag, with spaces or tabs between, "
                f"and found {shortened(line)}"
            )
        return word

    def _is_comment(self, line: str, fields: list[str], sentence: Sentence) -> bool:
        """A word may start with # too, so without the flag only a line that cannot be a word's is one."""
        if line[0] != "#" or self._comments is False:
            return bool(self._comments and not sentence.words and _OTHER_MARK.match(line))
        is_setting = "=" in "".join(fields[1:]) and not self._layout.has_features
        is_misshapen = len(fields) != self._layout.width and (len(fields) > 1 or "=" in line)
        return is_setting or (not sentence.words and (is_misshapen or bool(self._comments)))


def _lines_of_table(
    source: TableSource, settings: TagFormat, trained_on: Schema
) -> Iterator[tuple[int, str]]:
    """As CSV. A row that holds lists is a sentence, and gives a line for each word."""
    table = open_table(source, (), encoding=settings.encoding)
    asked = set(map(column_key, [*named_columns(settings), *named_columns(trained_on)]))
    kept = [i for i, name in enumerate(table.columns) if is_role(name) or column_key(name) in asked]
    first = next(iter(table.preview()), [])
    if lists := [i for i in kept if first and _is_list(first[i])]:
        # Other cells are about the whole sentence, unless one is its text.
        names = {*TOKEN_NAMES, "sentence", column_key(settings.text_column or trained_on.text_column or "")}
        texts = [i for i in kept if column_key(table.columns[i]) in names]
        kept = lists if set(lists) & set(texts) else [*texts[:1], *lists]
    if not kept:
        raise UsageError(
            f"{table.name} has the columns {listed(table.columns)}. Name those of the tokens and the tags "
            "with --text_column and --label_column"
        )
    header = [table.columns[i] for i in kept]
    if lists and "sentence" not in asked:
        header = ["tokens" if column_key(name) == "sentence" else name for name in header]
    yield 0, _csv_line(header)
    for number, row in table.records:
        cells = [row[i] for i in kept] if row else []
        if lists:
            columns = [cell if _is_list(cell) else (cell or "").split() for cell in cells]
            yield from ((number, _csv_line(word)) for word in itertools.zip_longest(*columns))
            yield number, ""
        elif cells:
            yield number, _csv_line(cells)


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


def _csv_line(fields: Iterable[object], separator: str = ",") -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=separator).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text)
