"""Reading a column of time stamps, and formatting later ones the same way."""

import datetime
import re
import warnings
from collections.abc import Sequence

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from seqjax.data.series.numbers import are_mostly_numbers
from seqjax.errors import UsageError, shortened

_ISO = "ISO8601"
_DAYS = (
    "%d/%m/%y",
    "%m/%d/%y",
    "%d.%m.%y",
    "%d-%m-%y",
    "%m-%d-%y",
    "%d-%b-%y",
    "%d %b %y",
    "%m/%d/%Y",
    "%d/%m/%Y",
)
_YEAR_FIRST = ("%y-%m-%d", "%y/%m/%d")
# Spellings that pandas does not guess. A quarter is read as its first month.
_FURTHER_FORMATS = (
    *(day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")),
    *(f"%{month}{gap}%{year}" for month in "bB" for gap in " -" for year in "Yy"),
    *("%m/%Y", "%m.%Y", "%m-%Y", "%Y/%m", "%Y%m", "%YM%m", "%Y %b", "%Y-%b", "%Y-%B", "%Y day %j"),
    *("%YQ%m", "%Y-Q%m", "%Y Q%m", "Q%m %Y", "%b %d, %Y", "%B %d, %Y", "%d %b %Y", "%d %B %Y"),
    *("%G-W%V", "%GW%V", "%Y %m", "%Y %m %d", "%Y %m %d %H", *_YEAR_FIRST),
)
_YEAR, _MONTH, _DAY, _HOUR = r"(?:1[6-9]|2[01])\d\d", "(?:0[1-9]|1[0-2])", r"[0-3]\d", r"[0-2]\d"
_LIKE_NUMBERS = {
    "%Y%m": _YEAR + _MONTH,
    "%Y%m%d": _YEAR + _MONTH + _DAY,
    "%Y%m%d%H": _YEAR + _MONTH + _DAY + _HOUR,
    "%Y%m%d%H%M": _YEAR + _MONTH + _DAY + _HOUR + r"[0-5]\d",
    "%Y.%m": rf"{_YEAR}\.{_MONTH}",
    "%m.%Y": rf"{_MONTH}\.{_YEAR}",
}
_OFFSET = re.compile(r"(?<=:\d\d)(?:\.\d+)?\s?(Z|[+-]\d\d(?::?\d\d)?)$")
_SAMPLE = 50


def looks_like_dates(cells: pd.Series, given: str | None = None) -> bool:
    """In the `given` format, or else in any."""
    if not len(sample := _sample(cells := cells[cells != ""])):
        return False
    if not given and are_mostly_numbers(sample):
        return cells.nunique() > 2 and format_of_digits(cells) is not None
    formats = [given] if given else _formats(sample)
    return any(_parse(sample, form).notna().mean() > 0.5 for form in formats)


def format_of_digits(cells: pd.Series) -> str | None:
    """For dates that could pass for numbers."""
    forms = (form for form, pattern in _LIKE_NUMBERS.items() if re.fullmatch(pattern, cells.iloc[0]))
    return next((form for form in forms if cells.str.fullmatch(_LIKE_NUMBERS[form]).all()), None)


def parse_dates(cells: pd.Series, file: str, given: str | None, usual: str | None) -> tuple[pd.Series, str]:
    """The times in text that is indexed by line, and their format: `given`, `usual` if it fits, or found."""
    sample, readings = _sample(cells), dict[str, pd.Series]()
    formats = [given] if given else [*filter(None, [usual]), *_formats(sample)]
    shares = {form: _parse(sample, form).notna().mean() for form in formats}
    for form in (form for form, share in shares.items() if share == max(shares.values())):
        readings[form] = _parse(cells, form)
    whole = {form: times for form, times in readings.items() if times.notna().all()}
    if not whole:
        form, times = max(readings.items(), key=lambda item: item[1].count())
        line = times.isna().idxmax()
        expected = f"of the form {form}" if given or times.count() else "that seqjax can read"
        raise UsageError(
            f"{file}, line {line}: {shortened(cells[line])} is not a time {expected}. "
            "--time_column names the column or none, and --date_format its format, as in %d/%m/%Y"
        )
    if usual not in whole and len(whole) > 1:
        whole = _by_place_of_the_year(whole)
    form, times = next(iter(whole.items()))
    for other, theirs in whole.items() if form != usual else ():
        if (
            _day_comes_first(other) != _day_comes_first(form)
            and "b" not in (form + other).lower()
            and (differ := theirs != times).any()
        ):
            raise UsageError(
                f"{file}, line {(line := differ.idxmax())}: in {shortened(cells[line])} the day and the "
                "month are ambiguous, and no other row settles it. "
                f"Give --date_format='{form}' or --date_format='{other}'"
            )
    if "%y" in form:  # Of two centuries, the one that keeps the series together.
        earlier = times.mask(times.dt.year >= 2000, times - pd.DateOffset(years=100))
        times = earlier if earlier.max() - earlier.min() < (times.max() - times.min()) / 1.01 else times
    return _in_last_offset(times, cells), form


def on_the_clock(times: pd.Series, cells: pd.Series) -> pd.Series:
    """What `parse_dates` gave for `cells`, as each row's own clock showed it."""
    if times.dt.tz is None or _are_days(times):
        return times.dt.tz_localize(None)
    return times.dt.tz_convert(None) + _offsets(cells)


def format_dates(times: Sequence[pd.Timestamp], form: str) -> list[str]:
    if form == _ISO:
        return [time.isoformat(sep=" ") for time in times]
    form = form.replace("%Z", "UTC")
    texts = [time.strftime(form.replace("Q%m", f"Q{time.quarter}")) for time in times]
    return [re.sub(r"([+-]\d\d)(\d\d)$", r"\1:\2", text) for text in texts] if "%z" in form else texts


def _by_place_of_the_year(readings: dict[str, pd.Series]) -> dict[str, pd.Series]:
    """A year of two digits comes last, unless the rows are in order only if it comes first."""
    in_order = {f for f, t in readings.items() if t.is_monotonic_increasing or t.is_monotonic_decreasing}
    comes_first = bool(in_order) and in_order <= set(_YEAR_FIRST)
    return {form: times for form, times in readings.items() if (form in _YEAR_FIRST) == comes_first}


def _sample(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: max(1, len(cells) // _SAMPLE)]


def _formats(sample: pd.Series) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns where a date cannot have the order that is tried.
        cells = sample.iloc[:: max(1, len(sample) // 5)]
        guesses = [guess_datetime_format(cell[:64], first) for cell in cells for first in (False, True)]
    # Nobody writes year, day, month.
    sane = [form for form in guesses if form and not (form.startswith("%Y") and _day_comes_first(form))]
    # pandas compiles a pattern for each format that is tried, so those that cannot match are left out.
    marks = set(map(_punctuation, sample))
    further = [form for form in _FURTHER_FORMATS if _punctuation(form.replace("%", "")) in marks]
    return list(dict.fromkeys([*sane, _ISO, *further]))


def _punctuation(text: str) -> str:
    return re.sub(r"[\w\s]", "", text)


def _day_comes_first(form: str) -> bool:
    return -1 < form.find("%d") < form.find("%m")


def _parse(cells: pd.Series, form: str) -> pd.Series:
    if "Q%m" in form:
        cells = cells.str.replace(r"Q([1-4])", lambda found: f"Q{3 * int(found[1]) - 2:02}", regex=True)
    if "%V" in form and "%u" not in form:  # A week is read as its Monday.
        cells, form = cells + " 1", form + " %u"
    try:
        return pd.to_datetime(
            cells.mask(cells.isin(("now", "today")), ""), format=form, errors="coerce", utc=True
        )
    except (ValueError, re.error) as error:
        raise UsageError(f"--date_format={form}: {error}") from error


def _in_last_offset(times: pd.Series, cells: pd.Series) -> pd.Series:
    """From UTC to the latest row's offset. Days and longer steps keep to the clock, when that changes."""
    if (offsets := _offsets(cells)) is None:
        return times.dt.tz_localize(None)
    zone = datetime.timezone(offsets[times.idxmax()])
    if _are_days(times):
        return (times.dt.tz_localize(None) + offsets).dt.tz_localize(zone)
    return times.dt.tz_convert(zone)


def _offsets(cells: pd.Series) -> pd.Series | None:
    """From UTC, if every row has one."""
    spelled = cells.str.extract(_OFFSET)[0].replace("Z", "+00:00")
    if spelled.isna().any():
        return None
    known = {offset: pd.Timestamp(f"2000-01-01 00:00{offset}").utcoffset() for offset in spelled.unique()}
    return pd.to_timedelta(spelled.map(known))


def _are_days(times: pd.Series) -> bool:
    return not times.sort_values().diff().median() < pd.Timedelta(hours=23)
