"""Time stamps as exact integers: reading a column of them, and spelling later ones the same way."""

import datetime
import re
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from seqjax.data.io.tables import place
from seqjax.data.series.dates import ISO, parse_dates
from seqjax.data.series.numbers import parse_numbers
from seqjax.errors import UsageError, shortened

# The nanoseconds that each counts.
UNIX_FORMATS = {"unix s": 10**9, "unix ms": 10**6, "unix us": 10**3, "unix ns": 1}
YEARS = "years"

_OFFSET = r"(Z|[+-]\d\d(:?\d\d)?)$"


class Stamps(NamedTuple):
    """Dates are microseconds since 1970. Step numbers count their last decimal digit."""

    instants: np.ndarray
    clock: np.ndarray  # as each row's own clock showed it
    date_format: str | None = None
    digits: int | None = 0  # the decimals of step numbers, and `None` for dates
    has_offsets: bool = False

    def rows(self, index: Any) -> Self:
        return self._replace(instants=self.instants[index], clock=self.clock[index])

    def spelled(self) -> list[str]:
        if self.digits is not None:
            return [_decimal(tick, 10**self.digits) for tick in self.clock.tolist()]
        if size := UNIX_FORMATS.get(self.date_format or ""):
            return [_decimal(1000 * tick, size) for tick in self.clock.tolist()]
        times, offsets = self.clock.astype("M8[us]"), (self.clock - self.instants).astype("m8[us]").tolist()
        return list(map(self._date, times, offsets))

    def _date(self, stamp: np.datetime64, offset: datetime.timedelta) -> str:
        time, form = stamp.item(), self.date_format or ISO
        if form == YEARS or not isinstance(time, datetime.datetime):  # Python's dates end with 9999.
            return str(np.datetime_as_string(stamp, "Y" if form == YEARS else "auto")).lstrip("0")
        time = time.replace(tzinfo=datetime.timezone(offset) if self.has_offsets else None)
        form = form.replace("%Z", "UTC").replace("%z", time.isoformat()[-6:] * self.has_offsets)
        form = form.replace("Q%m", f"Q{(time.month + 2) // 3}")
        return time.isoformat(sep=" ") if form == ISO else time.strftime(form)


def unix_format(times: pd.Series) -> str | None:
    """If all these numbers are Unix times of the years 1973 to 2286."""
    fits = (form for form, size in UNIX_FORMATS.items() if (times * size).between(1e17, 1e19).all())
    return next(fits, None)


def parse_stamps(cells: pd.Series, form: str | None, decimal: str | None, file: str) -> Stamps:
    """From text that is indexed by line. With no `form`, it holds step numbers."""
    if form and form not in (*UNIX_FORMATS, YEARS):
        return _dates(cells, form, file)
    values, digits = parse_numbers(cells, decimal, file, str(cells.name)), 0
    if np.abs(values).max() >= 2**63:
        raise UsageError(f"{file}: the times in {cells.name!r} are too large. Check --time_column")
    if cells.str.fullmatch(r"-?\d+").all():  # A float would round those of 16 digits.
        ticks = cells.astype(np.int64).to_numpy()
    else:
        most = min(12, max(0, (15 if form else 13) - int(np.log10(np.abs(values).max() + 1))))
        digits = next((n for n in range(most) if np.abs(values - values.round(n)).max() < 10.0**-most), most)
        ticks = np.round(values * 10**digits).astype(np.int64)
    if form == YEARS:
        ticks = (ticks // 10**digits - 1970).astype("M8[Y]").astype("M8[us]").astype(np.int64)
    elif form:
        size, divisor = UNIX_FORMATS[form], 1000 * 10**digits
        ticks = ticks * (size // divisor) if size >= divisor else ticks // (divisor // size)
    return Stamps(ticks, ticks, form, None if form else digits)


def _dates(cells: pd.Series, form: str, file: str) -> Stamps:
    codes, distinct = pd.factorize(cells)
    times = parse_dates(texts := pd.Series(distinct), form).dt.tz_localize(None)
    if times.isna().any():
        line = cells.index[times.isna().to_numpy()[codes].argmax()]
        expected = f"of the form {form}" if times.count() else "that seqjax can read"
        raise UsageError(
            f"{place(file, line)}: {shortened(cells[line])} is not a time {expected}. "
            "--time_column names the column or none, and --date_format its format, as in %d/%m/%Y"
        )
    if "%y" in form:  # Of two centuries, the one that keeps the series together.
        earlier = times.mask(times.dt.year >= 2000, times - pd.DateOffset(years=100))
        times = earlier if earlier.max() - earlier.min() < (times.max() - times.min()) / 1.01 else times
    instants = clock = times.to_numpy("M8[us]").astype(np.int64)
    if has_offsets := bool(re.search(rf":\d\d(\.\d+)?\s?{_OFFSET}", texts[0])):
        endings = texts.str[-6:]
        known = {each: re.search(_OFFSET, each) for each in endings.unique()}
        offsets = {
            each: pd.Timestamp(f"2000-01-01 00:00{found[0] if found else 'Z'}").utcoffset()
            for each, found in known.items()
        }
        clock = instants + endings.map(offsets).to_numpy("m8[us]").astype(np.int64)
    return Stamps(instants[codes], clock[codes], form, None, has_offsets)


def _decimal(count: int, size: int) -> str:
    whole, part = divmod(abs(count), size)
    return f"{'-' * (count < 0)}{whole}.{str(size + part)[1:]}".rstrip("0").removesuffix(".")
