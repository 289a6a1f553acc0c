"""The steps that a column of times lies on: even ones, or those of a pattern."""

import dataclasses
import logging
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from seqjax.data.series import patterns
from seqjax.data.series.dates import format_dates
from seqjax.data.series.patterns import DAY, MINUTE, WEEK, Cycle, MonthDays, Pattern
from seqjax.data.series.units import WORKING_DAY, Unit, name_of, unix_unit

_log = logging.getLogger(__name__)

_DAY, _MONTH = pd.Timedelta(days=1), pd.Timedelta(days=30.44)
# How far from its step a time may lie, in steps.
_MAX_JITTER = 0.25
# So few times may not show their step, as when working days span one weekend.
_FEW_TIMES = 100
# Where the pattern changes, as opening hours do, these last weeks give the one that goes on.
_RECENT_WEEKS = 3
# The minutes to which the times of a logger that is early or late may be rounded.
_ROUNDINGS = (1, 5, 10, 15, 30, 60)
# A day and a week, for numbers that count seconds or milliseconds.
_EPOCH_CYCLES = (86_400, 604_800, 86_400_000, 604_800_000)


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Steps that are counted from the last row, which is step 0."""

    last: Any  # a Timestamp, or a number
    step: Any = 1  # a Timedelta, a pandas offset, or a number
    date_format: str | None = None
    season: int | None = None  # the steps in the calendar's next larger unit
    unit: Unit = dataclasses.field(default_factory=lambda: Unit("1"))
    pattern: Pattern | None = None  # which gives the times, in place of `step`

    def continued_by(self, times: pd.Series) -> Self | None:
        """This timeline moved on, if a few times are just its next steps."""
        if len(times) > _FEW_TIMES or times.tolist() != self.times(1 + np.arange(len(times))):
            return None
        return dataclasses.replace(self, last=times.iloc[-1])

    def times(self, steps: np.ndarray) -> list[Any]:
        if not self.pattern:
            return [self.last + self.step * count if count else self.last for count in steps.tolist()]
        last = _as_integers(pd.Series([self.last]))
        last = self.pattern.snapped(last) if isinstance(self.pattern, Cycle) else last
        times = self.pattern.times(self.pattern.steps(last) + steps)
        found = pd.to_datetime(times, unit="us").tz_localize(self.last.tz) if self.date_format else times
        return [time if count else self.last for time, count in zip(found.tolist(), steps, strict=True)]

    def format(self, steps: np.ndarray) -> list[str]:
        times = self.times(steps)
        return (
            format_dates(times, self.date_format) if self.date_format else [f"{time:.15g}" for time in times]
        )


class _Fit(NamedTuple):
    timeline: Timeline
    positions: np.ndarray | None  # None if some rows lie between steps
    misses: int  # steps without a row, and rows without a step


def fit_timeline(
    times: pd.Series, clock: pd.Series, date_format: str | None, file: str, usual: Unit | None, skips: bool
) -> tuple[Timeline, np.ndarray]:
    """From distinct times in order, and the same on their local `clock`. A run's `usual` unit is preferred.

    Also returns each row's position, which skips any gaps.
    """
    rows, fit = np.arange(len(times)), _even(times, date_format)
    if date_format or ((times % 1 == 0) & (times.abs() < 2**53)).all():
        ticks = _as_integers(clock)
        found = _with_pattern(fit, ticks)
        if skips:
            fit = found or fit
        elif found and (not _counts_gaps(fit, len(rows)) or found.misses == fit.misses):
            fit = fit._replace(timeline=dataclasses.replace(fit.timeline, pattern=found.timeline.pattern))
        if usual and usual.is_number == (not date_format):
            fit = _in_unit(usual, fit, times, ticks) or fit
    timeline, positions, _ = fit
    if not date_format:
        unit = dataclasses.replace(timeline.unit, unix=unix_unit(timeline.last))
        timeline = dataclasses.replace(timeline, unit=unit)
    if positions is None:
        _log.warning(f"{file}: the times are not evenly spaced. Each row is a step of {timeline.unit}.")
        return timeline, rows
    if len(gaps := np.flatnonzero(np.diff(positions) > 1)):
        before = dataclasses.replace(timeline, last=times.iloc[gaps[0]], pattern=timeline.unit.pattern)
        outcome = (
            "They count as missing values"
            if _counts_gaps(fit, len(rows))
            else "That is most of them, so each row counts as one step"
        )
        _log.warning(
            f"{file}: the times have gaps. Steps with no row: {fit.misses:,}, "
            f"the first at {before.format(np.array([1]))[0]}. {outcome}."
        )
    return timeline, positions if fit.misses <= len(rows) else rows


def _counts_gaps(fit: _Fit, rows: int) -> bool:
    """Whether there are steps without a row, which are kept."""
    return fit.positions is not None and 0 < fit.misses <= rows


def _even(times: pd.Series, date_format: str | None) -> _Fit:
    if len(times) < 2:
        step, name = (_DAY, "1 days") if date_format else (1, "1")
        return _Fit(Timeline(times.iloc[0], step, date_format, unit=Unit(name)), np.arange(1), 0)
    return _rounded(*(_of_dates(times, date_format) if date_format else _of_numbers(times)))


def _rounded(timeline: Timeline, exact: np.ndarray) -> _Fit:
    positions = np.round(exact).astype(np.int64)
    if np.abs(exact - positions).max() > _MAX_JITTER or not np.diff(positions).all():
        unit = dataclasses.replace(timeline.unit, is_even=False)
        return _Fit(dataclasses.replace(timeline, unit=unit), None, len(exact))
    return _Fit(timeline, positions, int(positions[-1]) + 1 - len(exact))


def _with_pattern(even: _Fit, ticks: np.ndarray) -> _Fit | None:
    """If a pattern gives the times better than even steps do."""
    timeline, spaces = even.timeline, np.diff(ticks)
    if len(ticks) < 2 or spaces.min() <= 0:
        return None
    pattern: Pattern | None = None
    if not timeline.date_format:
        pattern = patterns.find_cycle(ticks, _EPOCH_CYCLES, even.misses) if even.misses else None
    elif "month" in timeline.unit.name or (timeline.unit.length > WEEK and (spaces % spaces.min()).any()):
        pattern = patterns.find_month_days(ticks)
        if not pattern and (spaces == spaces[0]).all():  # As in every 30 days.
            pattern = Cycle(int(spaces[0]), (int(ticks[0] % spaces[0]),))
    if timeline.date_format and even.misses and not pattern:
        pattern, ticks = _clock_cycle(ticks, timeline.unit.length, even.misses)
        recent = ticks[ticks > ticks[-1] - _RECENT_WEEKS * WEEK]
        if pattern and len(recent) < len(ticks):
            latest = patterns.find_cycle(recent, (DAY, WEEK), sum(patterns.misses(pattern, recent)))
            pattern = latest if latest and latest.length == pattern.length else pattern
        pattern = pattern and patterns.after_clock_change(pattern, recent)
    return _on(pattern, timeline, ticks) if pattern else None


def _clock_cycle(ticks: np.ndarray, space: float, to_beat: int) -> tuple[Cycle | None, np.ndarray]:
    """A cycle, and the times in the finest rounding that lets it fit them best."""
    best: tuple[Cycle | None, np.ndarray] = None, ticks
    fewest, tried = np.inf, None
    grids = [count * MINUTE for count in _ROUNDINGS if count * MINUTE < 1.1 * space]
    for grid in grids if space > 4 * MINUTE else [1, *grids]:
        rounded = (ticks + grid // 2) // grid * grid
        rounded = np.where(np.abs(rounded - ticks) <= _MAX_JITTER * space, rounded, ticks)
        if not fewest or (tried is not None and np.array_equal(rounded, tried)):
            continue
        cycle, tried = patterns.find_cycle(rounded, (DAY, WEEK), to_beat), rounded
        if cycle and (misses := sum(patterns.misses(cycle, rounded))) < fewest:
            best, fewest = (cycle, rounded), misses
    return best


def _on(pattern: Pattern, timeline: Timeline, ticks: np.ndarray) -> _Fit:
    missing, stray = patterns.misses(pattern, ticks)
    if isinstance(pattern, MonthDays):
        months = pattern.months.usual_space / len(pattern.days)
        name = "1 month" if months == 1 else f"{months:.3g} months"
        season = None if 12 % pattern.months.length else round(12 * patterns.MONTH / pattern.mean_space)
    elif timeline.date_format:
        name = name_of(pd.Timedelta(microseconds=pattern.usual_space))
        by_day = np.unique(np.array(pattern.slots) // DAY, return_counts=True)[1]
        is_daily = pattern.length == WEEK and by_day.min() == by_day.max() > 1
        season = int(by_day[0]) if is_daily else len(pattern.slots)
    else:
        name, season = f"{pattern.usual_space:g}", len(pattern.slots)
    steps, season = pattern.steps(ticks), None if season == 1 else season
    timeline = dataclasses.replace(timeline, season=season, unit=Unit(name, pattern), pattern=pattern)
    return _Fit(timeline, None if stray else steps - steps[0], missing + stray)


def _in_unit(usual: Unit, own: _Fit, times: pd.Series, ticks: np.ndarray) -> _Fit | None:
    """The times on a run's steps, if they fill them. A short file may not show those by itself."""
    timeline, pattern = own.timeline, usual.pattern
    if usual.name == WORKING_DAY:
        pattern = patterns.working_days((int(ticks[-1] % DAY),))
    if pattern:
        ticks = pattern.snapped(ticks) if isinstance(pattern, Cycle) and usual.pattern else ticks
        fit = _on(pattern, timeline, ticks)
        if not np.array_equal(pattern.times(pattern.steps(ticks)), ticks):
            return None
    elif "month" in usual.name or not usual.is_even or timeline.unit.name == usual.name:
        return None
    else:
        step = pd.Timedelta(usual.name) if timeline.date_format else usual.length
        exact = ((times - times.iloc[0]) / step).to_numpy(float)
        fit = _rounded(Timeline(timeline.last, step, timeline.date_format), exact)
    if fit.positions is None:
        return None
    # Times that are uneven only for their many gaps, and often enough a step apart.
    is_sparse = own.positions is None and 10 * (np.diff(fit.positions) == 1).sum() >= len(times)
    if not is_sparse and fit.misses > min(len(times), max(own.misses, len(times) // 4)):
        return None
    return fit._replace(timeline=dataclasses.replace(fit.timeline, unit=usual))


def _as_integers(times: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(times):
        return times.to_numpy(np.int64)
    return times.dt.tz_localize(None).to_numpy("datetime64[us]").astype(np.int64)


def _of_numbers(times: pd.Series) -> tuple[Timeline, np.ndarray]:
    values = times.to_numpy(float)
    counts = _counted(np.diff(values))
    step = float(f"{(values[-1] - values[0]) / np.round(counts[-1]):.9g}")
    return Timeline(float(values[-1]), step, unit=Unit(f"{step:g}")), counts


def _of_dates(times: pd.Series, date_format: str | None) -> tuple[Timeline, np.ndarray]:
    last, spaces = times.iloc[-1], times.diff().iloc[1:]
    usual = spaces.quantile(0.5, interpolation="lower").round("ms")
    months = (12 * times.dt.year + times.dt.month).to_numpy()
    if usual >= 28 * _DAY and np.diff(months).all() and (spaces % (7 * _DAY) > 0 * _DAY).any():
        count = round(usual / _MONTH)
        step = pd.offsets.MonthEnd(count) if times.dt.is_month_end.all() else pd.DateOffset(months=count)
        season = 12 // count if 12 % count == 0 else None
        unit = Unit("1 month" if count == 1 else f"{count} months")
        return Timeline(last, step, date_format, season, unit), (months - months[0]) / count
    if usual == _DAY and times.dt.day_of_week.max() < 5 and last - times.iloc[0] > 14 * _DAY:
        days = times.dt.tz_localize(None).to_numpy("datetime64[D]")
        return Timeline(last, pd.offsets.BDay(), date_format, 5, Unit(WORKING_DAY)), np.busday_count(
            days[0], days
        )
    seasons = (period / usual for period in (pd.Timedelta(minutes=1), _DAY / 24, _DAY, 7 * _DAY, 364 * _DAY))
    whole = [round(steps) for steps in seasons if steps > 1 and steps == round(steps)]
    # A day's cycle is the strongest, unless it is very many steps.
    season = (
        round(_DAY / usual) if _DAY / 288 <= usual < _DAY and not _DAY % usual else next(iter(whole), None)
    )
    unit = Unit(name_of(usual))
    return Timeline(last, usual, date_format, season, unit), _counted(spaces.dt.total_seconds().to_numpy())


def _counted(spaces: np.ndarray) -> np.ndarray:
    """Each row's distance from the first, in usual spaces. Only its own space's rounding shows in each."""
    steps = spaces / np.quantile(spaces, 0.5, method="lower")
    return np.append(0, np.cumsum(np.round(steps)) + steps - np.round(steps))
