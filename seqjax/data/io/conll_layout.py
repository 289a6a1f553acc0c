"""Working out which columns of a tagged file hold the tokens and the tags, from its first lines."""

import collections
import csv
import dataclasses
import itertools
import re
import statistics
from collections.abc import Collection, Sequence

from seqjax.data.io.layout import MAX_TITLE_LINES, SEPARATORS
from seqjax.data.io.records import column_key
from seqjax.data.io.row_settings import TagFormat
from seqjax.data.io.schema import Schema, is_id_name, named_columns
from seqjax.data.io.text import suffix_of
from seqjax.errors import UsageError, listed

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
CONLLU_ID = re.compile(r"\d+([-.]\d+)?", re.ASCII)
DOCUMENT_START = "-DOCSTART-"
_SENTENCE_NAME = re.compile(r"sent(ence)?[ _.-]?(#|id|idx|index|no|nr|num|number)?\.?")

TOKEN_NAMES = ("word", "words", "token", "tokens", "form", "text")
_TAG_NAME = re.compile(r".*(tag|label)s?|ner?|[ux]?pos|chunk|entity(.type)?|(bio|iob)(2|es)?")
_SPAN_TAG = re.compile(r"O|[BIMESLU]-.+", re.IGNORECASE)
_DIGIT = re.compile(r"\d")

# Fewer rows show nothing about a column.
_MIN_ROWS = 4

_Block = list[list[str]]


@dataclasses.dataclass(frozen=True)
class TagLayout:
    format: str  # "conllu", "columns" or "lines"
    separator: str = ""  # with CSV's quoting; "" for white space without it
    names: tuple[str, ...] = ()
    header: int = -1  # the index of its line
    width: int = 0
    token: int = 0
    tag: int = -1
    sentence: int | None = None  # a column whose value changes where a sentence starts
    splits_at_empty_lines: bool = True
    has_features: bool = False  # whether words have fields such as Number=Sing, which look like comments


def infer_layout(
    name: str,
    head: Sequence[str],
    settings: TagFormat,
    trained_on: Schema,
    known_tags: Collection[str] | None,
    is_table: bool,
) -> TagLayout:
    """Raises where the lines leave more than one reading. Unless `is_table`, lines to tag may be text."""
    words = [line for line in head if line.strip() and not line.startswith(("#", DOCUMENT_START))]
    first, labelled = split(words[0]) if words else [""], known_tags is None
    if suffix_of(name) == ".conllu" or (len(first) == len(CONLLU_COLUMNS) and CONLLU_ID.fullmatch(first[0])):
        layout = TagLayout("conllu", names=CONLLU_COLUMNS, width=len(CONLLU_COLUMNS))
        token = _position(name, layout, "text_column", settings, Schema())
        tag = _position(name, layout, "label_column", settings, trained_on)
        return dataclasses.replace(layout, token=token or 1, tag=tag or 3)
    if first[0].startswith('{"'):
        raise UsageError(f"{name} looks like JSON Lines. Give it a name that ends in .jsonl")

    layout = _find_header(head, settings, trained_on, is_table) or TagLayout(
        "columns", _separator(words, is_table, labelled)
    )
    may_be_text = not (
        is_table or settings.header or settings.text_column or (layout.names and layout.separator)
    )
    if known_tags is not None and may_be_text and _is_text(name, head, known_tags, trained_on):
        return TagLayout("lines")
    blocks = _blocks(head[layout.header + 1 :], layout.separator, len(layout.names))
    widths = [len(row) for block in blocks for row in block] or [1 + labelled]
    layout = dataclasses.replace(layout, width=len(layout.names) or statistics.mode(widths))
    blocks = [[row for row in block if len(row) == layout.width] for block in blocks]
    # A position says nothing about the tokens of a file of another width.
    alike = trained_on if layout.names or layout.width == trained_on.width else Schema()
    token = _position(name, layout, "text_column", settings, alike)
    tag = _position(name, layout, "label_column", settings, trained_on) if labelled else -1
    rows = [row for block in blocks for row in block]
    has_tags = labelled or (
        layout.width > 1 and 2 * sum(row[-1] in (known_tags or ()) for row in rows) > len(rows)
    )
    if layout.names:
        layout = _with_named_roles(name, layout, token, tag)
        if token is None and not layout.token and not is_role(layout.names[0]):
            layout = dataclasses.replace(
                layout, token=_unnamed_token(name, blocks, layout.width - has_tags, tag)
            )
    else:
        if (labelled or is_table) and settings.header is None:
            _check_for_header(name, blocks)
        token = _unnamed_token(name, blocks, layout.width - has_tags, tag) if token is None else token
        layout = dataclasses.replace(
            layout, token=token, tag=max(layout.width - 1, 1) if tag is None else tag
        )
    if layout.tag == layout.token:
        raise UsageError(
            f"{name}: column {layout.tag} cannot hold both tokens and tags. Check --label_column"
        )
    is_lone = is_table and bool(words) and column_key(words[0].strip('"')) in TOKEN_NAMES
    _check_are_words(
        name, words[1:] if is_lone else [row[layout.token] for row in rows if row[layout.token :]]
    )
    if layout.names and layout.sentence is None and len(blocks) == 1:
        layout = dataclasses.replace(layout, sentence=_sentence_column(layout, rows))
    has_features = any("=" in "".join(row[layout.token + 1 :]) for row in rows)
    splits = layout.sentence is None or not (is_table or layout.separator)
    return dataclasses.replace(layout, splits_at_empty_lines=splits, has_features=has_features)


def split(line: str, separator: str = "", width: int = 0) -> list[str]:
    """Where there are tabs, only they separate. A no-break space never does, and a token may be a space."""
    if separator:
        is_padded = separator == " " or ' "' in line
        line = line.replace("\r", " ").strip(" " * is_padded)
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=is_padded), [])
    elif "\t" in line.strip(" \t") or line.count("\t") == width - 1 > 0:
        fields = line.split("\t") if line.count("\t") == width - 1 else line.strip(" \t").split("\t")
    else:
        fields = list(filter(None, line.strip(" \t").split(" "))) or [""]
        fields = [" ", *fields] if line.startswith("  ") and len(fields) == width - 1 else fields
    return [field.strip(" ") or field[:1] for field in fields]


def is_role(column: str) -> bool:
    key = column_key(column)
    return key in TOKEN_NAMES or bool(_TAG_NAME.fullmatch(key) or _SENTENCE_NAME.fullmatch(key))


def _is_text(name: str, head: Sequence[str], known_tags: Collection[str], trained_on: Schema) -> bool:
    """Whether each line is a sentence. Columns are regular, and have tabs, tags or empty lines."""
    blocks = _blocks(head) or _blocks([line.lstrip("#") for line in head if line[1:2].strip()])
    rows = [row for block in blocks for row in block]
    widths = collections.Counter(map(len, rows))
    if set(widths) <= {1} or any("\t" in line.strip() for line in head):
        return False
    tags = [row[-1].strip('"') for row in rows]
    is_tagged = sum(tag in known_tags and tag[:1].isalnum() for tag in tags) > len(rows) / 2
    if is_tagged or max(widths.values()) < 0.9 * len(rows):
        return not is_tagged
    in_capitals = sum(" ".join(row[1:]).isupper() and not row[0].isupper() for row in rows)
    if len(blocks) == 1 or all(len(block) == 1 for block in blocks):
        return len(blocks) > 1 or in_capitals <= max(1, len(rows) / 2)
    if 2 * in_capitals > len(rows) or statistics.mode(map(len, rows)) <= max(2, trained_on.width):
        return False
    raise UsageError(
        f"each line of {name} may be a sentence or a word. Give --format=lines or --format=table"
    )


def _find_header(
    head: Sequence[str], settings: TagFormat, trained_on: Schema, is_table: bool
) -> TagLayout | None:
    """The first line that could be a row, if it is asked for, or names the tokens and one more column."""
    filled = [
        i for i, line in enumerate(head) if line.strip() and not line.startswith(("# ", DOCUMENT_START))
    ]
    if not filled or settings.header is False:
        return None
    # A title, which has other fields, is among the first lines if there is one.
    body = [head[i] for i in filled[min(MAX_TITLE_LINES, len(filled) // 2) :]]
    separator = _separator(body, is_table)
    width = statistics.mode(max(len(split(line, separator)), line.rstrip().count("\t") + 1) for line in body)
    rows = [split(head[i], separator, width) for i in filled]
    flagged = {column_key(name) for name in named_columns(settings)}
    known = {*flagged, *map(column_key, named_columns(trained_on))}
    for count, names in enumerate(rows[: MAX_TITLE_LINES + 1]):
        keys = list(map(column_key, names))
        roles = [key for key in keys if key in known or is_role(key)]
        if any(row[-1:] == names[-1:] and row != names for row in rows) and _TAG_NAME.fullmatch(keys[-1]):
            roles.pop()  # It is a tag, since other words have it too.
        has_token = any(key in TOKEN_NAMES or key in known for key in roles)
        is_full = len(names) == width and all(names[1:])
        is_named = flagged.intersection(roles) or (
            has_token and (len(roles) > 1 or (is_table and (width == 1 or any(map(is_id_name, keys)))))
        )
        if len(names) == width and (is_named or (settings.header and is_full)):
            return TagLayout("columns", separator, tuple(names), filled[count])
        # A title can have as many words as a row has fields, and an empty line then tells them apart.
        if is_full and (count or filled[1:2] == [filled[0] + 1]):
            break
    return None


def _separator(lines: Sequence[str], is_table: bool, may_be_csv: bool = True) -> str:
    """White space, unless another mark joins the fields, or a column is always in quotation marks."""
    rows = list(map(split, lines))
    for mark in SEPARATORS if is_table or may_be_csv else ():
        is_everywhere = bool(lines) and all(mark in line and "\t" not in line for line in lines)
        if is_everywhere and (
            is_table or min(map(len, rows)) == 1 or all(row[0].endswith(mark) for row in rows)
        ):
            return mark
    for column in (*zip(*rows, strict=False), [row[-1] for row in rows]):
        if rows and all(re.fullmatch('".+|.+"', cell) for cell in column):
            return "\t" if "\t" in lines[0] else " "
    return ""


def _position(name: str, layout: TagLayout, flag: str, settings: TagFormat, trained_on: Schema) -> int | None:
    """Of the column that the flag names, or else of the run's, if this file has it."""
    given, keys = getattr(settings, flag), list(map(column_key, layout.names))
    column = column_key(given or getattr(trained_on, flag) or "")
    if column and column in keys:
        return keys.index(column)
    if column.isdecimal() and int(column) < layout.width:
        return int(column)
    # With one column of tags, a name that is meant for the command's CoNLL-U files can mean no other.
    if given and not (layout.width == 2 and not keys and column in CONLLU_COLUMNS):
        found = listed(layout.names) if keys else f"no header, and the columns 0 to {layout.width - 1}"
        raise UsageError(f"--{flag}={given}: {name} has {found}")
    return None


def _with_named_roles(name: str, layout: TagLayout, token: int | None, tag: int | None) -> TagLayout:
    """The tags are in the column named tag or label, or else in the last, unless its name is an input's."""
    keys = dict(enumerate(map(column_key, layout.names)))
    sentence = next((i for i, key in keys.items() if _SENTENCE_NAME.fullmatch(key) and i != token), None)
    free = {
        i: key for i, key in keys.items() if key and i not in (token, tag, sentence) and not is_id_name(key)
    }
    if token is None:
        token = next(
            (i for usual in TOKEN_NAMES for i, key in free.items() if key == usual), min(free, default=0)
        )
        free.pop(token, None)
    if tag is None:
        plain = [i for i, key in free.items() if key in ("tag", "tags", "label", "labels")]
        named = [i for i, key in free.items() if _TAG_NAME.fullmatch(key)]
        last = max(free, default=None)
        is_last = not named or named == [last] or (named[-1] == last and "pos" not in free[last])
        if last is None or len(plain) > 1 or not (plain or is_last):
            raise UsageError(
                f"{name} has the columns {listed(layout.names)}. Name that of the tags with --label_column"
            )
        tag = plain[0] if plain else last
    return dataclasses.replace(layout, token=token, tag=tag, sentence=sentence)


def _check_for_header(name: str, blocks: list[_Block]) -> None:
    first, *below = [row for block in blocks for row in block] or [[]]
    has_name = any(column_key(cell) in TOKEN_NAMES for cell in first) or any(map(is_role, first[1:]))
    is_odd = len(below) > _MIN_ROWS and all(_SPAN_TAG.fullmatch(row[-1]) for row in below)
    if (
        (has_name or (is_odd and not _SPAN_TAG.fullmatch(first[-1])))
        and below
        and all(row[-1] != first[-1] for row in below)
    ):
        raise UsageError(
            f"{name}: its first line, {listed(first)}, may be a header or a word. Give --header or --noheader"
        )


def _unnamed_token(name: str, blocks: list[_Block], inputs: int, tag: int | None) -> int:
    """The first column that is not the tags' and does not number each sentence's words, of `inputs` such."""
    rows, token = [row for block in blocks for row in block], int(tag == 0)
    if (
        inputs > 1
        and any(len(block) > 2 for block in blocks)
        and any(
            all(row[token] == str(number) for block in blocks for number, row in enumerate(block, first))
            for first in (0, 1)
        )
    ):
        token, inputs = token + 1, inputs - 1
    if len(rows) < _MIN_ROWS or inputs < 1:
        return token
    firsts, lasts = [row[token] for row in rows], [row[-1] for row in rows]
    are_ids = inputs > 1 and (all(map(_DIGIT.search, firsts)) or len(set(firsts)) == 1 < len(set(lasts)))
    are_spans = all(map(_SPAN_TAG.fullmatch, firsts[1:]))
    are_letters = max(map(len, firsts)) == 1  # As in DNA.
    in_capitals = all(map(str.isupper, firsts)) and not (are_letters or all(map(str.isupper, lasts)))
    are_tags = tag is None and (are_spans or in_capitals) and len(set(firsts)) < len(set(lasts))
    if are_ids or are_tags:
        raise UsageError(
            f"{name}: column {token} holds {listed(dict.fromkeys(firsts), 3)}, which look like "
            f"{'ids' if are_ids else 'tags'}. Give the tokens' position, from 0, with --text_column"
            + ", and the tags' with --label_column"
            * are_tags
        )
    if tag is None and all(re.fullmatch(r"-?\d*\.\d+", cell) for cell in lasts):
        raise UsageError(
            f"{name}: its last column holds {listed(lasts, 3)}, which look like scores. Give the tags' "
            "position, from 0, with --label_column"
        )
    return token


def _check_are_words(name: str, tokens: list[str]) -> None:
    if 2 * sum(token.count(" ") > 1 for token in tokens) > len(tokens):
        raise UsageError(
            f"{name} has sentences, such as {listed(tokens[:1])}, in place of tokens. Give a word in each "
            "row or lists of words, or to predict, a text file with a sentence on each line"
        )


def _sentence_column(layout: TagLayout, rows: _Block) -> int | None:
    """The one with the most ids, of those in which each id has one run of rows, and most runs are long."""
    counts = {}
    for index, name in enumerate(layout.names):
        runs = [cell for cell, _ in itertools.groupby(row[index] for row in rows)]
        is_free = index not in (layout.token, layout.tag) and not is_role(name)
        if is_free and 1 < len(runs) == len(set(runs)) <= len(rows) / 2 and all(map(_DIGIT.search, runs)):
            counts[index] = len(runs)
    return max(counts, key=counts.__getitem__, default=None)


def _blocks(head: Sequence[str], separator: str = "", width: int = 0) -> list[_Block]:
    """The rows of each sentence, without those that may be comments."""
    rows = (split(line, separator, width) for line in head if not line.startswith(("#", DOCUMENT_START)))
    runs = itertools.groupby(rows, lambda row: bool("".join(row).strip()))
    return [list(block) for is_filled, block in runs if is_filled]
