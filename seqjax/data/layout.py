"""Working out how a table is laid out, from its first lines."""

import collections
import csv
import dataclasses
from collections.abc import Collection, Sequence

from seqjax.data.records import column_key

SEPARATORS = ("\t", ",", ";", "|")
# Stands in for the separator of a table that has one column.
NO_SEPARATOR = "\x1f"

_MOST_LINES_ABOVE_A_HEADER = 30
_LONGEST_PREVIEW = 2**12


@dataclasses.dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # the index of the header, or of the first row if there is none
    cells: list[str]  # of that line


def find_header(head: Sequence[str], names: Collection[str], surely_a_table: bool) -> Layout | None:
    """The first line that holds the most of `names`, under whichever separator shows them."""
    keys, best, best_score = set(map(column_key, names)), None, 0
    for index, line in enumerate(head[: _MOST_LINES_ABOVE_A_HEADER + 1]):
        for separator in (*(each for each in SEPARATORS if each in line), NO_SEPARATOR):
            cells = _cells([line], separator)[0]
            score = len(keys.intersection(map(column_key, cells)))
            # Prose may hold one such word between commas.
            plausible = surely_a_table or score > 1 or not "".join(head[:index]).strip()
            if score > best_score and plausible:
                best, best_score = Layout(separator, index, cells), score
    return best


def find_grid(head: Sequence[str], surely_a_table: bool) -> Layout | None:
    """The separator that gives most lines the same number of fields, and the first such line."""
    filled = [line for line in head if line.strip()]
    best, best_share = None, 0.0 if surely_a_table else 0.9
    for separator in SEPARATORS:
        if not surely_a_table and _is_punctuation(separator, filled):
            continue
        rows = _cells(filled, separator)
        width, count = collections.Counter(map(len, rows)).most_common(1)[0]
        if width > 1 and count / len(rows) > best_share:
            fitting = (i for i, line in enumerate(head) if len(_cells([line], separator)[0]) == width)
            index = next(fitting, 0)
            cells = next(row for row in rows if len(row) == width)
            best, best_share = Layout(separator, index, cells), count / len(rows)
    if best is None and surely_a_table:
        return Layout(NO_SEPARATOR, head.index(filled[0]), _cells(filled[:1], NO_SEPARATOR)[0])
    return best


def _is_punctuation(separator: str, lines: Sequence[str]) -> bool:
    """Whether it stands as it would in `label text` lines: after the first word, and before a space."""
    return separator != "\t" and all(
        separator not in line.split(maxsplit=1)[0] and f"{separator} " in line.replace("\n", " ")
        for line in lines
    )


def _cells(lines: Sequence[str], separator: str) -> list[list[str]]:
    previews = [line[:_LONGEST_PREVIEW] for line in lines]
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, previews))))
    return [
        [cell.strip() for cell in row]
        for row in csv.reader(previews, delimiter=separator, skipinitialspace=True)
    ]
