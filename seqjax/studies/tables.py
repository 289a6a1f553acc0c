"""A table, for a terminal, or as Markdown, CSV or LaTeX."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from seqjax.errors import UsageError
from seqjax.pictures import as_label
from seqjax.spreadsheets import as_text
from seqjax.studies import latex
from seqjax.studies.figures import Figures, places

GROUP = "group"
STYLES = ("table", "markdown", "csv", "latex")

_LONGEST_CELL = 300
_NUMBER = re.compile(r"-?\d[\d.]*(e[-+]\d+)?")


def render(
    rows: Sequence[dict[str, Any]], columns: Sequence[str], style: str, notes: Sequence[str] = ()
) -> str:
    """Cells are text, whole numbers or `Figures`. A column that no row has is left out."""
    columns = [name for name in dict.fromkeys(columns) if any(row.get(name) is not None for row in rows)]
    if style == "csv":
        return _as_csv(rows, columns)
    cells = [[row.get(name) for row in rows] for name in columns]
    numeric = [all(not isinstance(x, str) or not x or _NUMBER.fullmatch(x) for x in each) for each in cells]
    header = [as_label(name, _LONGEST_CELL) for name in columns]
    body = [[*line] for line in zip(*(_texts(each, style) for each in cells), strict=True)]
    notes = [as_label(note, 10 * _LONGEST_CELL) for note in notes]
    if style == "latex":
        return latex.tabular(header, body, numeric)
    if style == "markdown":
        table, notes = _as_markdown([header, *body], numeric), [*map(_for_markdown, notes)]
    else:
        table = _for_a_terminal([header, *body], numeric)
    return "\n".join([table, *notes, ""]) if notes else table


def checked_columns(wanted: Sequence[str], rows: Sequence[dict[str, Any]], usual: Sequence[str]) -> list[str]:
    known = {name for row in rows for name, cell in row.items() if cell is not None}
    if unknown := [name for name in wanted if name not in known]:
        raise UsageError(
            f"--columns={unknown[0]}: expected a setting, or one of "
            f"{', '.join(filter(known.__contains__, dict.fromkeys(usual)))}"
        )
    return [*wanted]


def _texts(column: Sequence[Any], style: str) -> list[str]:
    def text(cell: Any) -> str:
        if isinstance(cell, Figures):
            return (latex.figures if style == "latex" else Figures.text)(cell, rounding[cell])
        plain = (
            "" if cell is None else f"{cell:,}" if isinstance(cell, int) else as_label(cell, _LONGEST_CELL)
        )
        return latex.escaped(plain) if style == "latex" else plain

    rounding = places([cell for cell in column if isinstance(cell, Figures)])
    return [*map(text, column)]


def _as_csv(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> str:
    """At full precision, with each spread in a column of its own."""
    cells: dict[str, list[Any]] = {}
    for name in columns:
        values: list[Any] = [row.get(name) for row in rows]
        cells[name] = [
            v.mean if isinstance(v, Figures) else as_text(v) if isinstance(v, str) else v for v in values
        ]
        stds = [value.std if isinstance(value, Figures) else None for value in values]
        if any(std is not None for std in stds):
            cells[f"{name}_std"] = stds
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows([map(as_text, cells), *zip(*cells.values(), strict=True)])
    return file.getvalue()


def _as_markdown(lines: list[list[str]], numeric: list[bool]) -> str:
    header, *body = ([*map(_for_markdown, line)] for line in lines)
    rule = ["---:" if right else "---" for right in numeric]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))


def _for_markdown(text: str) -> str:
    """An underscore within a word is no emphasis."""
    return re.sub(r"[\\`*|<>\[\]~$&]|\b_|_\b", r"\\\g<0>", text)


def _for_a_terminal(lines: list[list[str]], numeric: list[bool]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    header, *body = lines
    columns = [
        Column(name, justify="right" if right else "left")
        for name, right in zip(header, numeric, strict=True)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, pad_edge=False)
    for before, line in zip([*body[:1], *body], body, strict=False):
        if header[0] == GROUP and line[0] != before[0]:
            table.add_row()
        table.add_row(*line)
    # Wide enough that nothing is ever cut short.
    Console(file=(file := io.StringIO()), width=10_000, markup=False, emoji=False, highlight=False).print(
        table
    )
    return "".join(f"{line.rstrip()}\n" for line in file.getvalue().splitlines())
