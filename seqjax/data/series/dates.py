"""The formats of dates, and which of them a column has."""

import re
import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from seqjax.data.io.tables import place
from seqjax.data.series.numbers import are_mostly_numbers
from seqjax.errors import UsageError, shortened

ISO = "ISO8601"
CLOCK = r"\d\d?(:\d\d)+( ?[AP]M)?"
_DAYS = ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y", "%d %b %y")
_LONG_DAYS = ("%m/%d/%Y", "%d/%m/%Y")
_YEAR_FIRST = ("%y-%m-%d", "%y/%m/%d")
_CLOCKS = ("", " %H", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# Spellings that pandas does not guess. A quarter is read as its first month.
_FURTHER_FORMATS = (
    *(day + time for day in (*_DAYS, *_LONG_DAYS, *_YEAR_FIRST) for time in _CLOCKS),
    *(f"%{month}{gap}%{year}" for month in "bB" for gap in " -" for year in "Yy"),
    *("%m/%Y", "%m.%Y", "%m-%Y", "%Y/%m", "%Y%m", "%YM%m", "%Y %b", "%Y-%b", "%Y-%B", "%Y day %j"),
    *("%YQ%m", "%Y-Q%m", "%Y Q%m", "Q%m %Y", "%b %d, %Y", "%B %d, %Y", "%d %b %Y", "%d %B %Y"),
    *("%G-W%V", "%GW%V", "%Y %m", "%Y %m %d", "%Y %m %d %H"),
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
_SAMPLE, _MANY = 50, 10_000


def looks_like_dates(cells: pd.Series, given: str | None = None) -> bool:
    """In the `given` format, or else in any."""
    if not len(sample := _sample(cells := cells[cells != ""])):
        return False
    if not given and are_mostly_numbers(sample):
        return cells.nunique() > 2 and format_of_digits(cells) is not None
    formats = [given] if given else _formats(sample)
    return any(parse_dates(sample, form).notna().mean() > 0.5 for form in formats)


def format_of_digits(cells: pd.Series) -> str | None:
    """For dates that could pass for numbers."""
    forms = (form for form, pattern in _LIKE_NUMBERS.items() if re.fullmatch(pattern, cells.iloc[0]))
    return next((form for form in forms if cells.str.fullmatch(_LIKE_NUMBERS[form]).all()), None)


def find_format(cells: pd.Series, file: str, usual: str | None) -> str:
    """The one that reads the most of `cells`, which are indexed by line. The `usual` one settles a doubt."""
    sample = _sample(cells)
    counts = {form: parse_dates(sample, form).count() for form in filter(None, [usual, *_formats(sample)])}
    formats = [form for form, count in counts.items() if count == max(counts.values())]
    if len(formats) == 1:
        return formats[0]
    if formats[1:] == [ISO]:  # Which also reads rows that leave out a fraction of a second.
        return formats[0] if cells.str.len().nunique() == 1 else ISO
    cells = cells.drop_duplicates()
    readings = {form: parse_dates(cells, form) for form in formats}
    whole = {form: times for form, times in readings.items() if times.notna().all()}
    if usual in whole or not whole:
        return max(readings, key=lambda form: readings[form].count())
    # Order shows where a year of two digits stands. It does not tell a day from a month.
    disorder = {form: _turns(times.diff().dt.total_seconds()) for form, times in whole.items()}
    places = {form[:2] == "%y" for form in whole if disorder[form] <= 2 * min(disorder.values())}
    (form, times), *others = (item for item in whole.items() if (item[0][:2] == "%y") in places)
    for other, theirs in others:
        if "b" not in (form + other).lower() and other != ISO and (differ := theirs != times).any():
            parts = "year" if "%y" in (form[:2], other[:2]) else "month"
            raise UsageError(
                f"{place(file, line := differ.idxmax())}: in {shortened(cells[line])} the day and the "
                f"{parts} are ambiguous, and no other row settles it. "
                f"Give --date_format='{form}' or --date_format='{other}'"
            )
    return form


def parse_dates(cells: pd.Series, form: str) -> pd.Series:
    """In UTC, with NaT for what does not have this form."""
    if len(cells) > _MANY and (parts := re.fullmatch(r"(%[dm]\S+) (%[HI][^zZ]*)", form)):
        # Such formats are slow, and a long series repeats its days and its clock times.
        pieces = (pd.factorize(cells.str.replace(rest, "", regex=True)) for rest in (" .*", r"^\S* "))
        days, clocks = (
            parse_dates(pd.Series(distinct), part).take(codes).set_axis(cells.index)
            for (codes, distinct), part in zip(pieces, parts.groups(), strict=True)
        )
        return days + (clocks - pd.Timestamp("1900-01-01", tz="UTC"))
    if "Q%m" in form:
        cells = cells.map(lambda cell: re.sub("Q([1-4])", lambda found: f"Q{3 * int(found[1]) - 2:02}", cell))
    if "%V" in form and "%u" not in form:  # A week is read as its Monday.
        cells, form = cells + " 1", form + " %u"
    try:
        cells = cells.mask(cells.isin(("now", "today")), "")
        times = pd.to_datetime(cells, format=form, errors="coerce", utc=True, cache=False)
    except (ValueError, re.error) as error:
        raise UsageError(f"--date_format={form}: {error}") from error
    # Where hours run from 1 to 24, the last is the next day's midnight.
    late = cells[times.isna()]
    if "%H" in form and len(late := late[late.str.contains(r"24(?::00)*$")]):
        midnights = parse_dates(late.str.replace(r"24((?::00)*)$", r"00\1", regex=True), form)
        times = times.combine_first(midnights + pd.Timedelta(days=1))
    return times


def _turns(spaces: pd.Series) -> int:
    return min((spaces > 0).sum(), (spaces < 0).sum())


def _sample(cells: pd.Series) -> pd.Series:
    return cells.iloc[:: max(1, len(cells) // _SAMPLE)]


def _formats(sample: pd.Series) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns where a date cannot have the order that is tried.
        cells = sample.iloc[:: max(1, len(sample) // 5)]
        guesses = [guess_datetime_format(cell[:64], first) for cell in cells for first in (False, True)]
    # Nobody writes year, day, month.
    sane = [form for form in guesses if form and not re.match("%Y.*%d.*%m", form)]
    # pandas compiles a pattern for each format that is tried, so those that cannot match are left out.
    marks = set(map(_punctuation, sample))
    further = [form for form in _FURTHER_FORMATS if _punctuation(form.replace("%", "")) in marks]
    return list(dict.fromkeys([*sane, ISO, *further]))


def _punctuation(text: str) -> str:
    return re.sub(r"[\w\s]", "", text)
