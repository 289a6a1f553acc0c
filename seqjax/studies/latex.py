"""A table in LaTeX, with the rules of the booktabs package."""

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
    first, *rows = (" & ".join(line) + r" \\" for line in (names, *body))
    start = rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in numeric)}}}"
    table = [start, r"\toprule", first, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*table, ""])
