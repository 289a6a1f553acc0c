"""A sweep's search space."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from seqjax.errors import UsageError
from seqjax.settings import Declaration


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included. If `log`, their logarithms are spread evenly."""

    low: float
    high: float
    log: bool = False


class Space:
    """For each setting, a `Range` or a list of values."""

    def __init__(
        self, vary: Mapping[str, Range | Sequence[Any]], declared: Mapping[str, Declaration]
    ) -> None:
        if "seed" in vary:
            raise UsageError("--vary_seed: give --seeds, which repeats every trial with each of them")
        self.axes = {name: _checked(declared[name], vary[name]) for name in sorted(vary)}

    @property
    def is_grid(self) -> bool:
        return not any(isinstance(axis, Range) for axis in self.axes.values())

    @property
    def size(self) -> float:
        return math.prod(map(_size, self.axes.values()))

    def describe(self) -> dict[str, Any]:
        return {name: vars(axis) if isinstance(axis, Range) else axis for name, axis in self.axes.items()}

    def holds(self, settings: Mapping[str, Any]) -> bool:
        """`settings` are as JSON gives them."""
        return settings.keys() == self.axes.keys() and all(
            isinstance(value := settings[name], int | float) and axis.low <= value <= axis.high
            if isinstance(axis, Range)
            else settings[name] in json.loads(json.dumps(axis))
            for name, axis in self.axes.items()
        )

    def corner(self) -> dict[str, Any]:
        return {name: axis.low if isinstance(axis, Range) else axis[0] for name, axis in self.axes.items()}

    def grid_point(self, index: int) -> dict[str, Any]:
        """The last setting changes fastest."""
        point = {}
        for name, axis in reversed(self.axes.items()):
            assert isinstance(axis, list)
            index, place = divmod(index, len(axis))
            point[name] = axis[place]
        return dict(reversed(point.items()))


def _checked(item: Declaration, axis: Range | Sequence[Any]) -> Range | list[Any]:
    flag = f"--vary_{item.name}"
    if not isinstance(axis, Range):
        if isinstance(axis, str) or not len(axis):
            raise UsageError(f"{flag}: expected a list of values or a range")
        return list(dict.fromkeys(map(item.checked, axis)))
    if item.kind not in (int, float) or item.is_list:
        raise UsageError(f"{flag}: only a number can have a range; list the values")
    low, high = item.checked(axis.low), item.checked(axis.high)
    if not low < high or (axis.log and low <= 0):
        raise UsageError(f"{flag}: from {low} to {high}; expected the lower first, and above 0 with log")
    return Range(low, high, axis.log)


def _size(axis: Range | list[Any]) -> float:
    if isinstance(axis, Range):
        return axis.high - axis.low + 1 if isinstance(axis.low, int) else math.inf
    return len(axis)
