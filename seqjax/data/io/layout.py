"""Working out how a table is laid out, from its first lines."""

import collections
import csv
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence

from seqjax.data.io.records import FASTTEXT_LABEL, column_key

# Where two fit equally, the first wins: a text is likelier to hold a comma than a tab.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas"}
# Stands in for the separator of a table that has one column.
NO_SEPARATOR = "\x1f"
MAX_TITLE_LINES = 30
MAX_TITLE_ROWS = 3  # of those, lines that could be rows

_MAJORITY_FRACTION = 0.9


@dataclasses.dataclass(frozen=True)
class Layout:
    format: str
    separator: str = ""
    width: int = 0
    header: int | None = None  # the index of its line


def infer_layout(
    head: Sequence[str],
    names: Collection[str],
    format: str | None,
    header: bool | None,
    surely_columns: bool,
    labelled: bool,
    min_names: int,
) -> Layout:
    """All that is guessed about a file but the roles of its columns. The arguments are `open_table`'s."""
    head, start = [line.replace("\r", " ") for line in head], "".join(head).lstrip()
    if format is None and start.startswith(('{"', '{ "')):
        return Layout("jsonl")
    marked = [bool(FASTTEXT_LABEL.search(line)) for line in head if line.strip()]
    is_marked = 2 * sum(marked) > len(marked)
    if start and format in (None, "table"):
        sure = surely_columns or format == "table"
        if header is not False and (found := _find_header(head, names, sure, bool(header), min_names)):
            return found
        found = _find_grid(head, sure, labelled)
        if found and (sure or not is_marked or (found.separator, found.width) != ("\t", 2)):
            # With no header to mark the start, a line that does not fit is an error and not a title.
            return found if header else dataclasses.replace(found, header=None)
    if format in (None, "labelled_lines") and is_marked:
        return Layout("fasttext")
    if format in (None, "table"):
        return Layout("labelled_lines" if labelled else "lines")
    return Layout(format)


def _find_header(
    head: Sequence[str], names: Collection[str], sure: bool, required: bool, min_names: int
) -> Layout | None:
    """The first line that holds the most of `names`, under whichever separator shows them."""
    keys, best, best_score = set(map(column_key, names)), None, 0
    for index, line in enumerate(head[: MAX_TITLE_LINES + 1]):
        for separator in (*SEPARATORS, NO_SEPARATOR) if line.strip() else ():
            cells = next(_split(head[index:], separator), [])
            if len(cells) < 2 and separator != NO_SEPARATOR:
                continue
            score = len(keys.intersection(map(column_key, cells)))
            is_better = score > best_score and score >= min(min_names, len(cells))
            if is_better and _is_header(head, index, separator, score, sure, required):
                best, best_score = Layout("table", separator, len(cells), index), score
    return best


def _is_header(
    head: Sequence[str], index: int, separator: str, names: int, sure: bool, required: bool
) -> bool:
    """A word such as "text" may also be a cell of the data, or stand between commas in prose."""
    above, (header, *below) = list(_split(head[:index], separator)), _split(head[index:], separator)
    is_set_apart = not head[index - 1].strip() and bool("".join(head[index + 1 : index + 2]).strip())
    if len(header) == 1:
        return not above or (sure and (is_set_apart or len(above) <= MAX_TITLE_ROWS))
    if len(header) > 2 and not any(header[1:]) and any(all(row[1:]) and row[2:] for row in above):
        return False  # As pandas names its index, below the columns.
    if full := [row for row in above if len(row) == len(header) and all(row)]:
        # Lines such as "Exported,2020" are a title only if nothing suggests that they are rows.
        cells = {cell for row in below for cell in enumerate(row)}
        recur = any(cell in cells for row in full for cell in enumerate(row))
        return names > 1 and (required or is_set_apart) and not recur
    is_prose = f"{separator} " in head[index] and (bool(above) or any(" " in cell for cell in header))
    fitting = sum(len(row) >= len(header) for row in below)
    return (
        names > 1 or sure or (not is_prose and fitting >= max(bool(above), _MAJORITY_FRACTION * len(below)))
    )


def _find_grid(head: Sequence[str], sure: bool, labelled: bool) -> Layout | None:
    """The separator that gives most lines the same number of fields, and the first such line."""
    filled = [line for line in head if line.strip()]
    best, best_share = None, 0.0 if sure else _MAJORITY_FRACTION
    for separator in SEPARATORS:
        if not sure and _is_punctuation(separator, filled, labelled):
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
                best, best_share = Layout("table", separator, width, first), count / widths.total()
    if best is None and sure:
        return Layout("table", NO_SEPARATOR, 1, head.index(filled[0]))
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
