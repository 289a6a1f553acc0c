"""The time from one step of a series to the next, which a model is bound to."""

import dataclasses
import re

import pandas as pd

from seqjax.data.series.patterns import DAY, MONTH, WEEK, Cycle, Pattern

WORKING_DAY = "1 working day"

# How far apart two measurements of one unit may be, as a ratio: months differ, and uneven times differ more.
_EVEN_RATIO, _UNEVEN_RATIO = 1.1, 2.5
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}


@dataclasses.dataclass(frozen=True)
class Unit:
    name: str  # a number, so many months, a working day, or a pandas Timedelta
    pattern: Pattern | None = None
    is_even: bool = True
    # False if the times that a pattern leaves out are steps like any others, with missing values.
    skips: bool = True
    unix: str | None = None  # what numbers count, if they are Unix times: s, ms, us or ns

    @property
    def is_number(self) -> bool:
        return bool(re.fullmatch(r"[-+.\de]+", self.name))

    @property
    def length(self) -> float:
        """In microseconds, unless it is a number."""
        if self.is_number:
            return float(self.name)
        if "month" in self.name:
            return float(self.name.split()[0]) * MONTH
        return DAY if self.name == WORKING_DAY else pd.Timedelta(self.name) / pd.Timedelta(microseconds=1)

    def in_years(self) -> "Unit":
        """For numbers that are years."""
        return Unit(f"{12 * self.length:g} months", is_even=self.is_even) if self.is_number else self

    def matches(self, run: "Unit") -> bool:
        """Step numbers other than Unix times say nothing about dates, so those two always match."""
        if all(unit.unix or not unit.is_number for unit in (self, run)):
            ours, theirs = self._in_microseconds(), run._in_microseconds()
        elif self.is_number == run.is_number:
            ours, theirs = self, run
        else:
            return True
        pairs = [(ours.length, theirs.length), (ours._mean_space(run.skips), theirs._mean_space(run.skips))]
        max_ratio = _EVEN_RATIO if self.is_even and run.is_even else _UNEVEN_RATIO
        return all(max(pair) <= max_ratio * min(pair) for pair in pairs)

    def __str__(self) -> str:
        name = re.sub(r"^1 days$", "1 day", self.name) + (f" {self.unix}" if self.unix else "")
        if not isinstance(self.pattern, Cycle) or len(self.pattern.slots) == 1:
            return name
        cycle = {DAY: "a day", WEEK: "a week"}.get(self.pattern.length, "a cycle")
        return f"{name} ({len(self.pattern.slots)} {cycle})"

    def _in_microseconds(self) -> "Unit":
        if not self.unix:
            return self
        size, pattern = _MICROSECONDS[self.unix], self.pattern
        if isinstance(pattern, Cycle):
            pattern = Cycle(round(pattern.length * size), tuple(round(slot * size) for slot in pattern.slots))
        return Unit(f"{self.length * size:g}", pattern)

    def _mean_space(self, by_pattern: bool) -> float:
        """Closed days count only where a day is a step. For shorter steps, the day's cycle matters."""
        if (
            isinstance(self.pattern, Cycle)
            and self.pattern.length == WEEK
            and self.length < DAY
            and by_pattern
        ):
            return len({slot // DAY for slot in self.pattern.slots}) * DAY / len(self.pattern.slots)
        if self.pattern and by_pattern:
            return self.pattern.mean_space
        return WEEK / 5 if self.name == WORKING_DAY else self.length


def unix_unit(time: float) -> str | None:
    """What a number counts, if it is a Unix time of the years 1973 to 2286."""
    return next((name for name, size in _MICROSECONDS.items() if 1e14 <= time * size < 1e16), None)


def name_of(space: pd.Timedelta) -> str:
    return str(space).removeprefix("0 days ").removesuffix(" 00:00:00")
