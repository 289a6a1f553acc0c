import io
import json

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import seqjax
from seqjax.pictures import to_bytes
from seqjax.tasks import forecaster
from tests.sequences import forecasting, series
from tests.texts import logged, write

SPLIT = (300, 100, 100)


def save(path, table):
    return write(path, table.to_csv(index=False))


def holed(count=520):
    table = series(count)
    table[["wave", "drift"]] = table[["wave", "drift"]].mask(
        np.random.default_rng(1).random((count, 2)) < 0.08
    )
    return table


@pytest.fixture(scope="module", params=["rnn", "ar", "ses", "kalman"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    sizes = {"hidden_size": 5} if request.param == "kalman" else {}
    config = forecasting(train=save(folder / "a.csv", holed()), split=SPLIT, model=request.param, **sizes)
    forecaster.train(config, folder / "run")
    return folder / "run"


def test_the_test_scores_are_those_of_a_loop_over_predict(run):
    """Each forecast here is given only its past, so this also shows that scoring reads no future."""
    model, values = forecaster.load(run), holed()[["wave", "drift"]].to_numpy()
    std, terms = np.nanstd(values[:300], 0), {}
    for origin in range(400, 496):
        found, true = model.predict(values[:origin]), values[origin : origin + 5]
        for step, column in np.argwhere(~np.isnan(true)):
            value, past = true[step, column], values[:origin, column]
            guesses = {"": found.values[step, column], "last_value_": past[~np.isnan(past)][-1]}
            guesses["seasonal_naive_"] = next(x for x in past[origin + step - 7 :: -7] if not np.isnan(x))
            row = {"coverage": found.lower[step, column] <= value <= found.upper[step, column]}
            row |= {"mse_original": (guesses[""] - value) ** 2, "mae_original": abs(guesses[""] - value)}
            for name, guess in guesses.items():
                error = abs(guess - value) / std[column]
                row |= {f"{name}mse": error**2, f"{name}mae": error}
            for name, term in row.items():
                terms.setdefault(name, []).append(term)
    result = json.loads((run / "result.json").read_text())
    assert {name: np.mean(each) for name, each in terms.items()} == pytest.approx(
        {name: result["test"][name] for name in terms}, rel=1e-4
    )
    held = [
        (found.lower <= true) & (true <= found.upper) | np.isnan(true)
        for found, true in ((model.predict(values[:at]), values[at : at + 5]) for at in range(300, 396))
    ]
    known = sum(np.isfinite(values[at : at + 5]).sum() for at in range(300, 396))
    assert 1 - np.sum(~np.array(held)) / known == pytest.approx(0.9, abs=0.005)
    beaten = "last_value_mse" if model.config.model == "ses" else "seasonal_naive_mse"
    assert result["test"]["mse"] < result["test"][beaten]


@pytest.mark.slow
@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_new_values_as_they_should(tmp_path, coverage):
    path = save(tmp_path / "a.csv", series(20_000))
    config = forecasting(train=path, model="ar", split=(0.2, 0.4, 0.4), coverage=coverage)
    assert forecaster.train(config, tmp_path / "run")["test"]["coverage"] == pytest.approx(coverage, abs=0.02)


def test_coverage_is_given_only_for_rows_that_did_not_fit_the_intervals(run):
    result = json.loads((run / "result.json").read_text())
    assert "coverage" in result["test"] and "coverage" not in result["valid"]
    assert "valid_mse" in logged(run)[-1] and "coverage" not in (run / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_no_checkpoint_is_kept_that_is_worse_than_the_linear_start(tmp_path):
    table = series(200)[["wave", "drift"]]
    path = save(tmp_path / "a.csv", table)
    config = forecasting(train=path, split=(140, 30, 30), steps=3, learning_rate=0.1, warmup_steps=0)
    result = forecaster.train(config, tmp_path / "run")
    values = ((table - table[:140].mean()) / table[:140].std(ddof=0)).to_numpy()

    def windows(first, stop):
        rows = np.lib.stride_tricks.sliding_window_view(values[first - 14 : stop], 19, 0).reshape(-1, 19)
        return np.split(rows - rows[:, 13:14], [14], 1)

    xs, ys = windows(14, 140)
    ridge = Ridge(alpha=0.1 * len(xs) * xs.var(0).mean()).fit(xs, ys)
    assert result["step"] == 0 and logged(tmp_path / "run")[-1]["valid_mse"] > result["valid"]["mse"]
    for split, first in (("valid", 140), ("test", 170)):
        xs, ys = windows(first, first + 30)
        errors, scores = ridge.predict(xs) - ys, result[split]
        assert scores["mse"] == scores["linear_start_mse"] == pytest.approx(np.mean(errors**2), rel=1e-5)
        assert scores["linear_start_mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-5)


@pytest.mark.slow
def test_the_network_starts_as_a_ridge_regression(tmp_path):
    table = series(200)[["wave", "drift"]]
    config = forecasting(train=save(tmp_path / "a.csv", table), steps=1, learning_rate=1e-12)
    forecaster.train(config, tmp_path / "run")
    values = ((table - table[:180].mean()) / table[:180].std(ddof=0)).to_numpy()
    rows = np.lib.stride_tricks.sliding_window_view(values[:180], 19, 0).reshape(-1, 19)
    xs, ys = np.split(rows - rows[:, 13:14], [14], 1)
    ridge = Ridge(alpha=0.1 * len(xs) * xs.var(0).mean()).fit(xs, ys)
    function, params = seqjax.load(tmp_path / "run")
    found = function(params, function.encode([table]))[0]
    np.testing.assert_allclose(found, ridge.predict((values[-14:] - values[-1]).T).T + values[-1], atol=1e-4)


@pytest.mark.slow
def test_later_rows_change_nothing_that_is_fitted(run, tmp_path):
    table = holed()
    table.loc[400:, ["wave", "drift"]] *= -7
    stored = json.loads((run / "run.json").read_text())["settings"]
    result = forecaster.train(
        forecaster.Config.from_stored(stored | {"train": save(tmp_path / "a.csv", table)}), tmp_path / "run"
    )
    before = json.loads((run / "result.json").read_text())
    assert result["valid"] == before["valid"] and result["test"]["mse"] > 10 * before["test"]["mse"]
    jax.tree.map(
        np.testing.assert_array_equal, forecaster.load(run).params, forecaster.load(tmp_path / "run").params
    )


@pytest.mark.slow
def test_predict_continues_the_dates(run, cli, tmp_path):
    table = holed(60).rename(columns={"date": "=day"})
    path = save(tmp_path / "a.csv", table[["drift", "=day", "wave"]][::-1])
    status, output, _ = cli("predict", f"--workdir={run}", f"--input={path}", f"--plot={tmp_path}/a.png")
    written, found = pd.read_csv(io.StringIO(output)), forecaster.load(run).predict(table[["wave", "drift"]])
    assert status == 0 and written["'=day"].tolist() == [f"2020-03-0{day}" for day in range(1, 6)]
    np.testing.assert_allclose(written[["wave", "drift"]], found.values, rtol=1e-8)
    np.testing.assert_allclose(written[["wave_upper", "drift_upper"]], found.upper, rtol=1e-8)
    assert (tmp_path / "a.png").read_bytes() == to_bytes(
        forecaster.load(run).predict_file(path).draw(), ".png", "seqjax predict --plot"
    )
    rows = cli("predict", f"--workdir={run}", f"--input={path}", "--output_format=jsonl")[1].splitlines()
    assert json.loads(rows[0])["lower"]["wave"] == found.lower[0, 0]
    other = save(tmp_path / "b.csv", series(60, seed=1))
    assert json.loads(cli("evaluate", f"--workdir={run}", f"--test={other}")[1])["windows"] == 60 - 14 - 4
    assert "is too short" in cli("predict", f"--workdir={run}", f"--input={save(path, table[:13])}")[2]


def test_the_run_as_a_function(run):
    (function, params), history = seqjax.load(run), series(14)[["wave", "drift"]]
    scale = function.trained.preprocessor.target_scale
    found = np.asarray(jax.jit(function)(params, function.encode([history]))[0]) * scale.std + scale.mean
    np.testing.assert_allclose(found, function.trained.predict(history).values, rtol=1e-3)


@pytest.mark.slow
def test_training_reads_no_validation_row(tmp_path):
    table = series(100)
    for name in "ab":
        config = forecasting(train=save(tmp_path / "a.csv", table), split=(60, 20), steps=5, log_every=1)
        forecaster.train(config, tmp_path / name)
        table.loc[60:, "wave"] += 50
    first, second = (logged(tmp_path / name) for name in "ab")
    assert [row["loss"] for row in first[1:]] == [row["loss"] for row in second[1:]] and first != second
    record = json.loads((tmp_path / "a/run.json").read_text())
    assert (record["examples"], record["windows"]) == ({"train": 60, "valid": 20}, {"train": 42, "valid": 16})


@pytest.mark.slow
@pytest.mark.parametrize("columns", [["y"], ["y", "x"]], ids=["covariates", "mixed targets"])
def test_other_columns_that_lead_the_target_are_used(tmp_path, columns):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=600), "kind": rng.choice(["up", "down"], 600)})
    table["y"] = (table["x"] + np.where(table["kind"] == "up", 1, -1)).shift(1)
    settings = {
        "horizon": 1,
        "lookback": 2,
        "normalization": "none",
        "dropout": 0.0,
        "mix_targets": "x" in columns,
    }
    scores = forecaster.train(
        forecasting(train=save(tmp_path / "a.csv", table), target_columns=columns, **settings),
        tmp_path / "run",
    )["valid"]
    assert scores["mse"] < scores["linear_start_mse"] == logged(tmp_path / "run")[0]["valid_mse"]
    model = forecaster.load(tmp_path / "run")
    found = [
        model.predict_file(save(tmp_path / "b.csv", table[:end])).values[0, 0] for end in range(590, 600)
    ]
    assert np.mean((found - table["y"][590:]) ** 2) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"decoding": "stepwise", "patch_length": 3, "cell": "lstm", "num_layers": 2, "normalization": "last"},
        {"loss": "mae", "cell": "min_gru", "normalization": "mean", "patch_length": 4},
    ],
)
def test_the_network_alone_learns_the_wave(tmp_path, settings):
    path = save(tmp_path / "a.csv", series(300)[["wave"]])
    scores = forecaster.train(
        forecasting(train=path, linear_path=False, dropout=0.0, steps=400, **settings), tmp_path / "run"
    )["valid"]
    assert scores["mse"] < scores["seasonal_naive_mse"] < 0.1  # The season is found without dates.


@pytest.mark.slow
def test_a_test_file_is_scored_as_evaluate_scores_it(cli, tmp_path):
    train, test = save(tmp_path / "a.csv", series(200)), save(tmp_path / "b.csv", series(50, seed=1))
    output = cli(
        "train_forecaster", f"--train={train}", f"--test={test}", "--model=ar", f"--workdir={tmp_path}/run"
    )[1]
    scores = json.loads(cli("evaluate", f"--workdir={tmp_path}/run", f"--test={test}")[1])
    assert json.loads(output)["test"].items() < scores.items()
    assert (
        cli("train_forecaster", f"--flagfile={tmp_path}/run/flags.cfg", f"--workdir={tmp_path}/again")[1]
        == output
    )


def test_files_that_continue_each_other_are_one_series(tmp_path):
    table = series(150)
    parts = {"train": table[:120], "valid": table[120:135], "test": table[135:142]}
    files = {name: save(tmp_path / f"{name}.csv", part) for name, part in parts.items()}
    table = table.astype(str)
    table.loc[145, "wave"] = "unused"
    whole = {"train": save(tmp_path / "a.csv", table), "split": (120, 15, 7)}
    apart, together = (
        forecaster.train(forecaster.Config(model="ar", **given), tmp_path / name)
        for name, given in (("apart", files), ("together", whole))
    )
    assert apart == together


def test_a_run_remembers_how_its_file_was_spelled(tmp_path):
    months = pd.date_range("2010-01-01", periods=60, freq="MS").strftime("%m.%Y")
    rows = (f"{month};{950 + 3 * index:,}\n".replace(",", ".") for index, month in enumerate(months))
    path = write(tmp_path / "a.csv", "Monat;Umsatz\n" + "".join(rows))
    forecaster.train(forecasting(train=path, model="ar", order=1, decimal=","), tmp_path / "run")
    found = forecaster.load(tmp_path / "run").predict_file(path)
    assert found.times[0] == "01.2015" and found.values[0, 0] == pytest.approx(1130)


def test_a_classic_run_leaves_the_network_its_defaults(run):
    config = forecaster.load(run).config
    assert (config.steps is None and config.learning_rate is None) == (config.model != "rnn")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lookback=90 --horizon=5", "too short: the train split has 90 steps"),
        ("--horizon=11", "too short: the valid split has 10 steps, and --horizon=11 needs 11"),
        ("--split=90,20,20", "takes 130 rows, and it has 100"),
        ("--split=0.8,0.3", "fractions that add up to at most 1"),
        ("--split=0.8,0,0.2", "none for validation"),
        ("--split=60,20,20 --test=a.csv", "both give a test split"),
        ("--target_columns=wav", "no column 'wav'; its series are 'wave', 'drift', 'note'"),
        ("--target_columns=note", "line 2: 'note' is 'dry', which is not a plain, finite number"),
        ("--train=typo.csv", "line 5: 'wave' is '1O.2'"),
        ("--model=ar --order=9 --lookback=8", "is more than --lookback"),
    ],
)
def test_a_mistake_ends_in_a_message(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.csv", table := series(100).assign(note="dry").astype(str))
    table.loc[3, "wave"] = "1O.2"
    save(tmp_path / "typo.csv", table)
    status, _, log = cli("train_forecaster", "--train=a.csv", *flags.split())
    assert status == 2 and message in log.splitlines()[-1] and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lookback=300 --horizon=90", "the linear path"),
        ("--model=kalman --hidden_size=64", "the states of 2"),
    ],
)
def test_sizes_that_do_not_fit_together_are_refused_at_once(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("seqjax.memory.host_bytes", lambda: 400_000)
    status, _, log = cli(
        "train_forecaster", f"--train={save(tmp_path / 'a.csv', series(999))}", *flags.split()
    )
    assert status == 2 and message in log.splitlines()[-1] and not (tmp_path / "runs").exists()
