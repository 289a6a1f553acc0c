"""The steps that times lie on: their unit, which a model is bound to, and each row's place."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np
import pandas as pd

from seqjax.data.series import patterns
from seqjax.data.series.patterns import DAY, HOUR, MINUTE, MONTH, WEEK, Cycle, Even, MonthDays, Pattern
from seqjax.data.series.stamps import Stamps

_log = logging.getLogger(__name__)

# How far from its step a time may lie, in steps.
_MAX_JITTER = 0.25
# With more of its spaces than this between steps, a series is uneven, and has no gaps.
_MAX_STRAYS = 0.25
# How far apart two measurements of one unit may be, as a ratio: months differ, and uneven times differ more.
_EVEN_RATIO, _UNEVEN_RATIO = 1.1, 2.5
# The minutes to which the times of a logger that is early or late may be rounded.
_ROUNDINGS = (1, 5, 10, 15, 30, 60)


@dataclasses.dataclass(frozen=True)
class Unit:
    pattern: Pattern
    digits: int | None  # as in `Stamps`
    is_even: bool = True

    def matches(self, run: "Unit") -> bool:
        """Step numbers say nothing about dates, so those two always match."""
        if (self.digits is None) != (run.digits is None):
            return True
        ratios = self._spaces() / run._spaces()
        limit = _EVEN_RATIO if self.is_even and run.is_even else _UNEVEN_RATIO
        return bool(np.maximum(ratios, 1 / ratios).max() <= limit)

    def __str__(self) -> str:
        pattern, usual = self.pattern, self._spaces()[0]
        if self.digits is not None or isinstance(pattern, MonthDays):
            name = f"{usual:g}" if self.digits is not None else f"{usual / MONTH:.3g} months"
        else:
            name = str(pd.Timedelta(microseconds=usual)).removeprefix("0 days ").removesuffix(" 00:00:00")
        name = {"1 days": "1 day", "1 months": "1 month"}.get(name, name)
        if not isinstance(pattern, Cycle):
            return name
        cycle = {DAY: "a day", WEEK: "a week"}.get(pattern.length, "a cycle")
        return f"{name} ({len(pattern.slots)} {cycle})"

    def _spaces(self) -> np.ndarray:
        """The usual one and the mean. Closed days count only where a day is a step."""
        pattern, mean = self.pattern, self.pattern.mean_space
        if isinstance(pattern, Cycle) and pattern.length == WEEK and pattern.usual_space < DAY:
            mean *= len({slot // DAY for slot in pattern.slots}) / 7
        return np.array([pattern.usual_space, mean]) / 10 ** (self.digits or 0)


class Timeline(NamedTuple):
    """The steps of one series, counted from a row, which is step 0."""

    pattern: Pattern
    row: Stamps

    def times(self, steps: np.ndarray) -> Stamps:
        clock = np.where(steps, self.pattern.after(int(self.row.clock[0]), steps), self.row.clock)
        return self.row._replace(instants=clock + (self.row.instants - self.row.clock), clock=clock)

    def format(self, steps: np.ndarray) -> list[str]:
        return self.times(steps).spelled()


class _Fit(NamedTuple):
    pattern: Pattern
    spaces: np.ndarray  # in steps, before each row. 0 at the start of a series, and NaN between steps
    gaps: int
    strays: int

    @property
    def misses(self) -> int:
        return self.gaps + self.strays


def fit_steps(
    times: Stamps, starts: np.ndarray, file: str, usual: Unit | None = None, skips: bool = True
) -> tuple[Unit, np.ndarray]:
    """The unit of the series that begin at the rows `starts`, and each row's step in its series.

    A run's `usual` unit is preferred. Unless it `skips`, closed hours are steps with missing values, and
    one time between steps makes its series uneven.
    """
    lengths = np.diff(starts)
    samples = [times.rows(slice(*starts[lengths.argmax() :][:2]))]
    if len(lengths) > 1:  # Together they may show steps that the longest lacks.
        samples.append(times.rows(np.unique(times.instants, return_index=True)[1]))
    found = map(find_pattern if skips else _plain, samples)
    fit = min((_fit(pattern, times, starts) for pattern in found), key=lambda f: (f.strays, f.gaps))
    if usual and usual.digits == times.digits and _fills(on_usual := _fit(usual.pattern, times, starts), fit):
        last, pattern = times.clock[-1:], usual.pattern
        if not isinstance(pattern, MonthDays) or pattern.times(pattern.steps(last)) == last:
            fit = on_usual
    rows, strays = len(fit.spaces), np.add.reduceat(np.isnan(fit.spaces), starts[:-1], dtype=int)
    # A stray time spoils two spaces, which are many in a short series among regular ones.
    allowed = np.maximum(_MAX_STRAYS * lengths, 2 * (fit.strays <= _MAX_STRAYS * rows))
    is_uneven = strays > allowed * skips
    unit = Unit(fit.pattern, times.digits, not is_uneven.any())
    if not unit.is_even:
        _log.warning(f"{file}: the times are not evenly spaced. Each row is a step of {unit}.")
    spaces = np.where(np.repeat(is_uneven, lengths), 1, fit.spaces)
    if (are_off := np.isnan(spaces)).any():
        _log.warning(
            f"{file}: some times lie between steps of {unit}, the first at "
            f"{times.rows([are_off.argmax()]).spelled()[0]}. Each takes the nearest free step, or adds one."
        )
        spaces = _with_strays_placed(spaces, fit.pattern, times)
    if gaps := int(np.maximum(spaces - 1, 0).sum()):
        first = Timeline(fit.pattern, times.rows([np.argmax(spaces > 1) - 1])).format(np.array([1]))[0]
        outcome = "That is most, so each row counts as one step" if gaps > rows else "They count as missing"
        _log.warning(
            f"{file}: the times have gaps. Steps with no row: {gaps:,}, the first at {first}. {outcome}."
        )
    steps = np.arange(rows) if gaps > rows else spaces.astype(np.int64).cumsum()
    return unit, steps - np.repeat(steps[starts[:-1]], lengths)


def _fit(pattern: Pattern, times: Stamps, starts: np.ndarray | None = None) -> _Fit:
    exact = pattern.spaces(_ticks(pattern, times))
    whole = np.round(exact)
    spaces = np.append(0, np.where((np.abs(exact - whole) <= _MAX_JITTER) & (whole > 0), whole, np.nan))
    spaces[0 if starts is None else starts[:-1]] = 0
    return _Fit(pattern, spaces, int(np.nansum(np.maximum(spaces - 1, 0))), int(np.isnan(spaces).sum()))


def _ticks(pattern: Pattern, times: Stamps) -> np.ndarray:
    """Days and patterns keep to the local clock, when that changes."""
    return times.clock if not isinstance(pattern, Even) or pattern.mean_space >= DAY else times.instants


def _with_strays_placed(spaces: np.ndarray, pattern: Pattern, times: Stamps) -> np.ndarray:
    """Each run of NaN shares out the steps that it spans, so the rows after it keep theirs."""
    ticks, spaces = _ticks(pattern, times), spaces.copy()
    exact = np.diff(pattern.places(ticks)) if isinstance(pattern, Cycle) else pattern.spaces(ticks)
    for first, stop in np.flatnonzero(np.diff(np.isnan(spaces), prepend=False, append=False)).reshape(-1, 2):
        skipped = np.round(exact[first - 1 : stop - 1].cumsum()) - np.arange(1, stop - first + 1)
        skipped = np.maximum.accumulate(skipped.clip(0, max(0, skipped[-1])))
        spaces[first:stop] = 1 + np.diff(skipped, prepend=0)
    return spaces


def _fills(usual: _Fit, own: _Fit) -> bool:
    """Whether a file lies on a run's steps. It may be too short, or lack too many, to show them by itself."""
    rows = len(usual.spaces)
    is_sparse = own.strays and 10 * (usual.spaces == 1).sum() >= rows
    lies_on = usual.strays <= min(own.strays, _MAX_STRAYS * rows)
    return lies_on and bool(is_sparse or usual.gaps <= min(rows, max(own.misses, rows // 4)))


def series_off_steps(times: Stamps, starts: np.ndarray, unit: Unit) -> np.ndarray:
    """The series whose times are regular, but by a step that is not the unit's."""
    spaces = np.append(0, np.diff(times.instants)) / unit.pattern.usual_space
    spaces[starts[:-1]] = np.nan
    least, most = (each.reduceat(spaces, starts[:-1]) for each in (np.fmin, np.fmax))
    return np.flatnonzero((np.diff(starts) > 5) & (most < 1.15 * least) & ((least > 1.5) | (most < 1 / 1.5)))


def find_pattern(times: Stamps) -> Pattern:
    """Of distinct times in order."""
    plain, clock, spaces = _plain(times), times.clock, np.diff(times.clock)
    fit = _fit(plain, times)
    misses = len(clock) if fit.strays else fit.gaps
    if not len(spaces) or spaces.min() <= 0:
        return plain
    if times.digits is not None:
        return (misses and patterns.find_cycle(clock, (), misses)) or plain
    if isinstance(plain, MonthDays) or (plain.mean_space > WEEK and (spaces % spaces.min()).any()):
        if found := patterns.find_month_days(clock):
            return found
        if (spaces == spaces[0]).all():  # As in every 30 days.
            return Even(float(spaces[0]))
    return (misses and _clock_cycle(clock, plain.usual_space, misses)) or plain


def _plain(times: Stamps) -> Pattern:
    """Months, working days or even steps."""
    clock, are_dates = times.clock, times.digits is None
    if len(clock) < 2:
        return Even(DAY if are_dates else 1)
    spaces = np.diff(times.instants)
    spaces = np.diff(clock) if np.median(spaces) >= DAY - HOUR else spaces
    usual, last = int(np.quantile(spaces, 0.5, method="lower")), int(clock[-1])
    if are_dates and usual >= 28 * DAY and np.diff(patterns.months_of(clock)).all() and (spaces % WEEK).any():
        return patterns.every_months(round(usual / MONTH), last)
    week = patterns.working_days((last % DAY,))
    if are_dates and usual == DAY and last - clock[0] > 2 * WEEK and not _fit(week, times).strays:
        return week
    # Stamps are rounded or a little off, so the step is the simplest that adds up to their span.
    steps = np.round(spaces / usual).sum()
    mean, doubt = spaces.sum() / steps, np.abs(spaces - usual * np.round(spaces / usual)).max() / steps
    grids = (DAY, MINUTE, 1e6, 1e3, 1) if are_dates else [10.0**power for power in range(18, -1, -1)]
    simple = (step for grid in grids if (step := round(mean / grid) * grid) and abs(step - mean) <= doubt)
    return Even(usual if are_dates and _fit(Even(usual), times).strays else float(next(simple, mean)))


def _clock_cycle(clock: np.ndarray, space: float, to_beat: int) -> Cycle | None:
    """The one that fits best, in the finest rounding of the times that lets it."""
    best, fewest, times, tried = None, np.inf, clock, None
    grids = [count * MINUTE for count in _ROUNDINGS if count * MINUTE < 1.1 * space]
    for grid in grids if space > 4 * MINUTE else [1, *grids]:
        rounded = (clock + grid // 2) // grid * grid
        rounded = np.where(np.abs(rounded - clock) <= _MAX_JITTER * space, rounded, clock)
        if not fewest or (tried is not None and np.array_equal(rounded, tried)):
            continue
        cycle, tried = patterns.find_cycle(rounded, (DAY, WEEK), to_beat), rounded
        if cycle and (misses := sum(patterns.misses(cycle, rounded))) < fewest:
            best, fewest, times = cycle, misses, rounded
    return best and patterns.latest_cycle(best, times)
