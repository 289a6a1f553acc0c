"""Many series in one table, and covariates that are known in advance."""

import io
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from seqjax.errors import UsageError
from seqjax.pictures import to_png
from seqjax.tasks import forecaster
from seqjax.tasks.forecaster.data import read_data
from seqjax.training.run_directory import RunDirectory
from tests.marks import needs_pandas_3, slow_but
from tests.sequences import forecasting, series
from tests.texts import write

# Each id's length, and its values from those of a wave around 10.
SHOPS = {"007": (200, 1, 0), "=b": (150, 1000, 0), "$c$": (100, 0.01, 0), "d": (100, 1, -10)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shops(more=0):
    parts = []
    for seed, (key, (length, factor, shift)) in enumerate(SHOPS.items()):
        own = series(400, seed)[: length + more]
        parts.append(
            pd.DataFrame({"shop": key, "date": own["date"], "y": (factor * own["wave"] + shift).round(5)})
        )
    return pd.concat(parts, ignore_index=True)


def save(table, path="a.csv"):
    return str(write(Path(path), table.to_csv(index=False)))


def train(table, workdir, **settings):
    config = forecasting(train=save(table, f"{workdir}.csv"), **{"id_column": "shop"} | settings)
    return forecaster.train(config, workdir)


def prepared(table, **settings):
    config = forecasting(train=save(table), **{"id_column": "shop"} | settings)
    return read_data(config, RunDirectory("new"), {})[0]


def settings_of(model):
    return {"model": model, "split": (0.6, 0.2, 0.2), "log_transform": True} | (
        {"hidden_size": 5} if model == "kalman" else {}
    )


@pytest.fixture(scope="module", params=slow_but(["rnn", "ar", "ses", "kalman"], "ar"))
def run(request, tmp_path_factory):
    train(shops(), path := tmp_path_factory.mktemp(request.param) / "run", **settings_of(request.param))
    return path


def test_the_test_scores_are_those_of_a_loop_over_predict(run):
    model, terms = forecaster.load(run), []
    for key, rows in shops().groupby("shop"):
        values = rows["y"].to_numpy()
        std = values[: round(0.6 * len(values))].std()
        for origin in range(round(0.8 * len(values)), len(values) - 4):
            found, true = model.predict(values[:origin], id=key), values[origin : origin + 5]
            row = {"coverage": np.mean((found.lower[:, 0] <= true) & (true <= found.upper[:, 0]))}
            row["interval_width"] = np.mean(found.upper - found.lower) / std
            row["mae_original"] = np.abs(found.values[:, 0] - true).mean()
            guesses = {"": found.values[:, 0], "seasonal_naive_": values[origin - 7 : origin - 2]}
            for name, guess in (guesses | {"last_value_": values[origin - 1]}).items():
                row[f"{name}mse"] = np.mean(((guess - true) / std) ** 2)
                row[f"{name}smape"] = 200 * np.mean(np.abs(guess - true) / (np.abs(guess) + np.abs(true)))
            terms.append(row)
    expected, scores = pd.DataFrame(terms).mean().to_dict(), RunDirectory(run).result()["test"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert scores["mse"] <= scores["last_value_mse" if model.config.model == "ses" else "seasonal_naive_mse"]


def test_later_rows_change_nothing_that_is_fitted(run):
    table, model = shops(), forecaster.load(run)
    groups = table.groupby("shop")
    table.loc[groups.cumcount() >= 0.8 * groups["y"].transform("size"), "y"] *= -7
    result = train(table.sample(frac=1, random_state=0), "other", **settings_of(model.config.model))
    assert result["valid"] == RunDirectory(run).result()["valid"] and result["test"]["mse"] > 100
    jax.tree.map(np.testing.assert_array_equal, model.params, forecaster.load("other").params)
    assert Path("other/columns.json").read_bytes() == (run / "columns.json").read_bytes()


def test_predict_gives_each_series_its_own_times_and_size(run, cli):
    status, output, _ = cli("predict", f"--workdir={run}", f"--input={save(shops()[::-1])}", "--plot=a.png")
    written, later = pd.read_csv(io.StringIO(output), dtype={"shop": str}), shops(5).groupby("shop").tail(5)
    assert (
        status == 0
        and list(written) == ["shop", "date", "y", "y_lower", "y_upper"]
        and Path("a.png").exists()
    )
    both = written.merge(later.replace({"=b": "'=b"}), on=["shop", "date"])
    sizes = both["shop"].str.lstrip("'").map({key: factor for key, (_, factor, _) in SHOPS.items()})
    limit = 7 if forecaster.load(run).config.model == "ses" else 1.5
    assert len(both) == len(written) == 20 and (abs(both["y_x"] - both["y_y"]) / sizes).max() < limit
    rows = cli("predict", f"--workdir={run}", "--input=a.csv", "--output_format=jsonl")[1].splitlines()
    assert [json.loads(row)["id"] for row in rows[::5]] == [{"shop": key} for key in sorted(SHOPS)]


def test_a_forecast_does_not_depend_on_the_other_series(run):
    model, table = forecaster.load(run), shops()
    table = table.drop(table.index[table["shop"] == "d"][:-9])  # Shorter than a window.
    for together in model.predict_file(table).series:
        alone = model.predict_file(table[table["shop"] == together.id[0]])
        np.testing.assert_allclose(together.values, alone.values, rtol=1e-4)


def test_a_new_series_is_scaled_by_its_own_first_steps(run):
    model, new = forecaster.load(run), series(60, seed=9)[["date", "wave"]].rename(columns={"wave": "y"})
    small, large = (model.predict_file(new.assign(shop="new", y=new["y"] * k)).values for k in (1, 1e6))
    np.testing.assert_allclose(large, small * 1e6, rtol=1e-4)
    errors = [model.predict(new["y"][:at]).values[:, 0] - new["y"][at : at + 5] for at in range(14, 56)]
    assert model.evaluate(new.assign(shop="new"))["mae_original"] == pytest.approx(
        np.abs(errors).mean(), rel=1e-4
    )


def test_evaluate_scores_only_the_rows_that_are_new_to_each_series(run):
    model, result = forecaster.load(run), RunDirectory(run).result()
    scores = model.evaluate(shops())
    assert scores["examples"] == 110 and scores["mse"] == pytest.approx(result["test"]["mse"])
    with pytest.raises(UsageError, match="has no column 'shop'"):
        model.evaluate(shops()[:200].drop(columns="shop"))
    with pytest.raises(UsageError, match="was trained on many series"):
        model.evaluate(shops()[:200], times=forecaster.TimeFormat(id_column="none"))


@pytest.mark.parametrize("whole", [False, True])
def test_a_test_file_continues_each_series(whole):
    test = shops(5) if whole else shops(5).groupby("shop").tail(5)
    split = prepared(shops(), test=save(test, "b.csv")).splits["test"]
    assert (split.origins - split.steps.starts[:-1]).tolist() == [SHOPS[key][0] for key in sorted(SHOPS)]


@pytest.mark.parametrize("split", [(), (0.5, 0.25), (150, 30)], ids=str)
def test_series_that_end_together_are_cut_at_one_time(split):
    table = shops(100).groupby("shop").head(200).reset_index(drop=True)
    table = table[(table["shop"] != "d") | (table["date"] >= "2020-03-21")]  # 80 days later
    steps = prepared(table, split=split).splits["train"].steps
    end = {(): 180, (0.5, 0.25): 100, (150, 30): 150}[split]
    assert np.diff(steps.starts).tolist() == [end, end, end, end - 80]


def ending(*lengths):
    return pd.concat(series(length, key).assign(shop=key) for key, length in enumerate(lengths))


def test_no_series_is_held_out_at_a_date_on_which_another_trains(caplog):
    caplog.set_level("INFO")
    data = prepared(ending(200, 200, 200, 150, 100), split=(0.6, 0.2, 0.2))
    steps = {name: np.diff(split.steps.starts).tolist() for name, split in data.splits.items()}
    assert steps == {"train": [120] * 4 + [100], "valid": [160] * 3 + [150], "test": [200] * 3}
    assert data.facts["examples"] == {"train": 580, "valid": 150, "test": 120}
    assert "only train: '4'" in caplog.text and "the loss is mae" in caplog.text


@pytest.mark.parametrize("has_dates", [True, False])
def test_without_a_shared_calendar_each_series_holds_out_its_own_rows(caplog, has_dates):
    caplog.set_level("INFO")
    table = ending(200, 100, 100) if has_dates else ending(200, 200, 100).drop(columns="date")
    steps = prepared(table).splits["train"].steps
    assert np.diff(steps.starts).tolist() == [180, 90 if has_dates else 180, 90]
    assert caplog.text.count("each series holds out its own last rows") == 1


def test_short_series_each_hold_out_a_horizon():
    data = prepared(shops().groupby("shop").head(20).drop(columns="date"))
    assert data.facts["examples"] == {"train": 60, "valid": 20} and len(data.splits["valid"].origins) == 4


def test_empty_values_that_pad_a_series_change_nothing(run):
    model, table = forecaster.load(run), shops()
    late = series(60, seed=9).assign(shop="new", y=lambda each: 1e4 * each["wave"])[30:]
    table = pd.concat([table, late[list(table)]])
    padded = table.pivot(index="date", columns="shop", values="y").reset_index().melt("date", value_name="y")
    np.testing.assert_allclose(model.predict_file(padded).values, model.predict_file(table).values, rtol=0.05)
    assert model.predict_file(padded).times == model.predict_file(table).times
    assert model.evaluate(padded)["windows"] == model.evaluate(table)["windows"]


def test_an_id_of_several_columns():
    table = pd.concat([shops().assign(item=item) for item in ("x", "y")])
    train(table, "run", id_column="shop,item", model="ar")
    forecaster.load("run").predict_file(table).write_csv(file := io.StringIO())
    assert file.getvalue().startswith("shop,item,date,y,y_lower,y_upper\n$c$,x,2020-04-10,")


@pytest.mark.slow
def test_the_logarithm_follows_growth_and_survives_a_later_zero():
    rates = {"a": 1.02, "b": 1.03, "c": 0.98}
    table = pd.concat(pd.DataFrame({"shop": key, "y": rate ** np.arange(60)}) for key, rate in rates.items())
    train(table, "run", model="ar", order=2)
    model = forecaster.load("run")
    expected = np.concatenate([rate ** np.arange(60, 65) for rate in rates.values()])
    np.testing.assert_allclose(model.predict_file(table).values[:, 0], expected, rtol=1e-4)
    assert np.isfinite(model.predict([1, 2, 0, -3], id="a").upper).all()


@pytest.mark.parametrize("multiplies", [True, False])
def test_the_logarithm_is_taken_where_noise_grows_with_the_level(multiplies):
    level, noise = np.tile(np.linspace(10, 100, 200), 3), np.random.default_rng(0).normal(size=600)
    table = pd.DataFrame(
        {"shop": np.repeat([*"abc"], 200), "y": level + noise * (level / 50 if multiplies else 1)}
    )
    assert prepared(table).preprocessor.takes_logs == multiplies
    assert prepared(table, log_transform=not multiplies).preprocessor.takes_logs != multiplies


def promoted(seed, length=300):
    """Sales follow the day's price and holiday, which nothing in the past foretells."""
    rng = np.random.default_rng(seed)
    price, holiday = rng.uniform(1, 2, length).round(2), rng.random(length) < 0.15
    sales = series(length, seed)["wave"] + 20 - 8 * price + 6 * holiday
    columns = {
        "shop": f"s{seed}",
        "t": range(length),
        "price": price,
        "holiday": np.where(holiday, "yes", "no"),
    }
    return pd.DataFrame(columns | {"sales": sales.round(3)})


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_future_covariates_shape_the_forecast(count):
    table = pd.concat(map(promoted, range(count)), ignore_index=True)
    given = table.assign(sales=table["sales"].where(table["t"] < 295))
    known = {
        "future_covariates": ("price", "holiday"),
        "id_column": "shop" if count > 1 else None,
        "season": 7,
    }
    scores, model = train(given, "run", **known)["valid"], forecaster.load("run")
    assert scores["mse"] < 0.1 * scores["seasonal_naive_mse"]
    found = model.predict_file(given)
    assert found.columns == ["sales"] and found.times == list(map(str, range(295, 300))) * count
    assert np.abs(found.values[:, 0] - table["sales"][table["t"] >= 295]).mean() < 0.7
    assert model.evaluate(table)["examples"] == 5 * count  # The rows without sales were not seen.
    with pytest.raises(
        UsageError, match=r"has 4 steps after its last target's value. Add a row for each of the next 5"
    ):
        model.predict_file(given[given["t"] < 299])


def test_only_future_covariates_reach_into_the_horizon():
    table = promoted(0, 60).assign(other=lambda each: each["price"] ** 2)
    config = forecasting(train=save(table), target_columns="sales", future_covariates="price")
    data, config = read_data(config, RunDirectory("new"), {})
    window = data.splits["train"].steps.windows(np.array([20]), config)
    scaled = (table[["price", "other"]] - table[:54].mean(numeric_only=True)) / table[:54].std(
        ddof=0, numeric_only=True
    )
    np.testing.assert_allclose(window.future_covariates[0, :, 0], scaled["price"][6:25], atol=1e-5)
    np.testing.assert_allclose(window.covariates[0, :, 0], scaled["other"][6:20], atol=1e-5)


@pytest.mark.parametrize("start", [10**10, 1_700_000_000_000_000])
@pytest.mark.slow
def test_a_large_counter_keeps_its_digits(start):
    table = series(100)[["date"]].assign(count=start + 3 * np.arange(100))
    train(table, "run", id_column=None, model="ar", order=1)
    forecaster.load("run").predict_file(table).write_csv(file := io.StringIO())
    written = [line.split(",")[1] for line in file.getvalue().splitlines()[1:]]
    assert [round(float(each)) - start for each in written] == [
        300,
        303,
        306,
        309,
        312,
    ] and "e" not in written[0]


@needs_pandas_3
@pytest.mark.slow
def test_a_plot_takes_dates_up_to_9999():
    days = np.arange("9999-11-01", "9999-12-30", dtype="M8[D]").astype(str)
    train(table := series(59).assign(date=days), "run", id_column=None, model="ar", order=1)
    assert to_png(forecaster.load("run").predict_file(table).draw()).startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_run_resumes_from_its_flags_and_can_be_fine_tuned(cli):
    result = train(shops(), "run", steps=4, checkpoint_every=2, split=(0.6, 0.2, 0.2))
    Path("run/result.json").unlink()
    shutil.rmtree(max(Path("run/checkpoints").iterdir()))
    status, output, log = cli("train_forecaster", "--flagfile=run/flags.cfg", "--workdir=run")
    assert status == 0 and "from step 2" in log and json.loads(output) == result
    save(shops().replace({"d": "e"}), "run.csv")
    assert (
        "differs from what the run was given"
        in cli("train_forecaster", "--flagfile=run/flags.cfg", "--workdir=run")[2]
    )
    # The source has trained on six tenths of each series.
    data = prepared(shops(), init_from="run", split=(0.5, 0.5))
    assert data.facts["examples"]["valid"] == 0.4 * len(shops())


def test_a_category_may_be_spelled_as_a_spreadsheet_saves_it():
    table = promoted(0, 60).assign(holiday=lambda each: each["holiday"] == "yes")
    preprocessor = prepared(table, id_column=None, future_covariates="holiday").preprocessor

    def codes(no, yes):
        later = table.assign(holiday=np.where(table["holiday"], yes, no))
        read = preprocessor.read(later, config := forecasting(), config)
        return preprocessor.histories(read)[()].codes[:, 0].tolist()

    assert codes("FALSE", "TRUE") == codes(0, 1) == (1 + table["holiday"]).tolist()
    with pytest.raises(UsageError, match=r"'holiday' holds 'ja', 'nein'.*as training did: 'False', 'True'"):
        codes("nein", "ja")


def test_one_long_series_leaves_the_others_their_training_rows():
    days = series(1500)
    table = pd.concat([days.assign(shop="old"), *(days[-100:].assign(shop=name) for name in "abc")])
    data = prepared(table, model="ar")
    assert len(data.preprocessor.series_scales) == 4 and data.facts["examples"] == {
        "train": 1800 - 80,
        "valid": 4 * 20,
    }


@pytest.mark.slow
def test_counts_get_no_negative_forecast():
    falling = np.maximum(0, 90 - np.arange(92)) + np.arange(92) % 2
    table = pd.concat(series(92)[["date"]].assign(shop=key, n=falling, x=falling - 50) for key in (1, 2))
    train(table, "run", model="ar")
    model = forecaster.load("run")
    for found in (model.predict_file(table).series[0], model.predict(table[["n", "x"]][:92], id=1)):
        assert found.lower[:, 0].min() == found.values[:, 0].min() == pytest.approx(0, abs=1e-9)
        assert found.values[:, 1].max() < -45


def single(values, **settings):
    train(pd.DataFrame({"y": values}), "run", id_column="none", model="ar", **settings)
    return forecaster.load("run")


RNG = np.random.default_rng(0)
AMOUNTS = {
    "counts": RNG.poisson(0.7, 300),
    "counts without a zero": 1 + RNG.geometric(0.2, 300),
    "rain": np.maximum(0, RNG.normal(0, 3, 300)),
    "prices": RNG.lognormal(0, 1, 300),
}
COOLING = np.linspace(30, 0.3, 300) + RNG.uniform(-0.2, 0.2, 300)


@pytest.mark.parametrize("name", slow_but(AMOUNTS, "counts"))
def test_a_single_series_of_amounts_stops_at_zero(name):
    model = single(AMOUNTS[name])
    assert model.predict(AMOUNTS[name]).lower.min() == 0
    # A negative value shows that 0 is no limit.
    assert model.predict(np.append(AMOUNTS[name], -0.1)).lower.min() < 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "flag", "stops"),
    [(COOLING, None, False), (COOLING, True, True), (COOLING.round(), False, False)],
)
def test_a_temperature_may_fall_below_zero(values, flag, stops):
    lowest = single(values, clip_at_zero=flag, horizon=20).predict(values).values.min()
    assert lowest == pytest.approx(0, abs=1e-9) if stops else lowest < -1


def test_a_released_run_resumes_without_a_limit_at_zero():
    stored = RunDirectory(shutil.copytree(Path(__file__).parents[2] / "formats/1/ar", "old"))
    config = forecasting(train=save(series(100).round()), model="ar")
    assert read_data(config, stored, {})[0].preprocessor.nonnegative == [False, False]
    assert read_data(config, RunDirectory("new"), {})[0].preprocessor.nonnegative == [True, True]


def test_steps_of_a_tenth_of_a_millisecond_have_no_season_by_the_calendar():
    table = series(200).assign(date=pd.date_range("2021-03-01", periods=200, freq="100us"))
    train(table, "run", id_column=None, model="ar")
    model = forecaster.load("run")
    assert model.config.season == 7 and model.predict_file(table).times[1] == "2021-03-01 00:00:00.020100"


def test_an_exact_forecast_is_written_without_rounding_noise():
    table = series(100)[["date"]].assign(count=1610 + 5 * np.arange(100))
    train(table, "run", id_column=None, model="ar", order=2)
    forecaster.load("run").predict_file(table).write_csv(file := io.StringIO())
    assert file.getvalue().splitlines()[1] == "2020-04-10,2110,2110,2110"
