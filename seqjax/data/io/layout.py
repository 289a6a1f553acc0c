"""Working out how a table is laid out, from its first lines."""

import collections
import csv
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence

from seqjax.data.io.records import column_key

# Where two fit equally, the first wins: a text is likelier to hold a comma than a tab.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
# Stands in for the separator of a table that has one column.
NO_SEPARATOR = "\x1f"

_MAX_PREAMBLE_LINES = 30
_MAJORITY_FRACTION = 0.9


@dataclasses.dataclass(frozen=True)
class Layout:
    separator: str
    first_line: int  # the index of the header, or of the first row if there is none
    width: int


def find_header(head: Sequence[str], names: Collection[str], surely_a_table: bool) -> Layout | None:
    """The first line that holds the most of `names`, under whichever separator shows them."""
    keys, best, best_score = set(map(column_key, names)), None, 0
    for index, line in enumerate(head[: _MAX_PREAMBLE_LINES + 1]):
        for separator in (*SEPARATORS, NO_SEPARATOR) if line.strip() else ():
            cells = next(_split(head[index:], separator), [])
            if len(cells) < 2 and separator != NO_SEPARATOR:
                continue
            score = len(keys.intersection(map(column_key, cells)))
            found = Layout(separator, index, len(cells))
            if score > best_score and (score > 1 or _one_name_suffices(head, found, surely_a_table)):
                best, best_score = found, score
    return best


def _one_name_suffices(head: Sequence[str], found: Layout, surely_a_table: bool) -> bool:
    """A word such as "text" may also be a cell of the data, or stand between commas in prose."""
    above = list(_split(head[: found.first_line], found.separator))
    if found.width == 1:
        return surely_a_table or not above
    if any(len(row) == found.width and all(row) for row in above):
        return False
    header, *below = _split(head[found.first_line :], found.separator)
    is_prose = f"{found.separator} " in head[found.first_line] and any(" " in cell for cell in header)
    fitting = sum(len(row) >= found.width for row in below)
    return surely_a_table or (not is_prose and fitting >= _MAJORITY_FRACTION * len(below))


def find_grid(head: Sequence[str], surely_a_table: bool, labelled: bool) -> Layout | None:
    """The separator that gives most lines the same number of fields, and the first such line."""
    filled = [line for line in head if line.strip()]
    best, best_share = None, 0.0 if surely_a_table else _MAJORITY_FRACTION
    for separator in SEPARATORS:
        if not surely_a_table and _is_punctuation(separator, filled, labelled):
            continue
        widths = collections.Counter(map(len, _split(filled, separator)))
        for width, count in widths.most_common(1):
            if width > 1 and count / widths.total() > best_share:
                starts = (next(_split([line], separator), []) for line in head)
                # A spreadsheet pads its title with empty cells.
                full = (i for i, row in enumerate(starts) if len(row) == width and sum(map(bool, row)) > 1)
                # pandas leaves its index unnamed, which in two columns leaves a header one cell.
                is_indexed = width == 2 and filled[0].startswith(separator)
                first = head.index(filled[0]) if is_indexed else next(full, 0)
                best, best_share = Layout(separator, first, width), count / widths.total()
    if best is None and surely_a_table:
        return Layout(NO_SEPARATOR, head.index(filled[0]), 1)
    return best


def _is_punctuation(separator: str, lines: Sequence[str], labelled: bool) -> bool:
    """Whether it stands as it would in lines of text: before a space, or within a number such as 1,000."""
    if separator == "\t":
        return False
    mark = re.escape(separator)
    as_in_prose = re.compile(rf"{mark}( \S|\s*$)|\d{mark}\d{{3}}\b")
    if labelled:  # In `label text` lines, it also comes after the first word.
        return all(as_in_prose.search(line) and separator not in line.split(maxsplit=1)[0] for line in lines)
    separated = sum(separator in as_in_prose.sub("", line) for line in lines)
    return len(lines) < 2 or separated < _MAJORITY_FRACTION * len(lines)


def _split(lines: Sequence[str], separator: str) -> Iterator[list[str]]:
    """The rows that are not empty lines, read leniently."""
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        if len(row) > 1 or "".join(row).strip():
            yield [cell.strip() for cell in row]
