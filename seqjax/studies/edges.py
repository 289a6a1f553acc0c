"""Whether a winning value lies at the edge of those tried, where a better one may lie beyond."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeAlias

from seqjax.studies.figures import as_number
from seqjax.studies.space import Range

Edge: TypeAlias = Literal["lowest", "highest"]

# The share of a range, on its own scale, that counts as one of its ends.
_MARGIN = 0.1


def edge(value: Any, tried: Collection[Any] | Range, bounds: Mapping[str, float]) -> Edge | None:
    """Which end of `tried` the number `value` is at, if its setting's `bounds` allow one beyond that end.

    What is no number is at no edge, and nor is the only number tried.
    """
    ends = [tried.low, tried.high] if isinstance(tried, Range) else [*filter(_is_finite, tried)]
    if not _is_finite(value) or len({*ends}) < 2:
        return None
    low, high, margin = min(ends), max(ends), _MARGIN if isinstance(tried, Range) else 0
    scale = math.log if isinstance(tried, Range) and tried.log else float
    place = (scale(value) - scale(low)) / (scale(high) - scale(low))
    if place <= margin and low > bounds.get("lowest", -math.inf):
        return "lowest"
    return "highest" if place >= 1 - margin and high < bounds.get("highest", math.inf) else None


def _is_finite(value: Any) -> bool:
    return as_number(value) is not None and math.isfinite(value)
