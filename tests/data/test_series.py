import numpy as np
import pandas as pd
import pytest

from seqjax.data.series.schema import Schema
from seqjax.data.series.season import by_calendar
from seqjax.errors import UsageError
from tests.sequences import read_table
from tests.texts import write

VALUES = [round(1.125 * index + 0.5, 3) for index in range(40)]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        return read_table(write(tmp_path / "a.csv", text), **options)

    return read


def table(times, values=VALUES, between=",", header=("when", "x")):
    rows = [header, *zip(times, values, strict=False)] if header else zip(times, values, strict=False)
    return "".join(
        between.join(f'"{c}"' if between in str(c) else str(c) for c in row) + "\n" for row in rows
    )


@pytest.mark.parametrize(
    ("start", "step", "spelling", "season"),
    [
        ("2020-02-01", "D", "%Y-%m-%d", 7),
        ("2020-02-01", "D", "%d/%m/%Y", 7),
        ("2020-02-01", "D", "%m/%d/%y", 7),
        ("2020-02-01", "D", "%d.%m.%Y", 7),
        ("2020-05-01", "D", "%B %d, %Y", 7),
        ("2020-02-01", "D", "%d-%b-%y", 7),
        ("2020-02-01", "D", "%Y%m%d", 7),
        ("2020-02-03", "B", "%Y-%m-%d", 5),
        ("2020-02-02", "W", "%Y/%m/%d", 52),
        ("2020-02-01", "h", "%Y-%m-%d %H:%M:%S", 24),
        ("2020-02-20", "h", "%m/%d/%Y %I:%M %p", 24),
        ("2020-02-01", "15min", "%Y-%m-%dT%H:%M:%SZ", 96),
        ("1949-01-01", "MS", "%Y-%m", 12),
        ("1949-01-01", "MS", "%Y%m", 12),
        ("1967-01-01", "MS", "%b-%y", 12),
        ("1949-01-01", "MS", "%B %Y", 12),
        ("2020-01-31", "ME", "%Y-%m-%d", 12),
        ("2001-01-01", "QS", "%Y-%m-%d", 4),
        ("1950-01-01", "YS", "%Y", None),
        ("2010-01-01", "MS", "%m.%Y", 12),
        ("2010-01-01", "MS", "%Y.%m", 12),
        ("2021-01-08", "h", "%Y%m%d%H", 24),
        ("2020-10-05", "W-MON", "%G-W%V", 52),
        ("2021-01-01", "D", "%y-%m-%d", 7),
        ("2021-01-01", "D", "%d-%m-%y", 7),
        ("2021-01-01", "h", "%Y-%m-%d %H:%M:%S UTC", 24),
    ],
)
def test_times_are_continued_as_they_are_spelled(read, caplog, start, step, spelling, season):
    times = pd.date_range(start, periods=43, freq=step).strftime(spelling).tolist()
    series = read(table(times[:40], header=("date", "x")))
    assert series.numbers(["x"])[:, 0].tolist() == VALUES and by_calendar(series.schema) == season
    spelled = [text.replace("+00:00", "Z") for text in series.timeline(-1).format(np.arange(1, 4))]
    assert spelled == times[40:] and not [
        record for record in caplog.records if record.levelname == "WARNING"
    ]


def test_quarters(read):
    series = read(table(f"{year}-Q{quarter}" for year in range(2000, 2010) for quarter in (1, 2, 3, 4)))
    assert series.timeline(-1).format(np.array([1, 2])) == ["2010-Q1", "2010-Q2"]


@pytest.mark.parametrize("step", ["h", "D"])
def test_a_change_of_the_clocks_is_no_gap(read, step):
    times = [
        time.isoformat() for time in pd.date_range("2021-03-27", periods=41, freq=step, tz="Europe/Paris")
    ]
    series = read(table(times))
    assert (
        series.positions.tolist() == list(range(40))
        and series.timeline(-1).format(np.array([1])) == times[40:]
    )


DAYS = pd.date_range("2020-01-01", periods=40).strftime("%Y-%m-%d").tolist()


@pytest.mark.parametrize(
    "text",
    [
        table(DAYS[::-1], VALUES[::-1]),
        table(DAYS, [str(value).replace(".", ",") for value in VALUES], ";"),
        table(DAYS, [str(value).replace(".", ",") for value in VALUES]),
        "\ufeffSales, 2020\n\n" + table(DAYS, between="\t").replace("\n", "\r\n") + "\t\r\n\r\n",
        table(DAYS, header=None),
        table(DAYS, header=("", "x")),
        table(range(40), header=("", "x")),
        pd.DataFrame({"date": DAYS, "x": VALUES}).to_csv(),
        pd.DataFrame({"year": range(1950, 1990), "x": VALUES})[::-1].to_csv(),
        table([day.replace("-", "") for day in DAYS[::-1]], VALUES[::-1], header=("MESS_DATUM", "x")),
        "Date,Time,x\n" + "".join(f"{DAYS[i // 2]},{i % 2 * 12}:00,{VALUES[i]}\n" for i in range(39, -1, -1)),
        "year,month,x\n" + "".join(f"{2001 + i // 12},{i % 12 + 1},{VALUES[i]}\n" for i in range(39, -1, -1)),
        "Date;Time;x\n"
        + "".join(
            f"{DAYS[i // 2]};{i % 2 * 12}:00;{VALUES[i]}\n" + ";;\n" * (i == 5) for i in range(40)
        ).replace(".", ","),
        "".join(f"{DAYS[i // 2]},{i % 2 * 12}:00,{VALUES[i]}\n" for i in range(40)),
        pd.DataFrame({"Unnamed: 0": range(40), "time": DAYS, "x": VALUES}).to_csv(),
        pd.DataFrame({"Unnamed: 0": DAYS, "x": VALUES})[::-1].reset_index(drop=True).to_csv(),
        "x\n" + "\n".join(map(str, VALUES)),
        "\n".join(map(str, VALUES)),
    ],
)
def test_a_file_as_people_save_it(read, text):
    series = read(text)
    assert series.numbers(list(series.cells)).tolist() == [[value] for value in VALUES]


@pytest.mark.parametrize(
    ("step", "columns", "following"),
    [
        ("MS", {"year": "%Y", "month": "%-m"}, "2022-05"),
        ("MS", {"Year": "%Y", "Month": "%B"}, "2022-May"),
        ("QS", {"year": "%Y", "quarter": "{quarter}"}, "2029-Q1"),
        ("QS", {"Quarter": "Q{quarter}", "Year": "%Y"}, "2029-Q1"),
        ("W-MON", {"year": "%G", "week": "%-V"}, "2019-W42"),
        ("D", {"year": "%Y", "doy": "%-j"}, "2019 day 041"),
        (
            "30min",
            {"year": "%Y", "month": "%m", "day": "%d", "hour": "%-H", "minute": "%-M"},
            "2019-01-01 20:00",
        ),
        ("h", {"date": "%Y-%m-%d", "hour": "%-H"}, "2019-01-02 16"),
    ],
)
def test_a_time_in_several_columns(read, step, columns, following):
    times = pd.date_range("2019-01-01", periods=40, freq=step)
    cells = {
        name: [t.strftime(form.format(quarter=t.quarter)) for t in times] for name, form in columns.items()
    }
    series = read(pd.DataFrame(cells | {"x": VALUES})[::-1].to_csv(index=False))
    assert series.numbers(list(series.cells)).tolist() == [[value] for value in VALUES]
    assert series.timeline(-1).format(np.array([1])) == [following]


def test_a_month_that_holds_its_year_is_the_time(read):
    months = pd.date_range("2019-01-01", periods=40, freq="MS")
    text = pd.DataFrame({"year": months.year, "month": months.strftime("%Y-%m"), "x": VALUES}).to_csv()
    assert read(text).schema.time_column == "month"


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%d/%m/%Y %H:%M"])
def test_a_date_format_may_leave_out_a_column_of_clock_times(read, date_format):
    times = pd.date_range("2021-03-01", periods=40, freq="h").strftime("%d/%m/%Y,%H:%M")
    series = read("Date,Time,x\n" + "".join(f"{time},1\n" for time in times), date_format=date_format)
    assert series.timeline(-1).format(np.array([1])) == ["02/03/2021 16:00"]


def test_a_measurement_with_the_name_of_a_time_is_a_series(read):
    shuffled = np.random.default_rng(0).permutation(40)
    assert (
        read(pd.DataFrame({"step": range(40), "T": shuffled}).to_csv(index=False)).schema.time_column
        == "step"
    )
    assert read(table(shuffled**2, header=("time", "x"))).schema.time_column is None
    assert read(table(shuffled, header=("step", "x"))).schema.time_column == "step"


@pytest.mark.parametrize("rows", [1, 10])
def test_a_short_file_takes_its_step_from_the_one_that_it_continues(read, rows):
    days = pd.bdate_range("2021-03-01", periods=40 + rows).strftime("%Y-%m-%d")
    earlier = read(table(days[:40]))
    later = read(table(days[40:]), usual=earlier.schema)
    assert later.schema.unit == earlier.schema.unit and later.positions.tolist() == list(range(rows))


def test_an_offset_of_whole_hours(read):
    series = read(table(f"2021-01-01 {hour:02}:00:00+02" for hour in range(7)))
    assert series.timeline(-1).format(np.array([1])) == ["2021-01-01 07:00:00+02:00"]


def test_a_date_format_finds_its_column(read):
    text = table(pd.to_datetime(DAYS[::-1]).strftime("%Y年%m月%d日"), VALUES[::-1])
    assert read(text, date_format="%Y年%m月%d日").numbers(["x"])[:, 0].tolist() == VALUES
    with pytest.raises(UsageError, match=r"'when'.* may hold the times.*--date_format"):
        read(text)


def test_times_that_are_none(read):
    assert read(table(DAYS[:5] + DAYS[4:]), time_column="none").positions.tolist() == list(range(40))
    assert list(read(table([9.5, 3.25, 7.5, 1.5], header=("index", "x"))).cells) == ["index", "x"]


THOUSANDS = table(DAYS, ["998", "1.001", "1.247"], ";")


@pytest.mark.parametrize(
    ("text", "options"),
    [(THOUSANDS, {"usual": Schema(decimal=",")}), (THOUSANDS.replace("998", "998,0"), {})],
)
def test_points_between_thousands(read, text, options):
    assert read(text, **options).numbers(["x"])[:, 0].tolist() == [998, 1001, 1247]


def test_gaps_are_reported_and_count_as_missing(read, caplog):
    series = read(table(DAYS[:3] + DAYS[5:], [1, "NA", "", 4, 5, 6]))
    np.testing.assert_array_equal(series.numbers(["x"])[:, 0], [1, np.nan, np.nan, 4, 5, 6])
    assert series.positions.tolist() == [0, 1, 2, 5, 6, 7]
    assert "Steps with no row: 2, the first at 2020-01-04" in caplog.text


@pytest.mark.parametrize("text", ["x\n1\n\n3\n4\n\n", "x,y\n1,1\n,\n3,3\n4,4\n,\n"])
def test_without_times_an_empty_row_is_a_missing_step(read, text):
    np.testing.assert_array_equal(read(text).numbers(["x"])[:, 0], [1, np.nan, 3, 4])


def test_uneven_times_count_a_step_a_row(read, caplog):
    assert read(table([0, 1, 1.4, 3, 9.5], header=("t", "x"))).positions.tolist() == list(range(5))
    assert "not evenly spaced" in caplog.text


AMBIGUOUS = table(f"01/{month:02}/{year}" for year in (2020, 2021) for month in range(1, 13))


def test_a_date_format_settles_the_order(read):
    assert read(AMBIGUOUS, date_format="%d/%m/%Y").timeline(-1).format(np.array([1])) == ["01/01/2022"]
    assert by_calendar(read(AMBIGUOUS, usual=Schema(date_format="%d/%m/%Y")).schema) == 12


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (AMBIGUOUS, {}, "line 3: in '01/02/2020' the day and the month are ambiguous.*--date_format"),
        (table(DAYS[:5] + DAYS[4:]), {}, "line 7: the time stamp '2020-01-05' is repeated from line 6"),
        (table([*DAYS[:5], "2020-02-30", *DAYS[6:]]), {}, "line 7: '2020-02-30' is not a time of the form"),
        (table([*DAYS[:5], "", *DAYS[6:]]), {}, "line 7: the row has no time"),
        (table(DAYS), {"time_column": "day"}, "no column 'day'; its columns are 'when', 'x'"),
        (table(DAYS), {"date_format": "%Q"}, "--date_format=%Q"),
        ("x\n1,5\n2,5\n3,5\n", {}, "one column with decimal commas"),
        (table(DAYS, ["5.123", "6.250"]), {"usual": Schema(decimal=",")}, "whether '5.123' has thousands"),
        (
            table(DAYS, ["5,123", "6,250"], ";"),
            {"usual": Schema(decimal=".")},
            "whether '5,123' has thousands",
        ),
        (THOUSANDS, {}, "whether '1.001' has thousands"),
        ("year,land,x\n2001,A,1\n2002,A,2\n2001,B,3\n", {}, "line 4: the time stamp '2001' is repeated"),
        (table(DAYS), {"date_format": "%d/%m/%Y"}, "no column of times like"),
        ("date,x\n", {}, "has no rows"),
    ],
)
def test_a_fault_is_named(read, text, options, message):
    with pytest.raises(UsageError, match=message):
        read(text, **options)


@pytest.mark.parametrize(
    "text",
    [
        table(DAYS),
        table(DAYS, header=None) + "\n\n",
        "\ufeffSales\r\n\r\n" + table(DAYS, between=" ; ").replace("\n", "\r\n"),
        table(DAYS).replace("2020-", '"2020-').replace(",", '",').replace('when"', "when"),
        table(DAYS[:9]) + table(DAYS[9:]),
        table(DAYS).replace("\n", "\n\n", 5) + "\nA note\n",
        table(DAYS, [f"{value}\u00a0€\u00a0" for value in VALUES]),
        "x\n1\n\n3\n",
        "x,y\n1,1\n\n,\n3,3\n",
    ],
)
def test_a_large_table_is_read_as_a_small_one_is(read, monkeypatch, text):
    by_line = read(text)
    monkeypatch.setattr("seqjax.data.io.bulk.MIN_BYTES", 0)
    pd.testing.assert_frame_equal(read(text).cells, by_line.cells)


def test_a_plain_large_table_is_not_read_by_line(read, monkeypatch):
    monkeypatch.setattr("seqjax.data.io.tables.Table.frames", None)
    times = pd.date_range("2021-03-01", periods=60_000, freq="min")
    series = read(table(times.strftime("%d.%m.%Y %H:%M"), [f"{n},5" for n in range(60_000)], ";"))
    assert np.array_equal(series.times.clock.astype("M8[us]"), times)
    assert np.array_equal(series.numbers(["x"])[:, 0], np.arange(60_000) + 0.5)
