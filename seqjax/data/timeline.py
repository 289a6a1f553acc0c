"""The regular steps that a column of times lies on."""

import dataclasses
import logging
from typing import Any, Self

import numpy as np
import pandas as pd

from seqjax.data.dates import spell_dates

_log = logging.getLogger(__name__)

_DAY, _MONTH = pd.Timedelta(days=1), pd.Timedelta(days=30.44)
# How far from its step a time may lie, in steps.
_MOST_JITTER = 0.25
# So few times may not show their step, as when working days span one weekend.
_FEW_TIMES = 100


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Steps that are counted from the last row, which is step 0."""

    last: Any  # a Timestamp, or a number
    step: Any = 1  # a Timedelta, a pandas offset, or a number
    date_format: str | None = None
    season: int | None = None  # the steps in the calendar's next larger unit
    unit: str = "1"

    @classmethod
    def fit(cls, times: pd.Series, date_format: str | None, file: str) -> tuple[Self, np.ndarray]:
        """From distinct times in order. Also returns each row's position, which skips any gaps."""
        rows = np.arange(len(times))
        if len(times) < 2:
            return cls(len(times)), rows
        timeline, exact = cls._of_dates(times, date_format) if date_format else cls._of_numbers(times)
        positions = np.round(exact).astype(np.int64)
        if np.abs(exact - positions).max() > _MOST_JITTER or not np.diff(positions).all():
            _log.warning(f"{file}: the times are not evenly spaced. Each row is a step of {timeline.unit}.")
            return timeline, rows
        if len(gaps := np.flatnonzero(np.diff(positions) > 1)):
            missing = positions[-1] + 1 - len(rows)
            first = timeline.spell(np.array([positions[gaps[0]] + 1 - positions[-1]]))[0]
            outcome = (
                "They count as missing values"
                if missing <= len(rows)
                else "That is most of them, so each row counts as one step"
            )
            _log.warning(
                f"{file}: the times have gaps. Steps with no row: {missing:,}, the first at {first}. "
                f"{outcome}."
            )
            return timeline, positions if missing <= len(rows) else rows
        return timeline, positions

    def continued_by(self, times: pd.Series) -> Self | None:
        """This timeline moved on, if a few times are just its next steps."""
        if len(times) > _FEW_TIMES or times.tolist() != self.times(1 + np.arange(len(times))):
            return None
        return self.ending_at(len(times))

    def times(self, steps: np.ndarray) -> list[Any]:
        return [self.last + self.step * count if count else self.last for count in steps.tolist()]

    def ending_at(self, step: int) -> Self:
        return dataclasses.replace(self, last=self.times(np.array([step]))[0])

    def spell(self, steps: np.ndarray) -> list[str]:
        times = self.times(steps)
        return (
            spell_dates(times, self.date_format) if self.date_format else [f"{time:.15g}" for time in times]
        )

    @classmethod
    def _of_numbers(cls, times: pd.Series) -> tuple[Self, np.ndarray]:
        values = times.to_numpy(float)
        counts = _counted(np.diff(values))
        step = float(f"{(values[-1] - values[0]) / np.round(counts[-1]):.9g}")
        return cls(float(values[-1]), step, unit=f"{step:g}"), counts

    @classmethod
    def _of_dates(cls, times: pd.Series, date_format: str | None) -> tuple[Self, np.ndarray]:
        last, spaces = times.iloc[-1], times.diff().iloc[1:]
        usual = spaces.quantile(0.5, interpolation="lower").round("ms")
        months = (12 * times.dt.year + times.dt.month).to_numpy()
        if usual >= 28 * _DAY and np.diff(months).all() and (spaces % (7 * _DAY) > 0 * _DAY).any():
            count = round(usual / _MONTH)
            step = pd.offsets.MonthEnd(count) if times.dt.is_month_end.all() else pd.DateOffset(months=count)
            season = 12 // count if 12 % count == 0 else None
            unit = "1 month" if count == 1 else f"{count} months"
            return cls(last, step, date_format, season, unit), (months - months[0]) / count
        if usual == _DAY and times.dt.day_of_week.max() < 5 and last - times.iloc[0] > 14 * _DAY:
            days = times.dt.tz_localize(None).to_numpy("datetime64[D]")
            return cls(last, pd.offsets.BDay(), date_format, 5, "1 working day"), np.busday_count(
                days[0], days
            )
        seasons = (
            period / usual for period in (pd.Timedelta(minutes=1), _DAY / 24, _DAY, 7 * _DAY, 364 * _DAY)
        )
        whole = [round(steps) for steps in seasons if steps > 1 and steps == round(steps)]
        # A day's cycle is the strongest, unless it is very many steps.
        season = (
            round(_DAY / usual)
            if _DAY / 288 <= usual < _DAY and not _DAY % usual
            else next(iter(whole), None)
        )
        unit = str(usual).removeprefix("0 days ").removesuffix(" 00:00:00")
        return cls(last, usual, date_format, season, unit), _counted(spaces.dt.total_seconds().to_numpy())


def _counted(spaces: np.ndarray) -> np.ndarray:
    """Each row's distance from the first, in usual spaces. Only its own space's rounding shows in each."""
    steps = spaces / np.quantile(spaces, 0.5, method="lower")
    return np.append(0, np.cumsum(np.round(steps)) + steps - np.round(steps))
