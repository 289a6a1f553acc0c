"""Shapes and sizes as the flags give them: numbers, and ranges that double."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

from seqjax.benchmark.cases import Shape
from seqjax.errors import UsageError
from seqjax.models.config import MAX_WIDTH

SIZES = ("sequence_length", "batch_size", "hidden_size")  # in a shape's order

_MAX_CASES = 512
_MAX_ELEMENTS = 2**32


def check_count(cases: int) -> None:
    if cases > _MAX_CASES:
        raise UsageError(
            f"that is at least {cases:,} cases, each of which is compiled for every method, and the limit is "
            f"{_MAX_CASES}. Give fewer sizes, or fewer of --cell, --passes and --dtype"
        )


def parse_sizes(flag: str, texts: Sequence[str]) -> list[int]:
    found = [_sizes(text) for text in texts]
    if not all(found):
        raise UsageError(
            f"--{flag}={texts[found.index([])]}: expected positive whole numbers, as in 1,8,64, or a range "
            "with the lower first, as in 1..64"
        )
    return sorted({size for sizes in found for size in sizes})


def parse_shapes(texts: Sequence[str], given: Mapping[str, list[int]]) -> list[Shape]:
    """Every combination, with the `given` sizes in place of the shapes' own."""
    shapes: dict[Shape, None] = {}
    for text in texts:
        axes = [_sizes(part) for part in text.lower().split("x")]
        if len(axes) not in (3, 4) or not all(axes):
            raise UsageError(
                f"--shapes={text}: expected TxBxH or TxBxHxD in positive numbers or ranges, such as "
                "128x32x256 or 128x1..64x256"
            )
        axes[:3] = [given.get(name, own) for name, own in zip(SIZES, axes, strict=False)]
        check_count(max(len(shapes), math.prod(map(len, axes))))
        shapes |= {Shape(*sizes[:3], sizes[-1]): None for sizes in itertools.product(*axes)}  # type: ignore[call-arg]
    for shape in shapes:
        if max(shape[2:]) > MAX_WIDTH or shape.steps * shape.batch * max(shape[2:]) > _MAX_ELEMENTS:
            raise UsageError(
                f"--shapes={shape}: the limits are {MAX_WIDTH:,} for H and D, and 2^32 for T x B x H"
            )
    return list(shapes)


def _sizes(text: str) -> list[int]:
    """Empty if the text is neither. A range has both its ends. A sweep would write it with "log:"."""
    if not (match := re.fullmatch(r"(?:log:)?([1-9][0-9]{0,9})(?:\.\.([1-9][0-9]{0,9}))?", text.strip())):
        return []
    low, high = int(match[1]), int(match[2] or match[1])
    return [low << n for n in range(high.bit_length()) if low << n < high] + [high] * (low <= high)
