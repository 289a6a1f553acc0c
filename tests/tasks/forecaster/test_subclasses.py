"""A forecaster with a loss or a model of the user's own, and what `analyze` gets of a forecaster."""

import json
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.interop.linen import Recurrent
from seqjax.tasks import forecaster
from tests.sequences import forecasting, series

TABLE = series(300)
FORMAT_1 = Path(__file__).parents[2] / "formats/1"


class Quantile(forecaster.Task):
    def loss(self, params, batch, key):
        errors = batch.future_targets - self.bound(params, key)(batch.inputs, deterministic=key is None)
        return jnp.mean(jnp.maximum(0.9 * errors, -0.1 * errors), (1, 2))


class Network(nn.Module):
    horizon: int

    @nn.compact
    def __call__(self, inputs, deterministic):
        _, ys = Recurrent(seqjax.GRU(6), name="layer")(inputs.targets, deterministic=deterministic)
        return nn.Dense(self.horizon * 2, name="out")(ys[:, -1]).reshape(-1, self.horizon, 2)


class Plain(forecaster.Task):
    def make_model(self):
        return Network(self.config.horizon)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("a.csv", index=False)


@pytest.mark.slow
def test_a_new_loss_is_trained_and_selects_the_checkpoint():
    result = seqjax.train(Quantile(forecasting(train="a.csv", split=(200, 50, 50), dropout=0.0)), "run")
    model, values = forecaster.load("run"), TABLE[["wave", "drift"]].to_numpy()
    errors = np.array([values[at : at + 5] - model.predict(values[:at]).values for at in range(250, 296)])
    errors /= values[:200].std(0)
    assert result["step"] > 0 and result["valid"]["mse"] > result["valid"]["linear_start_mse"]
    assert (errors < 0).mean() > 0.7
    assert result["test"]["loss"] == pytest.approx(np.maximum(0.9 * errors, -0.1 * errors).mean(), rel=1e-4)
    assert model.evaluate(TABLE)["loss"] == pytest.approx(result["test"]["loss"], rel=1e-5)


@pytest.mark.slow
def test_a_new_model_serves_every_command(cli):
    def train(*flags):
        given = ["--train=a.csv", "--split=200,50,50", "--horizon=5", "--lookback=14", "--eval_every=2"]
        status, output, log = cli("train", f"--task={__name__}:Plain", *given, *flags)
        assert status == 0, log
        return json.loads(output)

    constant = ["--schedule=constant", "--warmup_steps=0", "--learning_rate=0.01"]
    train("--workdir=run", "--steps=2", *constant)
    result = train("--workdir=run", "--steps=4", *constant)
    assert result == train("--workdir=whole", "--steps=4", *constant) and result["step"] == 4

    function, params = seqjax.load("run")
    values = TABLE[["wave", "drift"]].to_numpy()
    mean, std = values[:200].mean(0), values[:200].std(0)
    _, ys = seqjax.unroll(seqjax.GRU(6), params["layer"]["weights"], (values[-14:] - mean) / std)
    expected = np.asarray(ys[-1] @ params["out"]["kernel"] + params["out"]["bias"]).reshape(5, 2)
    np.testing.assert_allclose(function(params, function.encode([values]))[0], expected, atol=1e-5)
    Path("out.csv").write_text(cli("predict", "--workdir=run", "--input=a.csv")[1])
    np.testing.assert_allclose(pd.read_csv("out.csv")[["wave", "drift"]], mean + std * expected, rtol=1e-5)
    scores = json.loads(cli("evaluate", "--workdir=run", "--test=a.csv")[1])
    assert scores["mse"] == pytest.approx(result["test"]["mse"], rel=1e-5)
    np.testing.assert_allclose(
        function.trained.probe_inputs(None, "a.csv").xs[0], (values[-14:] - mean) / std, atol=1e-5
    )

    train("--workdir=next", "--init_from=run", "--steps=1", "--learning_rate=1e-12")
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), seqjax.load("next")[1], params)
    status, _, log = cli("train_forecaster", "--train=a.csv", "--init_from=run", "--workdir=stock")
    assert status == 2, log


@pytest.mark.parametrize(
    ("made", "settings", "message"),
    [
        (Network(4), {}, r"Wrong.make_model returned an array of float32, shape \(1, 4, 2\); expected"),
        (Network(5), {"model": "ar"}, "with --model=ar, expected a model that is fitted without steps"),
        (seqjax.GRU(4), {}, "with --model=rnn, expected a Linen module"),
    ],
)
def test_a_wrong_model_is_refused_before_training(made, settings, message):
    class Wrong(forecaster.Task):
        def make_model(self):
            return made

    with pytest.raises(UsageError, match=message):
        seqjax.train(Wrong(forecasting(train="a.csv", **settings)), "run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_probed_layers_give_the_forecast():
    """Without the linear path, it is the head on their last output."""
    settings = {"patch_length": 4, "num_layers": 2, "linear_path": False, "normalization": "none"}
    forecaster.train(forecasting(train="a.csv", steps=2, **settings), "run")
    function, params = seqjax.load("run")
    stack, weights, xs, labels, _ = function.trained.probe_inputs(None, "a.csv")
    assert xs.shape == (64, 4, 16) and labels == ["t-12", "t-8", "t-4", "t"]
    found = seqjax.unroll(stack, weights, xs)[1][:, -1] @ params["head"] + params["head_bias"][None]
    expected = function(params, function.encode([TABLE[["wave", "drift"]][:end] for end in (300, 14)]))
    np.testing.assert_allclose(
        found[np.array([0, 1, -2, -1])], expected.swapaxes(1, 2).reshape(4, 5), atol=1e-6
    )


@pytest.mark.slow
def test_a_table_is_probed_without_rows_for_its_future_covariates():
    table = pd.concat(TABLE[:count].assign(shop=count) for count in (60, 90))
    table.to_csv("a.csv", index=False)
    config = forecasting(train="a.csv", id_column="shop", future_covariates="drift", steps=1)
    forecaster.train(config, "run")
    model = forecaster.load("run")
    xs = model.probe_inputs(None, "a.csv").xs
    assert xs.shape == (64, 14, 16) and np.isfinite(xs).all()
    for given in ((None, None), ("some words", None)):
        with pytest.raises(UsageError, match="Give one that has 'wave', 'drift' with --input"):
            model.probe_inputs(*given)


def test_a_classic_model_has_nothing_to_probe():
    with pytest.raises(UsageError, match="has --model=ar, and so no recurrent layers"):
        forecaster.load(shutil.copytree(FORMAT_1 / "ar", "old")).probe_inputs(None, "a.csv")


@pytest.mark.parametrize("name", ["ar", "forecaster"])
def test_the_interval_widths_of_format_1_are_state(name):
    function, params = seqjax.load(shutil.copytree(FORMAT_1 / name, "old"))
    assert list(function.trained.state) == ["interval_widths"] and "widths" not in str(list(params))
