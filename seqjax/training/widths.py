"""Finding the width whose parameter count is nearest to a target. Each count takes a tracing, so few are."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

Shapes: TypeAlias = Sequence[tuple[int, ...]]

# How a model refuses a width. JAX raises a TypeError for a reshape that does not divide.
REFUSALS = (ValueError, AssertionError, TypeError, ZeroDivisionError)

# One of these suits almost any rule of divisibility.
_LIKELY = (64, 96, 100, 63, 256, 143, 840, 12, 1)
_MAX_INTERPOLATIONS = 12
_RAGGED_RADIUS = 8

_Found = TypeVar("_Found")


def first_accepted(make: Callable[[int], _Found], widths: Iterable[int]) -> _Found:
    """What `make` gives for one of `widths` or a likely one. If it refuses all, that is no width's fault."""
    errors = []
    for width in dict.fromkeys([*widths, *_LIKELY]):
        try:
            return make(width)
        except REFUSALS as error:
            errors.append(error)
    raise errors[0]


class Search:
    """Counts may stay level, and may dip where the width equals another of the model's sizes.

    Attributes:
      counts: by width, of those that were tried and accepted.
    """

    def __init__(self, shapes_at: Callable[[int], Shapes], target: int, widest: int) -> None:
        self._shapes_at, self._target, self._widest = shapes_at, target, widest
        self._tried: set[int] = set()
        self._sizes: list[set[int]] = []
        self.counts: dict[int, int] = {}

    def nearest(self, starts: Iterable[int]) -> int:
        """The narrowest of the nearest widths."""
        start = first_accepted(self._count, starts)
        for factor in (4, 16):  # A multiple keeps to the rule that the start keeps to.
            if len({*self.counts.values()}) == 1:
                self._try([factor * start])
        while not self.is_level and any(map(self._try, [*map(self._by_promise, self._gaps()), self._odd()])):
            pass
        return self._best

    @property
    def is_level(self) -> bool:
        return len(self.counts) > 1 and len({*self.counts.values()}) == 1

    @property
    def _best(self) -> int:
        return min(self.counts, key=self._rank)

    def _rank(self, width: int) -> tuple[int, int]:
        return abs(self.counts[width] - self._target), width

    def _count(self, width: int) -> int:
        self._tried.add(width)
        shapes = self._shapes_at(width)
        self.counts[width] = sum(map(math.prod, shapes))
        self._sizes.append({*itertools.chain(*shapes)})
        return width

    def _try(self, widths: Iterable[int]) -> bool:
        """Counts the first new one that is accepted, if there is one."""
        for width in widths:
            if 1 <= width <= self._widest and width not in self._tried:
                try:
                    return bool(self._count(int(width)))
                except REFUSALS:
                    continue
        return False

    def _gaps(self) -> list[tuple[int, int]]:
        """Between the widths counted so far: those across the target, and then those beside the best."""
        beyond = min(4 * max(self.counts), self._widest) + 1
        is_over = {0: False, beyond: True} | {width: n >= self._target for width, n in self.counts.items()}
        gaps = [(low, high) for low, high in itertools.pairwise(sorted(is_over)) if high - low > 1]
        across = [(low, high) for low, high in gaps if is_over[low] != is_over[high]]
        return across + [gap for gap in gaps if self._best in gap]

    def _by_promise(self, gap: tuple[int, int]) -> Iterable[int]:
        """The widths in it, by a quadratic through the nearest counts. Where that is slow, by bisection."""
        widths, near = np.arange(gap[0] + 1, gap[1]), sorted(self.counts, key=self._rank)[:3]
        if len(self.counts) > _MAX_INTERPOLATIONS or len(near) == 1:
            misses = widths - sum(gap) / 2
        else:
            errors = [float(self.counts[width] - self._target) for width in near]
            misses = np.polynomial.Polynomial.fit(near, errors, len(near) - 1)(widths)
        return widths[np.argsort(np.abs(misses), kind="stable")]

    def _odd(self) -> list[int]:
        """Near the best, the widths whose counts may break the trend.

        A model may drop a projection between equal sizes, as tied embeddings do, and a bidirectional layer is
        twice its width. If the count falls anywhere else, no trend holds from one width to the next.
        """
        fixed, best = set.intersection(*self._sizes), self._best
        equal = fixed | {size // 2 for size in fixed if size % 2 == 0}
        others = [self.counts[width] for width in sorted(self.counts.keys() - equal)]
        around = range(best - _RAGGED_RADIUS, best + _RAGGED_RADIUS + 1) if others != sorted(others) else ()
        return [*sorted(width for width in equal if best / 2 <= width <= 2 * best), *around]
