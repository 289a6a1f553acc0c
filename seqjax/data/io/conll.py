"""Tagged sentences: CoNLL-U, column files, and for prediction a sentence on each line."""

import collections
import dataclasses
import itertools
import logging
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence

from seqjax.data.io.text import display_name, read_lines
from seqjax.errors import UsageError, shortened

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
MAX_WORDS = 10_000

_log = logging.getLogger(__name__)

_HEAD_LINES = 200
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?", re.ASCII)
_DOCUMENT_START = "-DOCSTART-"
_TOKEN_NAMES = ("word", "words", "token", "tokens", "form", "text", "id")
_TAG_NAME = re.compile(r".*(tag|label)s?|ner?|[ux]?pos|chunk|entity")
_DESCRIPTIONS = {"conllu": "CoNLL-U", "columns": "a column file", "lines": "a sentence on each line"}


@dataclasses.dataclass(eq=False)
class Sentence:
    """Words, with the lines that hold them and any other lines up to the next sentence."""

    lines: list[str] = dataclasses.field(default_factory=list)
    places: list[int] = dataclasses.field(default_factory=list)  # of each word, in `lines`
    words: list[str] = dataclasses.field(default_factory=list)
    tags: list[str] = dataclasses.field(default_factory=list)


class TaggedFile:
    """One pass over a file. `column` holds the tags: by default CoNLL-U's upos, or a column file's last.

    With `known_tags` it is read for prediction: it needs no tags, and may be lines of text.
    """

    def __init__(
        self,
        path: str,
        encoding: str,
        column: str | None = None,
        known_tags: Collection[str] | None = None,
        as_lines: bool | None = None,
    ) -> None:
        self.name, self._labelled, self._width = display_name(path), known_tags is None, 0
        rest = (line.removesuffix("\n") for line in read_lines(path, encoding))
        head = list(itertools.islice(rest, _HEAD_LINES))
        self._lines, self.format = itertools.chain(head, rest), "lines" if as_lines else "columns"
        if not as_lines and (path.lower().endswith(".conllu") or _is_conllu(head)):
            self.format = "conllu"
        elif as_lines is None and known_tags is not None and _is_text(head, known_tags):
            self.format = "lines"
        self._header, self._token = None, 0
        if self.format == "columns":
            self._header, self._token = _header_and_token(head, 2 + self._labelled)
        self._column = self._position(column)
        tokens = f", with its tokens in column {self._token}" if self._token else ""
        _log.info("%s is read as %s%s.", self.name, _DESCRIPTIONS[self.format], tokens)

    def __iter__(self) -> Iterator[Sentence]:
        """Every line is in one of the sentences, of which some may have no words."""
        sentence = Sentence()
        for number, line in enumerate(self._lines, 1):
            if self.format == "lines":
                sentence.words = [_normalized(word) for word in line.split()]
            elif line.strip():
                read = self._read_conllu if self.format == "conllu" else self._read_columns
                if fields := read(line, f"{self.name}, line {number}", len(sentence.words)):
                    sentence.places.append(len(sentence.lines))
                    sentence.words.append(_normalized(fields[0]))
                    sentence.tags += map(_normalized, fields[1:])
            sentence.lines.append(line)
            if len(sentence.words) > MAX_WORDS:
                raise UsageError(
                    f"{self.name}, line {number}: a sentence is longer than the limit of {MAX_WORDS:,} words"
                    + ". An empty line ends one" * (self.format != "lines")
                )
            if self.format == "lines" or not line.strip():
                yield sentence
                sentence = Sentence()
        if sentence.lines:
            yield sentence

    def with_tags(self, sentence: Sentence, tags: Sequence[str]) -> str:
        """The sentence's lines, with these tags: in CoNLL-U's column, as a new last one, or as word/TAG."""
        if self.format == "lines":
            return " ".join(map("/".join, zip(sentence.lines[0].split(), tags, strict=True))) + "\n"
        lines = list(sentence.lines)
        for place, tag in zip(sentence.places, tags, strict=True):
            if self.format == "conllu":
                fields = _fields(lines[place])
                lines[place] = "\t".join([*fields[: self._column], tag, *fields[self._column + 1 :]])
            else:
                line = lines[place].rstrip(" \t")
                lines[place] = line + (" " if " " in line and "\t" not in line else "\t") + tag
        return "".join(f"{line}\n" for line in lines)

    def _position(self, column: str | None) -> int:
        name = (column or "").lower()
        if self.format == "conllu":
            if name.isdecimal() and 1 < int(name) < len(CONLLU_COLUMNS):
                return int(name)
            if name and name not in CONLLU_COLUMNS[2:]:
                raise UsageError(f"--label_column={column}: {self.name} has {', '.join(CONLLU_COLUMNS[2:])}")
            return CONLLU_COLUMNS.index(name or "upos")
        if name.isdecimal() and (int(name) > self._token or not self._labelled):
            return int(name)
        if name and name not in CONLLU_COLUMNS:
            raise UsageError(
                f"--label_column={column}: expected a position after the token, which is {self._token}"
            )
        if name and self._labelled:
            _log.warning(f"{self.name} is not CoNLL-U, so its last column is read as the {name} tags.")
        return -1

    def _read_conllu(self, line: str, where: str, count: int) -> list[str]:
        if line.lstrip().startswith("#"):
            return []
        fields = _fields(line)
        if len(fields) != len(CONLLU_COLUMNS) or not _CONLLU_ID.fullmatch(fields[0]):
            raise UsageError(
                f"{where}: expected a number and 9 more fields with tabs between, as CoNLL-U has, "
                f"and found {shortened(line)}"
            )
        if not fields[0].isdecimal():  # A multiword range, or an empty node.
            return []
        if int(fields[0]) == 1 and count:
            raise UsageError(f"{where}: a sentence starts here, with no empty line before it")
        # Elsewhere, an underscore is a value: a word may have no features.
        if self._labelled and fields[self._column] in ("", "_" if self._column == 3 else ""):
            raise UsageError(
                f"{where}: {shortened(fields[1])} has no {CONLLU_COLUMNS[self._column]} tag. "
                "--label_column names another column"
            )
        return [fields[1], fields[self._column]]

    def _read_columns(self, line: str, where: str, count: int) -> list[str]:
        fields = _fields(line)
        if fields[0] == _DOCUMENT_START or (not self._width and fields == self._header):
            return []
        self._width = self._width or len(fields)
        if not self._labelled:
            return [fields[min(self._token, len(fields) - 1)]]
        if len(fields) != self._width:
            raise UsageError(
                f"{where}: expected {self._width} fields, as the first word has, and found "
                f"{shortened(line)}. A token that holds a space needs tabs between the columns"
            )
        if len(fields) <= max(self._token + 1, self._column) or not fields[self._column]:
            expected = "its tag" if self._column < 0 else f"a tag in column {self._column} (--label_column)"
            raise UsageError(
                f"{where}: expected a token and {expected}, with spaces or tabs between, "
                f"and found {shortened(line)}"
            )
        return [fields[self._token], fields[self._column]]


def _fields(line: str) -> list[str]:
    """Where there are tabs, only they separate. A no-break space never does."""
    line = line.strip(" \t")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else re.split(" +", line)


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _is_conllu(head: Sequence[str]) -> bool:
    rows = [_fields(line) for line in head if line.strip() and not line.startswith("#")]
    return bool(rows) and len(rows[0]) == len(CONLLU_COLUMNS) and bool(_CONLLU_ID.fullmatch(rows[0][0]))


def _is_text(head: Sequence[str], known_tags: Collection[str]) -> bool:
    """Columns are regular, and have tabs, tags or empty lines."""
    rows = [_fields(line) for line in head if line.strip() and not line.startswith(_DOCUMENT_START)]
    widths = collections.Counter(map(len, rows))
    if set(widths) <= {1} or any("\t" in line.strip() for line in head):
        return False
    is_tagged = sum(row[-1] in known_tags and row[-1][0].isalnum() for row in rows) > len(rows) / 2
    if is_tagged or max(widths.values()) < 0.9 * len(rows):
        return not is_tagged
    if len(blocks := _blocks(head)) > 1:
        return all(len(block) == 1 for block in blocks)
    in_capitals = sum(" ".join(row[1:]).isupper() and not row[0].isupper() for row in rows)
    return in_capitals <= max(1, len(rows) / 2)


def _header_and_token(head: Sequence[str], min_width: int) -> tuple[list[str] | None, int]:
    """The fields of a column file's header, if it has one, and the position of its tokens."""
    blocks = _blocks([line for line in head if not line.startswith(_DOCUMENT_START)])
    names = [field.lower() for field in blocks[0][0]] if blocks else []
    token = next((names.index(name) for name in _TOKEN_NAMES if name in names), None)
    if token is not None and any(map(_TAG_NAME.fullmatch, names[token + 1 :])):
        header = blocks[0].pop(0)
        return header, token or int(_are_numbered(blocks, min_width))
    return None, int(_are_numbered(blocks, min_width))


def _are_numbered(blocks: list[list[list[str]]], min_width: int) -> bool:
    """Whether a column before the tokens counts each sentence's words."""
    return any(len(block) > 2 for block in blocks) and any(
        all(
            row[0] == str(number) and len(row) >= min_width
            for block in blocks
            for number, row in enumerate(block, first)
        )
        for first in (0, 1)
    )


def _blocks(head: Sequence[str]) -> list[list[list[str]]]:
    runs = itertools.groupby(head, lambda line: bool(line.strip()))
    return [list(map(_fields, lines)) for is_filled, lines in runs if is_filled]
