"""Tables whose layout or spelling could be misread: each gives the right values, or an error."""

import numpy as np
import pandas as pd
import pytest

from seqjax.data.series.roles import ROLE_FLAGS, roles_of
from seqjax.data.series.schema import Schema
from seqjax.errors import UsageError
from seqjax.tasks import forecaster
from tests.marks import needs_pandas_3
from tests.sequences import read_table
from tests.texts import write

X = (50 + 9 * np.sin(np.arange(24) ** 2)).round(2).tolist()
DAYS = pd.date_range("2021-03-01", periods=24)
ISO = DAYS.strftime("%Y-%m-%d").tolist()
YEARS, HOURLY = range(1990, 2014), 1_600_000_000 + 3600 * np.arange(24)


@pytest.fixture
def read(tmp_path):
    return lambda text, **flags: read_table(write(tmp_path / "a.csv", text), **flags)


def csv(between=",", newest_first=False, **columns):
    return pd.DataFrame(columns)[:: -1 if newest_first else 1].to_csv(index=False, sep=between)


def targets(table, **flags):
    config = forecaster.Config(**flags)
    names = roles_of(table, True, **{flag: getattr(config, flag) for flag in ROLE_FLAGS}).targets
    return dict(zip(names, table.numbers(names).T.tolist(), strict=True))


def following(table, count=1):
    return table.timeline(-1).format(1 + np.arange(count))


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(
    ("name", "times", "expected"),
    [
        ("Jahr", YEARS, "2014"),
        ("vuosi", YEARS, "2014"),
        ("when", 2000 + np.arange(24) / 4, "2006"),
        ("year", range(901, 925), "925"),
        ("when", HOURLY, "1600086400"),
        ("ts", HOURLY * 1000, "1600086400000"),
        ("stamp", HOURLY * 10**6 + 7, "1600086400000007"),
        ("stamp", HOURLY * 10**9, "1600086400000000000"),
        ("time", [f"{1_600_000_000 + step / 400:.4f}" for step in range(24)], "1600000000.06"),
        ("Time (s)", np.arange(24) * 0.5, "12"),
        ("Datum", range(43_800, 43_824), "43824"),
        ("step", 2**62 + np.arange(24), str(2**62 + 24)),
        ("t", np.arange(24) * 0.1, "2.4"),
        ("t", np.arange(24) * 0.0025, "0.06"),
    ],
)
def test_numbers_that_are_times(read, name, times, expected, newest_first):
    for columns in ({name: times, "x": X}, {"x": X, name: times}):
        table = read(csv(";", newest_first, **columns))
        assert targets(table) == {"x": X} and following(table) == [expected]


@pytest.mark.parametrize("step", ["2500us", "100us", "1us", "3906us", "20ms"])
def test_steps_below_a_second_are_exact(read, step):
    times = pd.date_range("2021-03-01", periods=27, freq=step).strftime("%Y-%m-%d %H:%M:%S.%f").tolist()
    table = read(csv(time=times[:24], x=X))
    assert following(table, 3) == times[24:] and table.positions.tolist() == list(range(24))


def test_a_step_that_the_stamps_round_does_not_drift(read):
    table = read(csv(t=(np.arange(3000) / 3).round(3), x=X * 125))
    assert float(following(table, 300)[-1]) == pytest.approx(3299 / 3, abs=0.002)


@pytest.mark.parametrize("prices", [np.cumsum(X).round(2).tolist(), np.cumsum(X).round().tolist(), X])
def test_a_price_index_is_a_series(read, prices):
    assert targets(read(csv(year=YEARS, index=prices))) == {"index": prices}
    assert targets(read(csv(index=prices, x=X))) == {"index": prices, "x": X}


@pytest.mark.parametrize("name", ["id", "ID", "row_id", "OrderID", "index", "No."])
def test_a_row_number_is_no_series(read, name):
    for times in ({"date": ISO}, {}):
        table = read(csv(**{name: range(1, 25)}, **times, x=X))
        assert targets(table) == {"x": X} and roles_of(table, True, target_columns=["x"]).covariates == []
    assert list(targets(table, target_columns=name)) == [name]


def test_a_row_number_that_restarts_in_each_series_is_no_series(read):
    table = read(csv(shop=np.repeat(["a", "b"], 12), index=[*range(12)] * 2, x=X), id_column="shop")
    assert targets(table) == {"x": X}


def test_a_flag_settles_a_doubtful_column(read):
    meter = (10**10 - 10**6 + np.cumsum(np.round(X))).tolist()
    text = csv(meter=meter, x=X)
    assert targets(read(text, time_column="none")) == {"meter": meter, "x": X}
    assert read(text, usual=Schema(["meter"])).schema.time_column is None
    assert targets(read(csv(date=ISO, meter=meter))) == {"meter": meter}


SENSORS = "773869,767541\n" + "".join(f"{x},{x + 1}\n" for x in X)


def test_a_header_of_numbers(read):
    table = read(SENSORS, header=True)
    assert targets(table)["773869"] == X and len(read(SENSORS, header=False).cells) == 25
    assert targets(read(SENSORS, usual=Schema(list(table.cells), header=True)))["773869"] == X
    assert targets(read(pd.DataFrame({773869: X}, DAYS).to_csv())) == {"773869": X}
    assert len(read("52,47\n" + "".join(f"{x:.0f},{x:.0f}\n" for x in X)).cells) == 25


ROWS = csv(date=ISO, x=X, y=X).partition("\n")[2]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Price,Close,High\nTicker,AB,AB\nDate,,\n" + ROWS, ["Close", "High"]),
        ("Price,Close,Close\nTicker,AB,CD\nDate,,\n" + ROWS, ["Close AB", "Close CD"]),
        (",Close,High\n,AB,AB\nDate,,\n" + ROWS, ["Close", "High"]),
        ("date,t,wind\n,°C,m/s\n" + ROWS, ["t", "wind"]),
        ("TIMESTAMP,a,b\nTS,m3/s,W/m2\n,Avg,Avg\n" + ROWS, ["a", "b"]),
        *(
            ("date,x,y\n" + ROWS + footer, ["x", "y"])
            for footer in (
                "\nRiders in hundreds. Jan 11 ? Dec 18\n\n",
                "Source: the harbour office\n",
                ",,\nSource: the harbour office,,\n(c) 2021,,\n",
                "\nRiders, in hundreds, by day\n",
                "Total,1200.5,1200.5\nAverage,50.1,50.1\n",
            )
        ),
    ],
)
def test_further_headers_and_footers_are_no_rows(read, text, names):
    table = read(text)
    assert targets(table) == dict.fromkeys(names, X) and following(table) == ["2021-03-25"]


@pytest.mark.parametrize("labels", [range(1, 25), list("abcdefghijklmnopqrstuvwx")], ids=["numbers", "words"])
@pytest.mark.parametrize("total", ["Total", "TOTAL:", "Grand total", "Summe"])
def test_a_total_is_no_observation(read, labels, total):
    assert targets(read(csv(item=labels, x=X) + f"{total},{sum(X):.2f}\n")) == {"x": X}


def test_a_last_row_that_only_resembles_a_footer_stays(read):
    assert len(read(csv(rating=["good", "average"] * 12, x=X)).cells) == 24
    assert len(read(csv(date=ISO, x=[*X[:-1], ""])).cells) == 24
    assert len(read(csv(date=ISO, x=X, note=[""] * 23 + ["max for the year"])).cells) == 24
    assert len(read(csv(by=["Ann"] * 23 + ["Max"], date=ISO, x=X)).cells) == 24
    assert len(read(csv(x=[*X, sum(X)]), time_column="none").cells) == 25


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$57.88", "$1,057.50", "-$3.00", "$-4", "($5.25)"], [57.88, 1057.5, -3, -4, -5.25]),
        (["57,88 €", "1.057,50\u00a0€", "-3 €"], [57.88, 1057.5, -3]),
        (["£5", "6", "£7.5"], [5, 6, 7.5]),
        (["¥1,200,000", "¥950", "¥1,200"], [1_200_000, 950, 1200]),
        (["₹1,20,000.50", "₹95"], [120_000.5, 95]),
        (["R$ 1.234,50", "R$ 7"], [1234.5, 7]),
        (["CHF 1'234.50", "CHF 7.00"], [1234.5, 7]),
        (["R100.40", "R 1,007.00"], [100.4, 1007]),
        (["Fr. 1'004.50", "Fr. 7,-"], [1004.5, 7]),
        (["$ -", "$ 4.50", "$ \u20132.00"], [0, 4.5, -2]),
        (["12.5 USD", "7 USD"], [12.5, 7]),
        (["3.5%", "-0.25 %", "0", "(1.5%)"], [3.5, -0.25, 0, -1.5]),
        (["4.5", "(4.5)", "(1,204.5)"], [4.5, -4.5, -1204.5]),
        (["903,100", "2,396,100", "46,100"], [903_100, 2_396_100, 46_100]),
        (["903.100", "2.396.100", "46.100"], [903_100, 2_396_100, 46_100]),
    ],
)
def test_numbers_as_they_are_written(read, cells, expected):
    assert targets(read(csv(date=ISO[: len(cells)], x=cells))) == {"x": expected}


def test_another_column_settles_the_mark(read):
    assert targets(read(csv(date=ISO[:2], x=["1,002", "998"], y=["1.25", "2"])))["x"] == [1002, 998]


@pytest.mark.parametrize(
    "spelling",
    [
        {"date": "%Y-%m-%d", "hour": "{}"},
        {"Datum": "%d.%m.%Y", "Stunde": "{}"},
        {"Date": "%m/%d/%Y", "Hour Ending": "{}"},
        {"date": "%Y-%m-%d", "time": "{:02}:00"},
        {"date": "%Y-%m-%d {:02}:00:00"},
        {"date": "%Y%m%d{:02}"},
        {"year": "%Y", "month": "%-m", "day": "%-d", "hour": "{}"},
    ],
)
def test_hours_from_1_to_24(read, spelling):
    hours = [(day, hour) for day in DAYS[20:] for hour in range(1, 25)]
    cells = {
        name: [day.strftime(form.format(hour)) for day, hour in hours] for name, form in spelling.items()
    }
    table = read(csv(newest_first=True, **cells, x=X * 4))
    expected = pd.date_range("2021-03-21 01:00", periods=96, freq="h").to_numpy("M8[us]")
    assert targets(table) == {"x": X * 4} and np.array_equal(table.times.clock.astype("M8[us]"), expected)


@pytest.mark.parametrize("flags", [{}, {"time_column": "Jahr,Quartal"}])
def test_quarters_in_another_language(read, flags):
    table = read(csv(";", Jahr=np.repeat(range(2010, 2016), 4), Quartal=[1, 2, 3, 4] * 6, x=X), **flags)
    assert following(table, 2) == ["2016-Q1", "2016-Q2"] and targets(table) == {"x": X}


@needs_pandas_3
def test_dates_up_to_9999(read):
    assert following(read("date,x\n9999-12-29,1\n9999-12-30,2\n"), 2) == ["9999-12-31", "10000-01-01"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SENSORS, "line 1: '773869,767541' may name the columns.*--header or --noheader"),
        ("51,52\n" + "".join(f"{x},{x}\n" for x in X), "line 1: '51,52' may name the columns"),
        (csv(item=[*"abcdefghijklmnopqrstuvwx", "Yhteensä"], x=[*X, sum(X)]), "line 26: 'x' is the sum"),
        (csv(x=[*X, sum(X)]), "line 26: 'x' is the sum of the rows above it.*--time_column=none"),
        (csv(item=[*"abcdefghijk", "Subtotal", *"mnopqrstuvwx"], x=X), "line 13: 'Subtotal'"),
        (
            csv(when=HOURLY + np.round(X) * 9, x=X, newest_first=True),
            "'when' may hold the times.*--time_column",
        ),
        (csv(sec=np.arange(24) / 2, x=X, newest_first=True), "'sec' may hold the times"),
        ("773869,64\n" + "".join(f"{x:.0f},{x:.0f}\n" for x in X), "may name the columns"),
        ("400.5,410.5\n" + "".join(f"{x},{x}\n" for x in X), "may name the columns"),
        (csv(date=ISO, x=X, y=[f"XAF {x}" for x in X]), "'y' is 'XAF 50.0', in a unit"),
        (csv(date=ISO, x=X, y=[f"{x:.0f}°C" for x in X]), "'y' is '50°C', in a unit"),
        (csv(date=ISO[:2], x=["648", "1.529"], y=[9, 7]), "no cell shows whether '1.529'"),
        (csv(date=ISO[:2], x=["1.004 €", "1.529 €"]), "no cell shows whether '1.004'"),
        (csv(x=X, when=[f"FY{year}" for year in YEARS], newest_first=True), "'when' may hold the times"),
        (csv(when=43_800 + np.cumsum([30, 31, 28] * 8), x=X, newest_first=True), "'when' may hold"),
        (csv(when=HOURLY[[1, 0, *range(2, 24)]], x=X, newest_first=True), "'when' may hold the times"),
        (csv(when=43_800 + np.cumsum([1, 3, 1] * 7 + [5, 1, 1]), x=X, newest_first=True), "'when' may hold"),
        (csv(visit=np.argsort(X), x=X), "'visit' may hold the times"),
        (csv(games=range(1896, 1992, 4), time=sorted(X)[::-1]), "'games', 'time' may hold the times"),
        (csv(x=[-9, *X, sum(X) - 9, 50]), "line 27: 'x' is the sum"),
        (csv(store=np.repeat([1, 2], 12), week=[*range(12)] * 2, x=X), "'store' changes.*--id_column"),
        ("1,2\n" + "".join(f"{x:.0f},{x:.0f}\n" for x in X), "may name the columns"),
        (csv(n=range(24), x=X, newest_first=True), "'n' may hold the times"),
        (csv(id=range(24), x=X, newest_first=True), "'id' may hold the times"),
        (csv(step=range(24), time=range(0, 48, 2), x=X), "'step', 'time' may hold the times"),
        (
            csv(date=DAYS.strftime("%y-%m-%d"), x=X),
            "day and the year are ambiguous.*--date_format='%y-%m-%d'",
        ),
        (csv(date=DAYS.strftime("%d-%m-%y"), x=X), "day and the year are ambiguous"),
        (csv(date=ISO[:3], x=["$1", "$2", "€3"]), "line 4: 'x' is '€3', in another unit"),
        (csv(date=ISO[:3], x=["3.5%", "0.035", "4%"]), "line 3: 'x' is '0.035', in another unit"),
        (csv(date=ISO[:3], x=["$1,200", "$950", "$1"]), "line 2: .* the comma may mark thousands"),
        (csv(date=ISO[:3], x=X[:3], y=["1.2M", "3.4K", "5.5M"]), "line 2: 'y' is '1.2M', in a unit"),
        (csv(shop=["a", "b"] * 12, date=np.repeat(ISO[:12], 2), x=X), "line 3: .* repeated .* --id_column"),
        (csv(shop=["a", "b"] * 12, t=np.repeat(range(12), 2), x=X), "line 3: .* repeated .* --id_column"),
        (csv(shop=np.repeat(["a", "b"], 12), x=X), "line 14: 'shop' changes.*--id_column=shop"),
        (csv(id=[1, 2] * 12, x=X), "line 3: 'id' changes.*--id_column=id"),
        (csv(patient_id=np.repeat([7, 9], 12), date=ISO, x=X), "line 14: .*--id_column=patient_id"),
        ("date,x,y\n" + ROWS.replace("\n", "\nSource: us\n", 1), "line 3"),
    ],
)
def test_a_doubt_is_an_error(read, text, message):
    with pytest.raises(UsageError, match=message):
        targets(read(text))


def test_the_schema_is_given_in_one_line(read, caplog):
    caplog.set_level("INFO")
    read(csv(";", shop=["a", "b"] * 12, day=np.repeat(ISO[:12], 2), x=["1,5"] * 24), id_column="shop")
    assert caplog.messages[-1].endswith(
        "a table with semicolons: 2 series by 'shop'; times in 'day' as %Y-%m-%d, 1 day apart; "
        "decimal mark ','."
    )


def long_format(**times_by_id):
    parts = (pd.DataFrame({"id": key, "date": times, "x": 1.0}) for key, times in times_by_id.items())
    return pd.concat(parts, ignore_index=True).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "frequencies",
    [("D", "D"), ("W-MON", "W-THU"), ("MS", "ME"), ("YE-DEC", "YE-JUN"), ("B", "B"), ("h", "h")],
    ids=str,
)
def test_each_series_goes_on_from_its_own_last_time(frequencies):
    times = {
        key: pd.date_range(start, periods=count, freq=frequency)
        for key, start, count, frequency in zip(
            ("s9", "s10"), ("2001", "2003-05-07"), (33, 12), frequencies, strict=True
        )
    }
    table = read_table(
        long_format(**{key: each[:-3].delete(4) for key, each in times.items()}), id_column="id"
    )
    assert table.ids == [("s9",), ("s10",)]
    for first, stop, each in zip(table.starts[:-1], table.starts[1:], times.values(), strict=True):
        assert table.positions[first:stop].tolist() == [*range(4), *range(5, len(each) - 3)]
        assert pd.to_datetime(table.timeline(stop - 1).format(np.arange(1, 4))).tolist() == each[-3:].tolist()


def test_the_steps_are_those_that_all_series_lie_on():
    table = read_table(long_format(a=pd.bdate_range("2021-03-01", periods=40), b=DAYS), id_column="id")
    assert str(table.schema.unit) == "1 day" and table.positions[4:6].tolist() == [4, 7]


@pytest.mark.parametrize("other", ["h", "W", "MS"])
def test_series_of_different_steps_are_refused(other):
    with pytest.raises(UsageError, match=r"series '[ab]' has other steps than"):
        read_table(long_format(a=DAYS, b=pd.date_range("2021-03-01", periods=9, freq=other)), id_column="id")


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({"month": [*range(1, 13)] * 2, "x": X, "price": [2] * 9 + [3] * 15}, ["month", "x", "price"]),
        ({"day": np.repeat([1, 2], 12), "hour": [*range(12)] * 2, "x": X}, ["day", "hour", "x"]),
        ({"step": range(24), "x": range(1500, 1620, 5)}, ["x"]),
        ({"day": range(24), "x": range(30_000, 32_400, 100)}, ["x"]),
        ({"x": 40_000 + np.cumsum(X).round(), "y": X}, ["x", "y"]),
        ({"Lap": range(24), "Time (s)": sorted(X)[::-1]}, ["Time (s)"]),
        ({"x": 2 ** np.arange(24)}, ["x"]),
        ({"date": ISO, "x": X, "version": [f"v1.{n // 2}" for n in range(24)]}, ["x"]),
    ],
)
def test_plain_tables_raise_no_doubt(read, columns, names):
    found = targets(read(csv(**columns)))
    assert found == {name: list(columns[name]) for name in names}


def test_a_series_as_pandas_saves_it(read):
    assert targets(read(pd.Series(X).to_csv())) == {"0": X}


@pytest.mark.parametrize(("text", "rows"), [(pd.Series(X).to_csv(), 25), (csv(**{"0": X, "1": X}), 24)])
def test_a_run_of_format_1_reads_a_first_row_of_numbers_as_it_did(read, text, rows):
    assert len(read(text, usual=Schema(["0", "1"])).cells) == rows
