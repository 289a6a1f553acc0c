"""Files that a run meets after its training file: what is scored, and what is refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqjax.data.io.hashes import file_hashes
from seqjax.errors import UsageError
from seqjax.tasks import forecaster
from seqjax.tasks.forecaster.data import read_data
from seqjax.training.run_directory import RunDirectory
from tests.sequences import forecasting, series
from tests.texts import write

TABLE, COLUMNS = series(260), ["wave", "drift"]
MONTHLY = TABLE.assign(date=pd.date_range("2020-01-01", periods=260, freq="MS"))
FORMAT_1 = Path(__file__).parents[2] / "formats/1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It trains on 180 rows and validates on 20."""
    folder = tmp_path_factory.mktemp("later")
    forecaster.train(forecasting(train=save(TABLE[:200], folder / "a.csv"), steps=1), folder / "run")
    return folder / "run"


def save(table, path="b.csv"):
    return str(write(Path(path), table.to_csv(index=False)))


def mae_from(model, table, first, columns=slice(None)):
    """By a loop over `predict`."""
    values, horizon = table[model.preprocessor.targets].to_numpy(), model.config.horizon
    origins = range(first, len(values) - horizon + 1)
    errors = [model.predict(values[:at]).values - values[at : at + horizon] for at in origins]
    return pytest.approx(np.abs(errors)[..., columns].mean(), rel=1e-4)


def origins(**tables_and_settings):
    """The first and the last step that start a forecast, in each held-out split."""
    given = {
        name: save(value, f"{name}.csv") if isinstance(value, pd.DataFrame) else value
        for name, value in tables_and_settings.items()
    }
    splits = read_data(forecasting(**given), RunDirectory("new"), {})[0].splits
    return {name: each.origins[[0, -1]].tolist() for name, each in splits.items() if name != "train"}


@pytest.mark.parametrize("columns", [["date", *COLUMNS], COLUMNS], ids=["times", "no times"])
@pytest.mark.parametrize("start", [0, 100, 183])
@pytest.mark.parametrize("revised", [False, True])
@pytest.mark.slow
def test_evaluate_scores_only_the_new_rows(run, start, columns, revised):
    model, table = forecaster.load(run), TABLE[start:].copy()
    table.loc[197:199, COLUMNS] += revised
    scores = model.evaluate(save(table[columns]))
    assert (scores["examples"], scores["windows"]) == (60, 56)
    assert scores["mae_original"] == mae_from(model, table, 200 - start)


def test_another_series_at_the_same_times_is_scored_whole(run):
    model, table = forecaster.load(run), series(100, seed=1)
    assert model.evaluate(save(table))["mae_original"] == mae_from(model, table, 14)
    table["wave"] = TABLE["wave"]
    assert model.evaluate(save(table))["mae_original"] == mae_from(model, table, 14, columns=1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE[:200], "has nothing to score: all its 200 rows repeat"),
        (TABLE[50:120][COLUMNS], "has nothing to score: all its 70 rows repeat"),
        (TABLE[:203], "the file has 3, and a window needs --horizon=5"),
    ],
)
def test_a_file_with_too_little_that_is_new_is_refused(run, cli, table, message):
    status, output, log = cli("evaluate", f"--workdir={run}", f"--test={save(table)}")
    assert (status, output) == (2, "") and message in log


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ar", "ses"])
def test_an_updated_test_file_scores_as_its_new_rows_do(model):
    train = save(TABLE[:200], "a.csv")
    results = [
        forecaster.train(forecaster.Config(train=train, test=save(TABLE[start:]), model=model), str(start))
        for start in (200, 195, 0)
    ]
    assert results[0] == results[1] == results[2]
    assert results[0]["test"].items() < forecaster.load("0").evaluate("b.csv").items()


@pytest.mark.parametrize("table", [TABLE, TABLE[COLUMNS]], ids=["times", "no times"])
@pytest.mark.slow
def test_each_file_starts_after_what_came_before(table):
    expected = {"valid": [150, 195], "test": [200, 255]}
    assert origins(train=table[:150], valid=table[:200], test=table) == expected
    assert origins(train=table, split=(150, 0), valid=table[:200], test=table) == expected
    assert origins(train=table, valid=table) == {"valid": [234, 255]}
    with pytest.raises(UsageError, match=r"the valid split, from .*valid\.csv, has nothing to score"):
        origins(train=table, valid=table[200:])
    with pytest.raises(UsageError, match=r"the test split, from .*train\.csv, has nothing to score"):
        origins(train=table, split=(150, 0, 50), valid=table)


@pytest.mark.slow
def test_the_rows_of_the_run_that_it_starts_from_are_history_too(run):
    start = {"init_from": str(run), "train": TABLE}
    assert origins(**start, split=(100, 90, 70)) == {"valid": [180, 185], "test": [200, 255]}
    with pytest.raises(UsageError, match=r"the valid split, .* has nothing to score"):
        origins(**start, split=(100, 50))

    source = shutil.copytree(run, "source")
    config = forecasting(train=save(series(100, seed=1), "a.csv"), init_from=source, steps=1)
    result = forecaster.train(config, "next")
    shutil.rmtree(source)
    Path("next/result.json").unlink()
    assert forecaster.train(config, "next") == result
    assert forecaster.load("next").evaluate(save(TABLE))["windows"] == 56


@pytest.mark.parametrize(
    "command",
    [
        "predict --workdir={run} --input=b.csv",
        "evaluate --workdir={run} --test=b.csv",
        "train_forecaster --train=a.csv --valid=b.csv",
        "train_forecaster --train=a.csv --test=b.csv --model=ses",
        "train_forecaster --train=b.csv --init_from={run}",
    ],
)
def test_another_unit_is_refused(run, cli, command):
    save(TABLE, "a.csv"), save(MONTHLY)
    status, _, log = cli(*command.format(run=run).split())
    assert status == 2 and "b.csv has steps of 1 month, and" in log and "trained on steps of 1 day." in log


def test_years_are_a_unit_though_they_are_numbers(run):
    with pytest.raises(UsageError, match="has steps of 12 months"):
        forecaster.load(run).predict_file(save(TABLE[COLUMNS].assign(year=range(1700, 1960))))


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_unix_times_are_compared_with_dates(run, unit):
    def stamped(frequency, unit=unit):
        times = pd.date_range("2030-01-01", periods=260, freq=frequency).as_unit(unit).asi8
        return save(TABLE[COLUMNS].assign(timestamp=times), f"{frequency}{unit}.csv")

    forecaster.train(forecasting(train=stamped("D"), model="ses"), "unix")
    on_dates, on_unix = forecaster.load(run), forecaster.load("unix")
    for model in (on_dates, on_unix):
        expected = model.predict(TABLE[COLUMNS]).values
        for same in (stamped("D"), stamped("D", "us"), save(TABLE)):
            np.testing.assert_allclose(model.predict_file(same).values, expected, rtol=1e-5)
        for other in (stamped("h"), stamped("B", "s"), stamped("MS"), save(MONTHLY)):
            with pytest.raises(UsageError, match="has steps of"):
                model.predict_file(other)
    assert on_dates.predict_file(save(TABLE[COLUMNS].assign(step=range(260)))).times[0] == "260"


def market(rows):
    hours = pd.date_range("2021-03-01 09:00", periods=rows, freq="bh")
    return series(rows).assign(date=hours)


def test_a_run_remembers_its_opening_hours():
    forecaster.train(forecasting(train=save(market(200), "a.csv"), model="ar"), "run")
    found = forecaster.load("run").predict_file(save(market(240)[-16:]))
    assert found.times == market(245)["date"][240:].astype(str).tolist() and found.draw()


@pytest.fixture
def old():
    """A run of format 1 on 40 and 20 rows, and its table with 40 more."""
    shutil.copytree(FORMAT_1 / "ar", "old")
    table = pd.read_csv(shutil.copy(FORMAT_1 / "series.csv", "series.csv"))
    return forecaster.load("old"), pd.concat([table, series(100, seed=1)[60:]])


@pytest.mark.parametrize("original", ["kept", "grown", "gone"])
@pytest.mark.slow
def test_a_run_of_format_1_finds_its_rows(old, original):
    model, table = old
    if original != "kept":
        save(table, "series.csv") if original == "grown" else Path("series.csv").unlink()
    start = 0 if original == "gone" else 30
    assert model.evaluate(save(table[start:]))["mae_original"] == mae_from(model, table, 60)
    assert model.evaluate(save(series(60, seed=2)))["windows"] == 55


def test_a_run_of_format_1_knows_its_unit_and_goes_on_by_the_pattern(old):
    with pytest.raises(UsageError, match="has steps of 1 month"):
        old[0].predict_file(save(MONTHLY))
    facts = json.loads(Path("old/columns.json").read_text())
    Path("old/columns.json").write_text(json.dumps(facts | {"unit": "01:00:00"}))
    found = forecaster.load("old").predict_file(save(market(120)))
    assert found.times == ["2021-03-22 09:00:00", "2021-03-22 10:00:00"]


def test_a_run_of_format_1_keeps_its_steps_and_its_split(old):
    hours = pd.date_range("2021-03-01", periods=240, freq="h")
    table = series(180).assign(date=hours[hours.hour >= 6])
    config = forecaster.Config(train=save(table[:144], "a.csv"), valid=save(table), model="ar")
    found = [read_data(config, RunDirectory(name), {}) for name in ("old", "new")]
    assert [
        (len(data.splits["train"].answers), data.facts["examples"]["valid"], chosen.season)
        for data, chosen in found
    ] == [
        (8 * 24 - 6, 180, 24),
        (144, 36, 18),
    ]


def test_a_run_of_format_1_that_forecast_its_years_predicts_but_does_not_resume(old, cli):
    """Its files are those of a release that took `Jahr` for a series."""
    save(
        old[1][:75]
        .drop(columns=["date", "kind"])
        .assign(drift=range(2020, 1945, -1))
        .rename(columns={"drift": "Jahr"}),
        "series.csv",
    )
    facts, record = (json.loads(Path(f"old/{name}.json").read_text()) for name in ("columns", "run"))
    facts |= {"targets": ["wave", "Jahr"], "times": {"time_column": None, "date_format": None}, "unit": "1"}
    Path("old/columns.json").write_text(json.dumps(facts))
    found = forecaster.load("old").predict_file("series.csv")
    assert (found.columns, found.times) == (["wave", "Jahr"], ["76", "77"])
    record["settings"]["train"] = [path := str(Path("series.csv").absolute())]
    Path("old/run.json").write_text(json.dumps(record | {"data_files": file_hashes([path])}))
    status, _, log = cli("train_forecaster", "--flagfile=old/flags.cfg", "--workdir=old")
    assert status == 2 and "was misread" in log


def test_dates_are_not_later_than_step_numbers():
    numbered = TABLE[COLUMNS].assign(step=range(260))
    forecaster.train(forecasting(train=save(numbered[:200], "a.csv"), model="ar"), "run")
    assert forecaster.load("run").evaluate(save(TABLE))["examples"] == 60


def test_a_run_of_format_1_whose_steps_were_rounded_does_not_resume(old, cli):
    save(old[1][:75].assign(date=pd.date_range("2021-03-01", periods=75, freq="2500us")), "series.csv")
    facts = json.loads(Path("old/columns.json").read_text())
    Path("old/columns.json").write_text(json.dumps(facts | {"unit": "0 days 00:00:00.002000"}))
    status, _, log = cli(
        "train_forecaster", "--flagfile=old/flags.cfg", "--train=series.csv", "--workdir=old"
    )
    assert status == 2 and "rounded its steps of 00:00:00.002500 to 00:00:00.002000" in log
