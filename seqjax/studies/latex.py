"""A table in LaTeX, with the rules of the booktabs package."""

import logging
import math
import re
from collections.abc import Sequence

from seqjax.studies.figures import Figures

_ESCAPES = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    # The default font has other signs in their places.
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"`": r"\textasciigrave{}", "'": r"\textquotesingle{}"}
    # After the end of a row, these would be its arguments.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)
_TEXT_WIDTH = 7  # inches, across both columns of a page

_log = logging.getLogger(__name__)


def escaped(text: str) -> str:
    """Two hyphens would become a dash."""
    return re.sub(r"-(?=-)", "-{}", text.translate(_ESCAPES))


def figures(cell: Figures, place: int) -> str:
    if not math.isfinite(cell.mean):
        return {math.inf: r"$\infty$", -math.inf: r"$-\infty$"}.get(cell.mean, "NaN")
    numbers, power = cell.parts(place)
    text = r" \pm ".join(numbers).replace(",", "{,}")
    if power:
        text = (f"({text})" if numbers[1:] else text) + rf" \times 10^{{{power}}}"
    return f"${text}$"


def tabular(header: Sequence[str], body: Sequence[Sequence[str]], numeric: Sequence[bool]) -> str:
    """The body is LaTeX already."""
    names = [escaped(name.replace("_per_", "/").replace("_", " ")) for name in header]
    if (inches := _width([names, *body])) > _TEXT_WIDTH:
        _log.warning("The table is about %.0f inches wide. To fit a page, choose its --columns.", inches)
    first, *rows = (" & ".join(line) + r" \\" for line in (names, *body))
    start = rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in numeric)}}}"
    table = [start, r"\toprule", first, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*table, ""])


def _width(lines: Sequence[Sequence[str]]) -> float:
    """In inches at 10 points, where a digit takes 5 and a column's margins 12."""
    letters = [[len(re.sub(r"\\[a-z]+|[\\${}]", "", cell)) for cell in line] for line in lines]
    return sum(5 * max(column) + 12 for column in zip(*letters, strict=True)) / 72.27
