"""A sweep's search space."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from seqjax.errors import UsageError
from seqjax.settings import Declaration

FLAGFILE = "flagfile"


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included. If `log`, their logarithms are spread evenly."""

    low: float
    high: float
    log: bool = False


# What a setting varies over. For "flagfile" that is dicts of settings, by their labels.
Axis: TypeAlias = Range | Sequence[Any] | Mapping[str, Mapping[str, Any]]


class Space:
    """For each setting, a `Range` or a list of values. The values of "flagfile" are labels of `flagfiles`."""

    def __init__(self, vary: Mapping[str, Any], declared: Mapping[str, Declaration]) -> None:
        if "seed" in vary:
            raise UsageError("--vary_seed: give --seeds, which repeats every trial with each of them")
        self.flagfiles: dict[str, dict[str, Any]] = vary.get(FLAGFILE, {})
        self.axes = {
            name: [*self.flagfiles] if name == FLAGFILE else _checked(declared[name], vary[name])
            for name in sorted(vary)
        }
        self.stored_axes = json.loads(json.dumps(self.describe()))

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
            includes(axis, [settings[name]]) for name, axis in self.stored_axes.items()
        )

    def corner(self) -> dict[str, Any]:
        return {name: axis.low if isinstance(axis, Range) else axis[0] for name, axis in self.axes.items()}

    def grid(self) -> Iterator[dict[str, Any]]:
        """As JSON gives them. The last setting changes fastest."""
        points = itertools.product(*self.stored_axes.values())
        return (dict(zip(self.axes, values, strict=True)) for values in points)

    def untried(self, tried: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        """The rest of the grid."""
        known = {repr([settings[name] for name in self.axes]) for settings in tried}
        return (point for point in self.grid() if repr([*point.values()]) not in known)

    def place(self, settings: Mapping[str, Any]) -> list[int]:
        """Sorts points as the grid does."""
        return [axis.index(settings[name]) for name, axis in self.stored_axes.items()]


def includes(axis: Any, part: Any) -> bool:
    """Whether one axis has all that another has. Both are as sweep.json holds them."""
    if isinstance(axis, list):
        return isinstance(part, list) and all(value in axis for value in part)
    if isinstance(axis, dict) and isinstance(part, dict):
        return axis["log"] == part.get("log") and includes(axis, [part.get("low"), part.get("high")])
    return (
        isinstance(axis, dict)
        and isinstance(part, list)
        and all(isinstance(value, int | float) and axis["low"] <= value <= axis["high"] for value in part)
    )


def _checked(item: Declaration, axis: Range | Sequence[Any]) -> Range | list[Any]:
    flag = f"--vary_{item.name}"
    if not isinstance(axis, Range):
        if isinstance(axis, str | Mapping) or not len(axis):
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
