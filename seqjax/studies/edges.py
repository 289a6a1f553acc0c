"""Whether a winning value lies at the edge of those tried, where a better one may lie beyond."""

import math
from collections.abc import Collection
from typing import Any, Literal, TypeAlias

from seqjax.settings import Declaration
from seqjax.studies.space import Range

Edge: TypeAlias = Literal["lowest", "highest"]

# The share of a range, on its own scale, that counts as one of its ends.
_MARGIN = 0.1


def edge(value: Any, tried: Collection[Any] | Range, declaration: Declaration | None) -> Edge | None:
    """Which end of `tried` the number `value` is at, if its setting allows a value beyond that end.

    What is no number is at no edge, and nor is the only number tried.
    """
    ends = [tried.low, tried.high] if isinstance(tried, Range) else [*filter(_is_number, tried)]
    if not _is_number(value) or len({*ends}) < 2:
        return None
    low, high, margin = min(ends), max(ends), _MARGIN if isinstance(tried, Range) else 0
    scale = math.log if isinstance(tried, Range) and tried.log else float
    place = (scale(value) - scale(low)) / (scale(high) - scale(low))
    if place <= margin and _allows_beyond(declaration, low, -1):
        return "lowest"
    return "highest" if place >= 1 - margin and _allows_beyond(declaration, high, 1) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _allows_beyond(item: Declaration | None, end: float, direction: int) -> bool:
    if item is None:
        return True
    spec = item.spec
    if spec.choices is not None:
        return any(direction * (each - end) > 0 for each in filter(_is_number, spec.choices))
    beyond = end + direction if item.kind is int else math.nextafter(end, direction * math.inf)
    return (
        (spec.at_least is None or beyond >= spec.at_least)
        and (spec.above is None or beyond > spec.above)
        and (spec.at_most is None or beyond <= spec.at_most)
        and (spec.below is None or beyond < spec.below)
    )
