"""Future times, against calendars that pandas makes."""

import numpy as np
import pandas as pd
import pytest

from seqjax.data.series.schema import Schema
from seqjax.data.series.season import by_calendar
from seqjax.data.series.stamps import Stamps
from seqjax.data.series.timeline import Timeline, fit_steps
from tests.marks import slow_but
from tests.sequences import read_table
from tests.texts import write

HOURS = pd.date_range("2021-03-01", periods=24 * 7 * 20, freq="h")
HALVES = pd.date_range("2021-03-01", periods=48 * 7 * 8, freq="30min")
DAYS = pd.date_range("2015-01-01", "2022-12-31")
OPEN = (HOURS.hour >= 9) & (HOURS.hour <= 16)
MARKET = HOURS[OPEN & (HOURS.day_of_week < 5)]


def every(frequency, count=90):
    return pd.date_range("2015-01-01", periods=count, freq=frequency)


CALENDARS = {
    "opening hours": (HOURS[OPEN], 8),
    "long opening hours": (HOURS[HOURS.hour >= 6], 18),
    "nights": (HOURS[(HOURS.hour >= 22) | (HOURS.hour < 5)], 7),
    "market hours": (MARKET, 8),
    "market hours as the clocks change": (MARKET.tz_localize("America/New_York"), 8),
    "all hours of weekdays": (HOURS[HOURS.day_of_week < 5], 24),
    "a lunch break": (MARKET[MARKET.hour != 12], 7),
    "an uneven lunch break": (
        HALVES[HALVES.strftime("%H:%M").isin(["09:30", "10:30", "11:30", "13:00", "14:00"])],
        5,
    ),
    "short Saturdays": (HOURS[OPEN & (HOURS.day_of_week < 5 + (HOURS.hour < 13))], 44),
    "twice a day": (HOURS[HOURS.hour.isin([8, 17])], 2),
    "Monday to Saturday": (DAYS[DAYS.day_of_week < 6], 6),
    "Sunday to Thursday": (DAYS[~DAYS.day_of_week.isin([4, 5])], 5),
    "three days a week": (DAYS[DAYS.day_of_week.isin([0, 2, 4])], 3),
    "weekends": (DAYS[DAYS.day_of_week > 4], 2),
    "four days on and two off": (DAYS[np.arange(len(DAYS)) % 6 < 4], 4),
    "month ends": (every("ME"), 12),
    "quarter ends": (every("QE"), 4),
    "last working days": (every("BME"), 12),
    "first working days": (every("BMS"), 12),
    "last working days of quarters": (every("BQE"), 4),
    "third Fridays": (every("WOM-3FRI"), 12),
    "last Thursdays": (every(pd.offsets.LastWeekOfMonth(weekday=3)), 12),
    "the 30th": (pd.DatetimeIndex([month.replace(day=min(30, month.day)) for month in every("ME")]), 12),
    "the 1st and the 15th": (every("SMS"), 24),
    "the 15th and the last": (every("SME"), 24),
    "ten-day periods": (DAYS[DAYS.day.isin([1, 11, 21])], 36),
    "summer months": (every("MS", 200)[every("MS", 200).month.isin([5, 6, 7, 8, 9])], 5),
    "every 30 days": (every("30D"), None),
    "every four weeks": (every("28D"), 13),
}


@pytest.fixture
def read(tmp_path):
    def read(times, usual_unit=None):
        text = "timestamp,x\n" + "".join(f"{time},1\n" for time in times)
        return read_table(write(tmp_path / "a.csv", text), Schema(unit=usual_unit))

    return read


def ahead(series, count):
    return list(map(pd.Timestamp, series.timeline(-1).format(1 + np.arange(count))))


def unit_of(times, usual=None):
    return fit_steps(stamps(times), np.array([0, len(times)]), "a.csv", usual)[0]


def stamps(times):
    return Stamps(*[np.asarray(times, "M8[us]").astype(np.int64)] * 2, digits=None)


@pytest.mark.parametrize("name", slow_but(CALENDARS, *list(CALENDARS)[::3]))
@pytest.mark.slow
def test_the_pattern_goes_on(read, caplog, name):
    times, season = CALENDARS[name]
    for rows in (50, 51, 62) if len(times) < 100 or "month" in name else (240, 243):
        series = read(times[:rows])
        assert ahead(series, 20) == times[rows : rows + 20].tolist()
        assert series.positions.tolist() == list(range(rows)) and by_calendar(series.schema) == season
        # Too short a file to show the pattern, or its step.
        for few in (1, 3):
            short = read(times[rows - few : rows], usual_unit=series.schema.unit)
            assert ahead(short, 20) == ahead(series, 20)
    assert "WARNING" not in caplog.text


def test_one_weekend_is_enough_for_opening_hours(read):
    assert ahead(read(MARKET[16:80]), 9) == MARKET[80:89].tolist()


def test_holidays_and_lost_rows_are_missing_steps(read):
    kept = (np.random.default_rng(0).random(240) > 0.1) & (MARKET[:240].day != 15)
    kept[[0, -1]] = True
    series = read(MARKET[:240][kept])
    assert series.positions.tolist() == np.flatnonzero(kept).tolist()
    assert ahead(series, 50) == MARKET[240:290].tolist()


@pytest.mark.parametrize("share", [-0.42, 0.42, 0.5, 0.67])
@pytest.mark.parametrize("name", ["h", "D", "B", "market"])
def test_a_time_between_steps_hides_no_gap(name, share):
    times = MARKET[:600] if name == "market" else pd.date_range("2020-01-01", periods=600, freq=name)
    kept = np.delete(np.arange(600), np.arange(300, 312))
    step = np.diff(times).min()
    moved = times[kept] + np.where(kept == 50, share, 0) * step
    unit, steps = fit_steps(stamps(moved), np.array([0, len(kept)]), "a.csv")
    assert steps.tolist() == kept.tolist() and unit.is_even and unit.matches(unit_of(times))
    # A later file that is too short to show the pattern, and a short series among others.
    short = np.delete(np.arange(44, 60), 10)
    assert fit_steps(stamps(moved[short]), np.array([0, 15]), "a.csv", unit)[1].tolist() == [*short - 44]
    both = stamps(times.append(moved[[48, 49, 50, 51, 53]]))
    assert fit_steps(both, np.array([0, 600, 605]), "a.csv")[1][600:].tolist() == [0, 1, 2, 3, 5]


def test_a_stray_row_or_a_late_logger_does_not_change_the_pattern(read):
    stray = MARKET[:240].union([pd.Timestamp("2021-03-09 19:00")])
    late = MARKET[:240] + pd.to_timedelta(np.random.default_rng(0).integers(0, 9, 240), "s")
    assert ahead(read(stray), 50) == ahead(read(late), 50) == MARKET[240:290].tolist()


def test_a_holiday_at_the_end_of_a_month_does_not_change_the_pattern(read):
    times = every("BME")
    assert ahead(read([*times[:49], times[49] - pd.offsets.BDay()]), 20) == times[50:70].tolist()


def test_the_latest_opening_hours_go_on(read):
    times = MARKET[:400].union(MARKET[400:] + pd.Timedelta(hours=1))
    assert ahead(read(times[:560]), 50) == times[560:610].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("change", ["2021-03-14", "2021-11-07"])
@pytest.mark.parametrize("since", ["2020-09-01", "2021-02-01"])
@pytest.mark.parametrize(("days", "minutes"), [(5, 60), (7, 60), (5, 15)])
def test_opening_hours_in_utc_follow_a_change_of_the_clocks(change, since, days, minutes):
    local = pd.date_range(since, "2021-12-31", freq=f"{minutes}min", tz="America/New_York")
    local = local[(local.hour >= 9) & (local.hour <= 16) & (local.day_of_week < days)]
    times = pd.Series(local.tz_convert(None))
    first = times.searchsorted(pd.Timestamp(change))
    for rows in first + np.arange(23) * 8 * 60 // minutes:
        timeline = Timeline(unit_of(times[:rows]).pattern, stamps(times[rows - 1 : rows]))
        # Before the change, nothing shows it.
        expected = times[rows : rows + 20] - (rows == first) * (local[first - 1].dst() - local[first].dst())
        assert timeline.format(1 + np.arange(20)) == expected.astype(str).tolist(), rows - first


@pytest.mark.parametrize("minutes", [5, 30, 60])
def test_a_late_start_or_overtime_on_the_last_day_is_no_change_of_the_clocks(read, minutes):
    times, hour = pd.date_range("2021-03-01", "2021-03-31", freq=f"{minutes}min"), 60 // minutes
    times = times[(times.hour >= 9) & (times.hour <= 16) & (times.day_of_week < 5)]
    rows = 13 * 8 * hour
    for late in (hour, 2 * hour):
        series = read(times[:rows].delete(rows - 8 * hour + np.arange(late)))
        assert ahead(series, 20) == times[rows : rows + 20].tolist() and series.positions[-1] == rows - 1
    overtime = times[rows - hour : rows] + pd.Timedelta(hours=1)
    assert ahead(read([*times[:rows], *overtime]), 20) == times[rows : rows + 20].tolist()


def test_step_numbers_have_patterns_too(read):
    seconds = MARKET.as_unit("s").asi8
    assert read(seconds[:240]).timeline(-1).format(np.arange(1, 10)) == list(map(str, seconds[240:249]))


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["s", "ms"])
def test_unix_times_match_only_dates_of_the_same_steps(read, unit):
    kinds = [HOURS[:240], MARKET[:240], DAYS[:90], every("B"), every("W"), every("MS")]
    for ours, times in enumerate(kinds):
        unix = read(times.as_unit(unit).asi8).schema.unit
        for theirs, dates in enumerate(read(each).schema.unit for each in kinds):
            assert unix.matches(dates) == dates.matches(unix) == (ours == theirs), (unix, dates)


@pytest.mark.slow
@pytest.mark.parametrize("times", [HOURS[:60], HOURS[:500], DAYS[:30], DAYS[:100], every("MS")], ids=len)
def test_rows_that_are_lost_by_chance_make_no_pattern(read, times):
    for seed in range(10):
        kept = np.random.default_rng(seed).random(len(times)) > 0.2
        kept[[0, -1]] = True
        series = read(times[kept])
        assert series.positions.tolist() == np.flatnonzero(kept).tolist()
        assert ahead(series, 200) == pd.date_range(times[-1], periods=201, freq=times.freq)[1:].tolist()


def test_only_the_same_unit_matches():
    kinds = [
        [HOURS[:99], HOURS[HOURS.day_of_week < 5][:400]],
        [HALVES[:99]],
        [MARKET[:99], HOURS[OPEN][:99]],
        [DAYS[:99], DAYS[:99].delete([5, 6, 40])],
        [every("B"), every("B")[1:11], CALENDARS["Sunday to Thursday"][0][:99]],
        [every("W"), every("W-WED")],
        [every("MS"), every("BME"), every("WOM-3FRI")],
        [every("QS"), every("QE")],
    ]
    units = [(kind, unit_of(times), times) for kind, each in enumerate(kinds) for times in each]
    for kind, unit, _ in units:
        matching = [unit_of(times, unit).matches(unit) for _, _, times in units]
        assert matching == [other == kind for other, _, _ in units], unit


@pytest.mark.parametrize("seconds", [(0, 45), (0, 120), (-100, 100), (0, 400)], ids=str)
@pytest.mark.parametrize("times", [HOURS[OPEN], MARKET + pd.Timedelta(minutes=30)], ids=["daily", "market"])
def test_a_logger_that_is_minutes_off_keeps_its_hours(read, times, seconds):
    offsets = np.random.default_rng(0).integers(*seconds, 240)
    offsets[-1] = seconds[0]
    logged = times[:240] + pd.to_timedelta(offsets, "s")
    series = read(logged)
    assert series.positions.tolist() == list(range(240)) and by_calendar(series.schema) == 8
    short = read(logged[-3:], usual_unit=series.schema.unit)
    assert ahead(series, 50) == ahead(short, 50) == times[240:290].tolist()


def test_exact_times_are_not_rounded(read):
    times = DAYS[:50].repeat(3) + pd.to_timedelta(["08:00:00", "12:07:00", "17:02:00"] * 50)
    assert ahead(read(times[:120].delete(40)), 30) == times[120:].tolist()


@pytest.mark.parametrize("rows", [60, 100, 140])
def test_a_file_that_lacks_most_days_goes_on_in_the_runs_days(read, rows):
    days, unit = (
        DAYS[np.sort(np.random.default_rng(0).choice(300, rows, False))],
        read(DAYS[:99]).schema.unit,
    )
    series = read(days, usual_unit=unit)
    assert ahead(series, 5) == pd.date_range(days[-1], periods=6)[1:].tolist()
    assert series.schema.unit.matches(unit)
