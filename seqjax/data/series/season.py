"""The seasonal period: by the calendar, or else by autocorrelation."""

from collections.abc import Sequence

import numpy as np
from scipy import signal

from seqjax.data.series.patterns import DAY, HOUR, MINUTE, MONTH, WEEK, Cycle, MonthDays
from seqjax.data.series.schema import Schema
from seqjax.data.series.stamps import UNIX_FORMATS

MAX_STEPS = 100_000  # of a season, a horizon or a window

_MIN_AUTOCORRELATION = 0.3
_MAX_COLUMNS, _MAX_SERIES, _MAX_LENGTH = 32, 256, 2**15


def by_calendar(schema: Schema) -> int | None:
    """The steps in the calendar's next larger unit. A number that looks like a Unix time may be none."""
    if not schema.unit:
        return None
    pattern, step = schema.unit.pattern, schema.unit.pattern.mean_space
    if isinstance(pattern, MonthDays):
        season = 1 if 12 % pattern.months.length else round(12 * MONTH / step)
    elif isinstance(pattern, Cycle):
        by_day = np.unique(np.array(pattern.slots) // DAY, return_counts=True)[1]
        is_daily = pattern.length == WEEK and by_day.min() == by_day.max() > 1
        season = int(by_day[0]) if is_daily else len(pattern.slots)
    elif schema.date_format in (None, *UNIX_FORMATS):
        return None
    else:
        # A day's cycle is the strongest, unless it is very many steps.
        periods = (DAY, WEEK, 364 * DAY) if step >= DAY / 288 else (MINUTE, HOUR, DAY)
        season = next((round(period / step) for period in periods if period > step and not period % step), 1)
    return season if 1 < season <= MAX_STEPS else None


def by_autocorrelation(series: Sequence[np.ndarray]) -> int:
    """The lag at which the changes of `[steps, targets]` resemble themselves most, if clearly; or else 1."""
    sums = np.zeros(min(_MAX_LENGTH, max(map(len, series))) - 1)
    for values in series[:: -(-len(series) // _MAX_SERIES)]:
        changes = np.nan_to_num(np.diff(values[-_MAX_LENGTH:, :_MAX_COLUMNS], axis=0))
        if len(changes) >= 12:
            changes -= changes.mean(0)
            sums[: len(changes)] += signal.fftconvolve(changes, changes[::-1], axes=0)[
                len(changes) - 1 :
            ].sum(1)
    if not sums.any():
        return 1
    similarity = sums[: len(sums) // 3] / sums[0]
    peaks, _ = signal.find_peaks(similarity, height=_MIN_AUTOCORRELATION)
    return int(next((peak for peak in peaks if similarity[peak] > 0.9 * similarity[peaks].max()), 1))
