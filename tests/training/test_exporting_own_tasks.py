"""A user's own task, exported, against its `predict`."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import seqjax
from tests import own_tasks, standalone
from tests.arrays import assert_close

pytestmark = pytest.mark.slow
CELL, FORMATS = seqjax.GRU(4), ("onnx", "stablehlo")


def rows(count, steps):
    rng = np.random.default_rng(steps)
    return {
        "x": rng.standard_normal((count, steps, 2), "f"),
        "lengths": rng.integers(1, steps + 1, count, np.int32),
        "y": np.ones(count),
    }


@dataclasses.dataclass(frozen=True)
class Padded(seqjax.Task):
    def data(self):
        return {"train": rows(8, 6), "valid": rows(4, 6)}

    def init(self, key):
        return CELL.init(key, 2)

    def predict(self, params, x, lengths):
        return seqjax.unroll(CELL, params, x, lengths=lengths)[0]

    def loss(self, params, batch, key):
        return (Padded.predict(self, params, batch["x"], batch["lengths"])[:, 0] - batch["y"]) ** 2


class WholeBatch(Padded):
    def predict(self, params, batch):
        return {"state": Padded.predict(self, params, batch["x"], batch["lengths"])}


class Mapped(Padded):
    def predict(self, params, x, lengths):
        return jax.vmap(lambda x, n: Padded.predict(self, params, x, n))(x, lengths)


class Shifted(Padded):
    def predict(self, params, x):
        return seqjax.unroll(CELL, params, x[:, :-1])[0]


class Flattened(Padded):
    def predict(self, params, x):
        return seqjax.unroll(CELL, params, x)[1].reshape(x.shape[0], 24)


class Branching(Padded):
    def predict(self, params, x):
        return seqjax.unroll(CELL, params, x[:, 1:] if x.shape[1] % 2 else x)[0]


class Counted(Padded):
    def predict(self, params, x):
        return seqjax.unroll(CELL, params, x, jnp.ones((len(x), 4)))[0]


class Streaming(own_tasks.Wave):
    def predict(self, params, x, carry=None):
        return seqjax.unroll(self.config.make_cell(), params, x, carry)


def trained(task, tmp_path):
    seqjax.train(task(), run := tmp_path / "run", steps=3, batch_size=4)
    return run


def exports(run):
    return [seqjax.export(run, format, f"{run}-{format}") for format in FORMATS]


def shapes(arrays):
    return {name: each["shape"] for name, each in arrays.items()}


@pytest.mark.parametrize("task", [Padded, WholeBatch, Mapped])
def test_batch_and_time_are_free_and_labels_are_no_input(task, tmp_path):
    found, batch = exports(run := trained(task, tmp_path)), rows(3, 11)
    expected = Padded().predict(seqjax.load(run)[1], batch["x"], batch["lengths"])
    assert [shapes(each["inputs"]) for each in found] == [{"x": ["B", "T", 2], "lengths": ["B"]}] * 2
    for outputs in standalone.in_another_process([("run", each["folder"], batch) for each in found]):
        assert_close(outputs, {"state" if task is WholeBatch else "prediction": expected})
    assert task is Mapped or "GRU" in [
        node.op_type for node in onnx.load(f"{run}-onnx/model.onnx").graph.node
    ]


def test_a_model_that_needs_several_steps_says_how_many(tmp_path):
    x = rows(3, 2)["x"]
    for each in exports(run := trained(Shifted, tmp_path)):
        assert each["min_sizes"] == {"T": 2}
        assert_close(
            standalone.run(each["folder"], {"x": x})["prediction"], Shifted().predict(seqjax.load(run)[1], x)
        )


@pytest.mark.parametrize(
    ("task", "cause"),
    [(Flattened, "reshapes an array of shape (B, T, 4) to (B, 24)"), (Branching, "takes another branch")],
)
def test_a_length_that_the_code_fixes_stays_fixed(task, cause, tmp_path, caplog):
    x = rows(3, 6)["x"]
    for each in exports(run := trained(task, tmp_path)):
        assert_close(
            standalone.run(each["folder"], {"x": x})["prediction"], task().predict(seqjax.load(run)[1], x)
        )
        assert shapes(each["inputs"]) == {"x": ["B", 6, 2]}
    assert f"Axis 1 of x is fixed at 6: it {cause}" in caplog.text


def test_code_that_needs_the_batch_size_is_named(tmp_path):
    with pytest.raises(
        seqjax.UsageError, match=r"test_exporting_own_tasks.py, line \d+: .*x.shape\[0\] for len"
    ):
        exports(trained(Counted, tmp_path))


def test_a_predict_with_a_carry_streams(tmp_path):
    x = rows(3, 9)["x"][..., :1]
    for each in exports(run := trained(Streaming, tmp_path)):
        model = standalone.Export(each["folder"])
        first = model(x=x[:, :4], **model.carry(3))
        second = model(x=x[:, 4:], carry=first["next_carry"])
        whole = Streaming().predict(seqjax.load(run)[1], x)
        assert_close(
            (second["next_carry"], np.concatenate([first["prediction"], second["prediction"]], 1)), whole
        )


@pytest.mark.parametrize("name", ["Linen", "Nnx", "Centred"])
def test_state_and_files_go_with_the_model(name, tmp_path, request):
    if name == "Nnx":
        request.getfixturevalue("nnx")
    function, params = seqjax.load(run := trained(getattr(own_tasks, name), tmp_path))
    x = own_tasks.rows(5, 9)["x"]
    for each in exports(run):
        assert_close(standalone.run(each["folder"], {"x": x})["prediction"], function(params, x))
    weights = seqjax.export(run, "safetensors", tmp_path / "weights")["weights"]
    assert len(weights) == len(jax.tree.leaves((params, function.trained.state)))
    if name == "Centred":
        assert (
            json.loads((tmp_path / "weights/centre.json").read_text())
            == function.trained.task.centre.tolist()
        )


def test_without_predict_only_the_weights_are_exported(tmp_path):
    with pytest.raises(seqjax.UsageError, match="Wave has no method predict"):
        exports(run := trained(own_tasks.Wave, tmp_path))
    assert "w_hidden" in seqjax.export(run, "safetensors", tmp_path / "weights")["weights"]
