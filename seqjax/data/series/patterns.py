"""Times that repeat a pattern, such as opening hours or the last working day of each month.

Times here are integers: microseconds on the local clock, or step numbers. Each pattern gives the `spaces`
between times, in steps, and the times some steps `after` one.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

MINUTE = 60_000_000
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
MONTH = 2_629_746_000_000

_ROLLS = ("modifiedpreceding", "modifiedfollowing")
_WEEKMASKS = ("1111111", "1111100", *("0" * day + "1" + "0" * (6 - day) for day in range(7)))
# Where several days of the month fit, the first of these is meant.
_DAYS_OF_A_MONTH = tuple(dict.fromkeys([31, 1, 15, 8, 22, *range(2, 31)]))
_RECENT_WEEKS, _RECENT_MONTHS = 3, 60
_MAX_CYCLE_LENGTH = 400
_MAX_BREAKS = 8
# After so many cycles, a time that never has a row is no accident.
_MANY_CYCLES = 12


@dataclasses.dataclass(frozen=True)
class Even:
    mean_space: float

    @property
    def usual_space(self) -> float:
        return self.mean_space

    def spaces(self, times: np.ndarray) -> np.ndarray:
        return np.diff(times) / self.mean_space

    def after(self, last: int, steps: np.ndarray) -> np.ndarray:
        return last + np.round(steps * self.mean_space).astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Cycle:
    """The times that leave one of `slots` when they are divided by `length`."""

    length: int
    slots: tuple[int, ...]

    @property
    def mean_space(self) -> float:
        return self.length / len(self.slots)

    @property
    def usual_space(self) -> int:
        return int(np.quantile(np.diff([*self.slots, self.slots[0] + self.length]), 0.5, method="lower"))

    def steps(self, times: np.ndarray) -> np.ndarray:
        """The last step that is not after each time."""
        return (
            times // self.length * len(self.slots)
            + np.searchsorted(self.slots, times % self.length, "right")
            - 1
        )

    def times(self, steps: np.ndarray) -> np.ndarray:
        return steps // len(self.slots) * self.length + np.array(self.slots)[steps % len(self.slots)]

    def spaces(self, times: np.ndarray) -> np.ndarray:
        """NaN beside a time that is more than a little early or late."""
        steps = self.steps(times + self._slack)
        return np.diff(np.where(times - self.times(steps) <= self._slack, steps, np.nan))

    def places(self, times: np.ndarray) -> np.ndarray:
        """`steps`, with the share of the way to the next."""
        before = self.times(steps := self.steps(times))
        return steps + (times - before) / (self.times(steps + 1) - before)

    def after(self, last: int, steps: np.ndarray) -> np.ndarray:
        return self.times(self.steps(np.array(last + self._slack)) + steps)

    @property
    def _slack(self) -> int:
        return min(np.diff([*self.slots, self.slots[0] + self.length]).min(), HOUR) // 4


@dataclasses.dataclass(frozen=True)
class MonthDays:
    """Days of some months, each held to its month's length and then rolled as `numpy.busday_offset` does."""

    months: Cycle
    days: tuple[int, ...]
    weekmask: str
    roll: str
    time_of_day: int

    @property
    def mean_space(self) -> float:
        return MONTH * self.months.mean_space / len(self.days)

    @property
    def usual_space(self) -> float:
        return MONTH * self.months.usual_space / len(self.days)

    def steps(self, times: np.ndarray) -> np.ndarray:
        """The nearest step in each time's month, since a holiday moves a day either way."""
        steps = self.months.steps(months_of(times))[:, None] * len(self.days) + np.arange(len(self.days))
        return steps[:, 0] + np.abs(self.times(steps) - times[:, None]).argmin(1)

    def times(self, steps: np.ndarray) -> np.ndarray:
        months, days = self.months.times(steps // len(self.days)), np.array(self.days)[steps % len(self.days)]
        return _rolled(months, days, self.weekmask, self.roll) * DAY + self.time_of_day

    def spaces(self, times: np.ndarray) -> np.ndarray:
        is_even = len(self.days) == len(self.months.slots) == 1
        return np.diff(months_of(times) / self.months.length if is_even else self.steps(times))

    def after(self, last: int, steps: np.ndarray) -> np.ndarray:
        # Among many series, one may have another day, or another end to its year.
        is_own = abs(self.times(self.steps(np.array([last])))[0] - last) < WEEK
        rule = self if is_own else every_months(self.months.usual_space, last)
        return rule.times(rule.steps(np.array([last])) + steps)


Pattern: TypeAlias = Even | Cycle | MonthDays


def pattern_from(facts: dict[str, Any]) -> Pattern:
    """The inverse of `dataclasses.asdict`, through JSON."""
    if "months" in facts:
        facts = facts | {"months": pattern_from(facts["months"]), "days": tuple(facts["days"])}
        return MonthDays(**facts)
    return Cycle(facts["length"], tuple(facts["slots"])) if "slots" in facts else Even(**facts)


def every_months(count: int, last: int) -> MonthDays:
    """On the day of `last`, or at the end of each month if that is one."""
    month, next_day = months_of(np.array([last, last + DAY])).tolist()
    day = 31 if next_day > month else last // DAY + 1 - int(_first_days(np.array(month)).astype(np.int64))
    return MonthDays(Cycle(count, (month % count,)), (day,), _WEEKMASKS[0], _ROLLS[0], last % DAY)


def working_days(times_of_day: tuple[int, ...]) -> Cycle:
    days = np.flatnonzero(np.is_busday(np.arange(7).astype("datetime64[D]"))).tolist()
    return Cycle(WEEK, tuple(day * DAY + time for day in days for time in times_of_day))


def misses(cycle: Cycle, times: np.ndarray) -> tuple[int, int]:
    """The steps that have no row, and the rows that have no step."""
    steps = cycle.steps(times)
    taken = len(np.unique(steps[cycle.times(steps) == times]))
    return int(steps[-1] - steps[0] + 1 - taken), len(times) - taken


def find_cycle(times: np.ndarray, lengths: tuple[int, ...], to_beat: int) -> Cycle | None:
    """A cycle with clearly fewer misses than `to_beat`: of one of these lengths, or else an exact one."""
    best = None
    for length in itertools.chain(lengths, _exact_length(times)):
        slots, counts = np.unique(times % length, return_counts=True)
        usual = np.median(np.repeat(counts, counts))
        cycle = Cycle(length, tuple(slots[counts > 0.4 * usual].tolist()))
        missing, stray = misses(cycle, times)
        is_clear = 2 * (missing + stray) < to_beat or (
            usual >= _MANY_CYCLES and not stray and missing < to_beat
        )
        if is_clear and len(times) >= 2 * len(cycle.slots) and 4 * stray <= len(times) >= missing:
            best, to_beat = cycle, missing + stray
            # One weekend is evidence enough for a series that also rests at night.
            if length == DAY and np.is_busday((times // DAY).astype("datetime64[D]")).all():
                week = working_days(cycle.slots)
                if (count := sum(misses(week, times))) < to_beat:
                    best, to_beat = week, count
    return best


def latest_cycle(cycle: Cycle, times: np.ndarray) -> Cycle:
    """Where the pattern changes, as opening hours do, the last weeks give the one that goes on."""
    recent = times[times > times[-1] - _RECENT_WEEKS * WEEK]
    latest = len(recent) < len(times) and find_cycle(recent, (DAY, WEEK), sum(misses(cycle, recent)))
    return _after_clock_change(latest if latest and latest.length == cycle.length else cycle, recent)


def _after_clock_change(cycle: Cycle, times: np.ndarray) -> Cycle:
    """The cycle of the last times, if at some break all moved by an hour, as local hours do in UTC."""

    def cost(cycle: Cycle, times: np.ndarray) -> int:
        missing, stray = misses(cycle, times)
        return missing + 2 * stray

    def fit(times: np.ndarray) -> Cycle | None:
        found = find_cycle(times, (DAY, WEEK), len(times))
        return found if found and found.length == cycle.length else None

    if cycle.length not in (DAY, WEEK) or cycle.usual_space >= DAY:
        return cycle
    # The change can only be at a break that is followed by rows at new times of the day.
    breaks = np.flatnonzero(np.diff(times) > cycle.usual_space + HOUR)
    in_an_hour = max(1, HOUR // cycle.usual_space)
    firsts = np.unique(times % DAY, return_index=True)[1]
    news = np.bincount(np.searchsorted(breaks, firsts), minlength=len(breaks) + 1)[1:]
    candidates = breaks[2 * news >= in_an_hour][-_MAX_BREAKS:]
    if not len(candidates):
        return cycle
    # A day that only opens late is no evidence, and nor is what a new fit gains with no change.
    best = cycle
    to_beat = min(cost(each, times) for each in (cycle, fit(times)) if each) - in_an_hour
    for index, shift in itertools.product(candidates, (-HOUR, HOUR)):
        moved = times + shift * (times <= times[index])
        if (found := fit(moved)) and (count := cost(found, moved)) < to_beat:
            best, to_beat = found, count
    return best


def find_month_days(times: np.ndarray) -> MonthDays | None:
    """The simplest rule that gives the most of the recent times, if it gives three in four."""
    months = np.unique(months_of(times))
    if len(months) < 2:
        return None
    space = int(np.quantile(np.diff(months), 0.5, method="lower"))
    cycle = Cycle(space, (int(months[-1] % space),))
    cycle = find_cycle(months, (12,), sum(misses(cycle, months))) or cycle
    recent = months[-_RECENT_MONTHS:]
    dates = times[months_of(times) >= recent[0]] // DAY
    best, threshold = None, 0.75 * len(dates) - 0.5
    for weekmask, roll in itertools.product(_WEEKMASKS, _ROLLS):
        given = _rolled(recent, np.array(_DAYS_OF_A_MONTH)[:, None], weekmask, roll)
        left, days = dates, list[int]()
        for _ in range(round(len(dates) / len(recent))):
            index = np.isin(given, left).sum(1).argmax()
            left, days = np.setdiff1d(left, given[index]), [*days, _DAYS_OF_A_MONTH[index]]
        if len(dates) - len(left) > threshold and len(set(days)) == len(days):
            best = MonthDays(cycle, tuple(sorted(days)), weekmask, roll, int(times[-1] % DAY))
            threshold = len(dates) - len(left)
    return best


def _exact_length(times: np.ndarray) -> Iterator[int]:
    """The time after which the spaces between the rows repeat, if they do so twice."""
    spaces = np.diff(times)
    for count in range(2, min(len(spaces) // 3, _MAX_CYCLE_LENGTH) + 1):
        if np.array_equal(spaces[count:], spaces[:-count]):
            yield int(times[count] - times[0])
            return


def months_of(times: np.ndarray) -> np.ndarray:
    return times.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)


def _first_days(months: np.ndarray) -> np.ndarray:
    return months.astype("datetime64[M]").astype("datetime64[D]")


def _rolled(months: np.ndarray, days: np.ndarray, weekmask: str, roll: Any) -> np.ndarray:
    day = np.timedelta64(1, "D")
    held = np.minimum(_first_days(months) + days * day, _first_days(months + 1)) - day
    return np.busday_offset(held, 0, roll, weekmask).astype(np.int64)
