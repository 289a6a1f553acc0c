"""Series that are given from Python, against the same series in a file."""

import copy
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from seqjax.errors import UsageError
from seqjax.tasks import forecaster
from seqjax.tasks.forecaster.data import read_data
from seqjax.training.run_directory import RunDirectory
from tests.marks import slow_but
from tests.sequences import forecasting, series

TABLE, COLUMNS = series(160), ["wave", "drift"]
TABLE.loc[[20, 90], "wave"] = np.nan
DATED = TABLE.assign(date=pd.to_datetime(TABLE["date"]))
INDEXED, VALUES = DATED.set_index("date"), TABLE[COLUMNS].to_numpy()
LONG = DATED.melt("date", var_name="shop", value_name="y")
AR = {"model": "ar", "order": 7}

# The data, and the table that its file holds.
FORMS = {
    "text dates": (TABLE, TABLE),
    "dates": (DATED, TABLE),
    "newest first": (DATED[::-1], TABLE),
    "DatetimeIndex": (INDEXED, TABLE),
    "unnamed index": (INDEXED.rename_axis(None), TABLE),
    "index of date objects": (INDEXED.set_axis(INDEXED.index.date), TABLE),
    "PeriodIndex": (INDEXED.to_period(), TABLE),
    "nullable": (DATED.convert_dtypes(), TABLE),
    "Series": (INDEXED["wave"], TABLE[["date", "wave"]]),
    "dict of lists": (TABLE.to_dict("list"), TABLE),
    "dict of Series": (dict(INDEXED.items()), TABLE),
    "records": (TABLE.to_dict("records"), TABLE),
    "Arrow": (pa.Table.from_pandas(DATED), TABLE),
    "array": (VALUES, pd.DataFrame(VALUES)),
    "masked": (np.ma.masked_equal(np.nan_to_num(VALUES), 0), pd.DataFrame(VALUES)),
    "JAX": (jnp.asarray(VALUES), pd.DataFrame(VALUES)),
    "rows": (VALUES.tolist(), pd.DataFrame(VALUES)),
    "vector": (VALUES[:, 0], pd.DataFrame(VALUES[:, 0])),
    "list with None": ([None if np.isnan(x) else x for x in VALUES[:, 0]], pd.DataFrame(VALUES[:, 0])),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    forecaster.train(forecasting(**AR), run := tmp_path_factory.mktemp("run"), data={"train": INDEXED[:100]})
    return forecaster.load(run)


def save(table, path="a.csv"):
    table.to_csv(path, index=False, header=not isinstance(table.columns, pd.RangeIndex))
    return path


def read(data, **settings):
    """What decides a run: its data's identity, the rows that it has seen, its windows and its defaults."""
    prepared, config = read_data(forecaster.Config(**settings), RunDirectory("new"), data)
    hashes = {name: source.sha256 for name, source in prepared.sources.items()}
    origins = {name: split.origins.tolist() for name, split in prepared.splits.items()}
    seen = {name: each.tobytes() for name, each in np.load(stored(prepared.files["seen_rows.npz"])).items()}
    return hashes, origins, seen, config.window, config.season


def stored(content):
    Path("seen.npz").write_bytes(content)
    return "seen.npz"


@pytest.mark.parametrize("form", slow_but(FORMS, "unnamed index", "dict of lists", "vector"))
def test_every_form_is_read_as_its_file_is(form):
    data, table = FORMS[form]
    before = copy.deepcopy(data)
    assert read({"train": data}) == read({}, train=save(table))
    assert repr(data) == repr(before)


@pytest.mark.parametrize("table", [LONG, LONG.set_index(["shop", "date"])], ids=["columns", "MultiIndex"])
def test_many_series(table):
    assert read({"train": table}, id_column="shop") == read({}, train=save(LONG), id_column="shop")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frequency", "season", "following"),
    [("M", 12, "2013-05"), ("Q", 4, "2040Q1"), ("W", 52, "2003-01-20"), ("Q-MAR", 4, "2040-01-01")],
)
@pytest.mark.parametrize("in_column", [False, True])
def test_periods_go_on(frequency, season, following, in_column):
    data = TABLE[COLUMNS].set_axis(pd.period_range("2000-01-01", periods=160, freq=frequency, name="when"))
    data = data.reset_index() if in_column else data
    before = data.copy()
    forecaster.train(forecasting(**AR), "run", data={"train": data})
    model = forecaster.load("run")
    assert (model.config.season, model.predict(data).times[0]) == (season, following)
    pd.testing.assert_frame_equal(data, before)


@pytest.mark.slow
def test_splits_in_memory_mix_with_files_and_are_checked_for_repeats():
    parts = {"train": TABLE[:100], "valid": TABLE[:130], "test": TABLE}
    files = {name: save(part, f"{name}.csv") for name, part in parts.items()}
    expected = read({}, **files)
    assert expected[1]["valid"][0] == 100 and expected[1]["test"][0] == 130
    for names in (["train"], ["valid"], ["valid", "test"], parts):
        flags = {name: path for name, path in files.items() if name not in names}
        assert read({name: parts[name] for name in names}, **flags) == expected
    assert read({"train": TABLE, "valid": DATED})[1] == read({"train": TABLE})[1]
    with pytest.raises(UsageError, match="has nothing to score"):
        read({"train": VALUES, "test": VALUES[50:]})
    with pytest.raises(UsageError, match="both give a test split"):
        read({"train": VALUES[:100], "test": VALUES[100:]}, split=(60, 20, 20))


@pytest.mark.slow
def test_the_run_is_that_of_the_file_and_resumes_by_content():
    expected = forecaster.train(forecasting(train=save(TABLE), steps=5), "file")
    for name in ("memory", "memory", "file"):
        assert forecaster.train(forecasting(steps=5), name, data={"train": INDEXED}) == expected
    assert json.loads(Path("memory/run.json").read_text())["data_files"] == {}
    with pytest.raises(UsageError, match="the --train data"):
        forecaster.train(forecasting(steps=5), "memory", data={"train": INDEXED + 1})


@pytest.mark.slow
@pytest.mark.parametrize("data", [INDEXED, TABLE.to_dict("list"), TABLE[COLUMNS[::-1]], VALUES], ids=type)
def test_evaluate_and_predict_take_the_same_forms(model, data):
    scores, expected = model.evaluate(data), model.predict_file(save(TABLE))
    assert scores == model.evaluate("a.csv") and scores["examples"] == 60
    for found in (model.predict(data), model.predict_file(data)):
        np.testing.assert_allclose(found.values, expected.values, rtol=1e-12)
        assert found.times[0] == (
            "161" if np.shape(data) == (160, 2) and data is not INDEXED else "2020-06-09"
        )


@pytest.mark.slow
def test_a_run_on_an_array_takes_arrays_with_the_same_columns():
    forecaster.train(forecasting(target_columns="1", steps=2), "run", data={"train": VALUES})
    model = forecaster.load("run")
    expected = model.predict_file(save(pd.DataFrame(VALUES))).values
    assert expected.min() > 300
    for found in (model.predict(VALUES), model.predict_file(VALUES)):
        np.testing.assert_allclose(found.values, expected, rtol=1e-6)


def test_floats_have_no_decimal_comma():
    values = np.resize([998.0, 1.247, 2.125], 60)
    Path("a.csv").write_text("y\n" + "".join(f'"{x:.4f}"\n'.replace(".", ",") for x in values))
    assert read({"train": {"y": values}}) == read({}, train="a.csv")
    later = {"y": values[::-1] + 1}
    assert read({"test": later}, train="a.csv", decimal=",") == read({"train": {"y": values}, "test": later})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "the train data is empty"),
        (None, "the train data is None; expected a path, a DataFrame"),
        (3.5, "expected a path, a DataFrame"),
        (np.zeros((4, 50, 2)), r"shape \(4, 50, 2\); expected .*--id_column"),
        ([[1.0] * 50, [2.0] * 60], "as many steps in each column.*--id_column"),
        ({"a": [1.0] * 50, "b": [2.0] * 60}, "as many steps in each column"),
        ([INDEXED, INDEXED], "names 2 tables; expected one table"),
        ([1.0, np.inf] * 50, "row 1: '0' is 'inf'"),
        (LONG, "--id_column"),
    ],
)
def test_a_mistake_ends_in_a_message(data, message):
    with pytest.raises(UsageError, match=message):
        forecaster.train(forecasting(), "run", data={"train": data})
    assert not Path("run").exists()
