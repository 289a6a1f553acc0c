"""What is guessed about a table of series: the columns of its ids and times, and how it spells values."""

import dataclasses
import enum
import itertools
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from seqjax.data.io.records import column_key
from seqjax.data.io.tables import place
from seqjax.data.series.dates import CLOCK, find_format, format_of_digits, looks_like_dates
from seqjax.data.series.numbers import are_missing, are_mostly_numbers, decimal_mark, to_numbers
from seqjax.data.series.stamps import UNIX_FORMATS, YEARS, unix_format
from seqjax.data.series.timeline import Unit
from seqjax.errors import UsageError, listed
from seqjax.settings import Section, Settings, setting

NONE = "none"
# Names that leave no doubt.
SURE_NAMES = ("date", "datetime", "timestamp", "ds", "year")

_STEP_NAMES = ("time", "t", "step", "period", "time_idx")
_ID = r"(?i:(.*[_ ])?id|idx|row|no\.?|nr\.?|#)|.*[a-z]I[Dd]"
_TRANSLATIONS = {
    "year": "jahr année annee año ano anno jaar rok år yr",
    "quarter": "quartal trimestre kwartaal kvartal qtr",
    "month": "monat mois mes mês mese maand miesiąc",
    "week": "woche kw semaine semana settimana",
    "day": "tag jour día dia giorno dag",
    "doy": "dayofyear",
    "hour": "stunde heure hora ora uur hr he hour_ending hourending",
}
_ENGLISH = {name: key for key, names in _TRANSLATIONS.items() for name in names.split()}
# Columns that may follow a year, each with what stands before it in a time's spelling.
_NESTED_PARTS = {"month": "-", "day": "-", "hour": " ", "minute": ":", "second": ":"}
_SINGLE_PARTS = {"doy": " day ", "week": "-W", "quarter": "-Q"}
# Between the rows of a spreadsheet, which counts days from 1900.
_DAYS_APART = (1, 3, 7, 14, *range(28, 32), *range(89, 93), 365, 366)
_HEAD_ROWS = 10_000


# The evidence that a column of numbers holds the times, strongest first.
_Kind = enum.IntEnum("_Kind", "SURE ORDERED SHUFFLED REPEATED CALENDAR DOUBTFUL COUNTER OTHER")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimeFormat(Settings):
    time_column: str | None = setting(
        None,
        f"A series' column of dates or step numbers; several, as in Date,Time; or {NONE}. "
        "Default: the first that holds dates, or one with a name such as year or step.",
        defines_result=False,
        section=Section.FILES,
    )
    date_format: str | None = setting(
        None,
        "The strptime format of a series' dates, as in %d/%m/%Y. Default: inferred from the file.",
        defines_result=False,
    )
    id_column: str | None = setting(
        None,
        "In a table of many series (long format), the column that says which series a row belongs to; "
        f"several, as in store,item; or {NONE}.",
        defines_result=False,
    )


@dataclasses.dataclass(frozen=True)
class Schema:
    """How a file is read. A run's is the `usual` one, which settles what its later files leave in doubt."""

    columns: Sequence[str] = ()  # that the model reads, and which therefore hold no times or ids
    header: bool | None = None
    id_column: str | None = None
    time_column: str | None = None
    date_format: str | None = None
    decimal: str | None = None
    unit: Unit | None = None
    skips: bool = True  # as in `fit_steps`


def infer_schema(
    cells: pd.DataFrame, file: str, flags: TimeFormat, decimal: str | None, separator: str, usual: Schema
) -> Schema:
    """The head of one series gives the roles. Any row may settle a date's format or the decimal mark."""
    ids = find_columns(cells, flags.id_column or usual.id_column, file, "id_column")
    longest = cells[(groups := cells.groupby(ids).ngroup()) == groups.mode()[0]] if ids else cells
    taken = {*map(column_key, [*usual.columns, *ids])}
    head = longest.head(_HEAD_ROWS).drop(columns=[name for name in cells if column_key(name) in taken])
    wanted = flags.time_column or usual.time_column
    times = find_columns(cells, wanted, file, "time_column", required=bool(flags.time_column))
    if not times and column_key(wanted or "") != NONE:
        times = _time_columns(head, file, flags.date_format, list(cells))
    if not (flags.id_column or usual.id_column):
        _check_is_one_series(cells[[name for name in head if name not in times]], file, bool(times))
    decimal = decimal or decimal_mark(cells.drop(columns=[*ids, *times]), file, usual.decimal, separator)
    form = _date_format(cells[times], file, flags.date_format, usual) if times else None
    id_column = ",".join(ids) or (NONE if flags.id_column or usual.id_column else None)
    time_column = ",".join(times) or (NONE if column_key(wanted or "") == NONE else None)
    return dataclasses.replace(
        usual, id_column=id_column, time_column=time_column, date_format=form, decimal=decimal
    )


def find_columns(
    cells: pd.DataFrame, wanted: str | None, file: str = "", flag: str = "", required: bool = True
) -> list[str]:
    """Those that a flag names, as the file spells them."""
    spellings, whole = {column_key(name): name for name in cells}, column_key(wanted or NONE)
    keys = [whole] if wanted and whole in spellings else list(map(column_key, whole.split(",")))
    if wanted and set(keys) <= spellings.keys():
        return [spellings[key] for key in keys]
    if required and whole != NONE:
        raise UsageError(f"{file} has no column {wanted!r}; its columns are {listed(cells)}. Check --{flag}")
    return []


def is_identifier(name: str, cells: pd.Series) -> bool:
    """A label or a row number, and no measurement. An index may also be one of prices."""
    if column_key(name) == "index":
        values = to_numbers(cells)
        return _counts(values, by=1) or _counts(values.sort_values(), by=1)
    return bool(re.fullmatch(_ID, name))


def joined(columns: pd.DataFrame, form: str | None) -> pd.Series:
    """The times that these columns spell together."""
    first, *others = columns
    texts, is_spaced = columns[first], _english(first) != "year" or "%Y %m" in (form or "")
    for name in others:
        mark = " " if is_spaced else (_NESTED_PARTS | _SINGLE_PARTS).get(_english(name), " ")
        texts = (
            texts + mark + columns[name].str.replace(r"^[QW]", "", regex=True).str.zfill(2 - (mark == "-Q"))
        )
    return texts.rename(",".join(columns))


def _english(name: str) -> str:
    key = column_key(name).replace(" ", "_")
    return _ENGLISH.get(key, key)


def _time_columns(head: pd.DataFrame, file: str, form: str | None, every: list[str]) -> list[str]:
    """One column, several that spell a time together, or none. `head` may lack some of `every` column."""
    names = {_english(name): name for name in head}
    known = [key for key in (*_NESTED_PARTS, *_SINGLE_PARTS) if key in names and "year" in names]
    present = [key for key in known if not head[names[key]].str.contains(r"\d{4}").any()]  # as 2010-01 does
    keys = list(itertools.takewhile(present.__contains__, _NESTED_PARTS))
    if present and not keys and not head[names["year"]].is_unique:
        keys = [key for key in _SINGLE_PARTS if key in present][:1]
    parts = [names[key] for key in ("year", *keys) if keys]
    clocks = [name for name in head if head[name].str.fullmatch(CLOCK).all()] or [names.get("hour")]
    for name in (name for name in head if name not in parts):
        columns = [name] if head[name].is_unique else list(dict.fromkeys(filter(None, [name, clocks[0]])))
        if looks_like_dates(head[name], form) or (
            form and looks_like_dates(joined(head[columns], form), form)
        ):
            return columns
    if form and not parts:
        raise UsageError(f"{file} has no column of times like --date_format={form}")
    return parts or (_counting_column(head, file, every[0]) if every[1:] else [])


def _counting_column(head: pd.DataFrame, file: str, first: str) -> list[str]:
    """The column whose name or values show that it counts steps. Hours that come round again do not."""
    kinds = {name: _kind_of(name, cells, name == first) for name, cells in head.items()}
    best = min(kinds.values(), default=_Kind.OTHER)
    # Beside years, a column named time may be a winner's.
    has_fractions = any(to_numbers(head[name]).mod(1).any() for name in head if _english(name) == "time")
    rivals = (best, _Kind.CALENDAR) if best == _Kind.ORDERED and has_fractions else (best,)
    found = [name for name, kind in kinds.items() if kind in rivals and kind != _Kind.OTHER]
    if best == _Kind.DOUBTFUL or (found[1:] and best != _Kind.SURE):
        raise UsageError(
            f"{file}: {listed(found)} may hold the times. Name their column with --time_column, "
            f"and any format with --date_format, or give --time_column={NONE} to take the rows in order"
        )
    return found[:1]


def _kind_of(name: str, cells: pd.Series, is_first: bool) -> _Kind:
    key, values = _english(name), to_numbers(cells).dropna()
    changes = np.sign(values.diff().dropna())
    if key in SURE_NAMES:
        return _Kind.SURE if cells.is_unique else _Kind.REPEATED
    is_timed = re.match(r"t(ime)?_?[(\[]", key) and _counts(values)  # As "Time (s)" is, and a lap's is not.
    if key in _STEP_NAMES or is_timed or (key in (*_NESTED_PARTS, *_SINGLE_PARTS) and cells.is_unique):
        if abs(changes.sum()) >= 0.8 * changes.abs().sum():
            return _Kind.ORDERED
        return _Kind.SHUFFLED if _counts(values.sort_values()) else _Kind.OTHER
    if values.empty:
        has_digits = cells.str.contains(r"\d" if is_first else r"(?:19|20)\d\d|\d:\d\d").all()
        return _Kind.DOUBTFUL if has_digits and cells.is_unique else _Kind.OTHER
    rises, moves = changes.sum(), changes.abs().sum()
    are_days = values.between(30_000, 55_000).all() and values.diff().abs().isin(_DAYS_APART).mean() > 0.8
    is_calendar = values.between(1500, 2100).all() or unix_format(values) or are_days
    if not abs(rises) == moves > 3:
        is_shuffled = moves > 5 and values.is_unique and _counts(values.sort_values())
        return (
            _Kind.DOUBTFUL if is_shuffled or (is_calendar and -rises > max(3, 0.9 * moves)) else _Kind.OTHER
        )
    if is_calendar:
        return _Kind.CALENDAR if _counts(values) and not is_identifier(name, cells) else _Kind.DOUBTFUL
    if rises < 0 and _counts(values):  # The newest row may be first, or this may be a countdown.
        return _Kind.DOUBTFUL
    return _Kind.COUNTER if _counts(values, by=1) and not is_identifier(name, cells) else _Kind.OTHER


def _counts(values: pd.Series, by: int | None = None) -> bool:
    """Whether nearly all go on by one amount, but for rounding."""
    spaces = values.diff().dropna()
    return len(spaces) > 0 and bool(
        (np.isclose(spaces, by or spaces.median(), 0.02, 0) & (spaces != 0)).mean() > 0.8
    )


def _check_is_one_series(cells: pd.DataFrame, file: str, has_times: bool) -> None:
    """Where no time is repeated, only a label that comes in blocks of rows gives several series away."""
    counters = (name for name in cells if _counts(to_numbers(cells[name].head(_HEAD_ROWS)), by=1))
    restarts = [] if has_times else [to_numbers(cells[name]).diff() < 0 for name in counters]
    for name, labels in cells.items():
        is_id = is_identifier(name, labels.head(_HEAD_ROWS))
        if has_times and not is_id:
            continue
        changes = labels != labels.shift(fill_value=labels.iloc[0])
        # A shop changes where its weeks start again. So does a day where its hours do, within one series.
        is_outer = _english(name) not in _TRANSLATIONS and any((each == changes).all() for each in restarts)
        if is_id or is_outer or not are_mostly_numbers(labels):
            count = labels.nunique()
            is_shared = changes.sum() == count - 1 or (is_id and not has_times)
            if is_shared and 1 < count <= len(labels) / 3 and not are_missing(labels).any():
                raise UsageError(
                    f"{place(file, changes.idxmax())}: {name!r} changes, as if another series began. "
                    f"Give --id_column={name} if so, or else --id_column={NONE}"
                )


def _date_format(columns: pd.DataFrame, file: str, given: str | None, usual: Schema) -> str | None:
    """`None` for step numbers."""
    cells = joined(columns, given or usual.date_format)
    if (missing := are_missing(cells)).any():
        raise UsageError(f"{place(file, missing.idxmax())}: the row has no time in {cells.name!r}")
    if given:  # A format of the date alone is completed for a column of clock times.
        clock = re.fullmatch(CLOCK, columns.iloc[0, -1])
        if not clock or columns.shape[1] == 1 or re.search("%[HI]", given):
            return given
        hours, half = ("%I", re.sub("[AP]M", "%p", clock[2])) if clock[2] else ("%H", "")
        return f"{given} {hours}:%M{':%S' * (clock[0].count(':') > 1)}{half}"
    hint = None if usual.date_format in (*UNIX_FORMATS, YEARS) else usual.date_format
    if not are_mostly_numbers(cells):
        return find_format(cells, file, hint)
    if form := (hint if hint and looks_like_dates(cells, hint) else format_of_digits(cells)):
        return form
    if not usual.skips and not (usual.unit and usual.unit.digits is None):
        return None
    is_year = _english(str(cells.name)) == "year" and cells.str.fullmatch(r"\d{1,4}(\.0)?").all()
    form = YEARS if is_year else unix_format(to_numbers(cells.head(_HEAD_ROWS)))
    # Dates end with microseconds, so finer times stay exact as numbers.
    return None if form == "unix ns" and not cells.str.endswith("000").all() else form
