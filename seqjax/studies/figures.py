"""A measurement with its spread, and the digits that are worth printing."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

_DIGITS_WITHOUT_A_SPREAD, _MAX_DIGITS = 4, 7  # float32 has seven


class Figures(NamedTuple):
    mean: float
    std: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        """With the sample standard deviation, where there is one."""
        mean = statistics.fmean(values) if all(map(math.isfinite, values)) else sum(values)
        return cls(mean, statistics.stdev(values) if len(values) > 1 and math.isfinite(mean) else None)

    @property
    def place(self) -> int:
        """The power of ten of the last digit that counts: the spread's second, or else the mean's fourth."""
        first = _first_place(self.mean or self.std or 1.0)
        if not self.std:
            return first + 1 - _DIGITS_WITHOUT_A_SPREAD
        return max(_first_place(float(f"{self.std:.1e}")) - 1, first + 1 - _MAX_DIGITS)

    def parts(self, place: int) -> tuple[list[str], int]:
        """The mean and any spread, rounded at one place, and the power of ten that multiplies both."""
        if not math.isfinite(self.mean):
            return [str(self.mean)], 0
        values = [x for x in self if x is not None]
        size = max(map(abs, values))
        power = _first_place(size) if size >= 1e7 or 0 < size < 1e-4 else 0
        return [f"{round(x, -place) / 10**power:z,.{max(0, power - place)}f}" for x in values], power

    def text(self, place: int | None = None) -> str:
        numbers, power = self.parts(self.place if place is None else place)
        return " ± ".join(f"{number}e{power:+03d}" if power else number for number in numbers)

    def __str__(self) -> str:
        return self.text()


def as_number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def places(column: Sequence[Figures]) -> dict[Figures, int]:
    """Where to round each. They share a place as far as each spread then keeps one or two digits."""
    spread = [each.place for each in column if each.std]
    shared = min(max(spread), min(spread) + 1) if spread else -math.inf
    # A mean without a spread keeps two digits at least.
    return {each: int(max(each.place, min(shared, each.place + 2))) for each in column}


def _first_place(value: float) -> int:
    return math.floor(math.log10(abs(value))) if math.isfinite(value) else 0
