"""What a user's task gets from `seqjax.train` and `seqjax.load`."""

import collections
import contextlib
import dataclasses
import gzip
import importlib
import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.models import named_cells
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.metrics import direction
from tests import own_tasks
from tests.arrays import assert_close
from tests.own_tasks import Ridge, rows
from tests.texts import logged
from tests.training.small import Stop, stop_at

SGD = {"optimizer": "sgd", "momentum": 0, "clip_norm": 0, "schedule": "constant", "learning_rate": 0.05}
SHORT = {"steps": 6, "batch_size": 5, "eval_every": 2, "checkpoint_every": 3, "log_every": 2}
LIBRARIES = {"Nnx": "seqjax.interop.nnx", "Equinox": "equinox"}


def make(name, **fields):
    try:
        importlib.import_module(LIBRARIES.get(name, "seqjax"))
    except ImportError as error:
        pytest.skip(str(error))
    return getattr(own_tasks, name)(**fields)


def errors(w, b, split):
    return split["x"].astype(float) @ w + b - split["y"]


def test_training_its_log_and_its_scores_are_those_of_a_numpy_loop(tmp_path):
    seen = []
    result = seqjax.train(
        Ridge(), tmp_path, steps=3, batch_size=12, log_norms=True, on_log=seen.append, **SGD
    )
    w, b, train, expected = np.array([0.5, 0.25, -0.5]), 0.0, rows(12, 0), []
    for _ in range(3):
        error = errors(w, b, train)
        for_w, for_b = 2 * error @ train["x"] / 12 + 0.2 * w, 2 * error.mean()
        norms = np.linalg.norm(for_w), 0.05 * abs(for_b)
        expected.append([np.mean(error**2) + 0.1 * w @ w, np.abs(error).mean(), w @ w, *norms])
        w, b = w - 0.05 * for_w, b - 0.05 * for_b
    names = "loss", "mae", "size", "grad_norm/w", "update_norm/b"
    assert_close(np.array([[row[name] for name in names] for row in seen[1:]]), np.array(expected), 1e-5)
    assert [row["mae"] for row in seen] == [row["mae"] for row in logged(tmp_path)] and seen[-1][
        "examples_per_second"
    ] > 0
    for name, split in (("valid", rows(7, 1)), ("test", rows(5, 2))):
        error = errors(w, b, split)
        scores = {"loss": np.mean(error**2) + 0.1 * w @ w, "mae": np.abs(error).mean(), "size": w @ w}
        assert result[name] == pytest.approx(scores, rel=1e-5)
    function, params = seqjax.load(tmp_path)
    assert_close(jax.jit(function)(params, train["x"]), train["x"] @ w + b, 1e-5)


def test_rows_count_by_their_weights_across_batches(tmp_path):
    result = seqjax.train(make("Weighted"), tmp_path, steps=1, batch_size=3)
    params, valid = seqjax.load(tmp_path)[1], rows(7, 1)
    expected = np.average(np.abs(errors(params["w"], params["b"], valid)), weights=np.abs(valid["y"]))
    assert result["valid"]["mae"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Ridge", "Contrastive", "Linen", "Nnx", "Equinox", "Wave", "Centred"])
def test_it_resumes_bit_for_bit_and_loads(name, tmp_path):
    task = make(name, **{"noise": 0.3} if name == "Ridge" else {})
    settings = SHORT | {"accumulation_steps": 2, "averaging": "ema", "learning_rate": 0.05}
    whole = seqjax.train(task, tmp_path / "whole", **settings)
    with contextlib.suppress(Stop):
        seqjax.train(task, tmp_path / "parts", on_log=stop_at(4), **settings)
    assert Checkpoints(tmp_path / "parts").steps()[-1] == 3
    assert seqjax.train(task, tmp_path / "parts", **settings) == whole
    saved = [
        [Checkpoints(tmp_path / run)._load(6, part) for part in ("params", "training")]
        for run in ("whole", "parts")
    ]
    assert_close(*saved, 0)
    assert logged(tmp_path / "parts")[-1]["valid_loss"] < logged(tmp_path / "parts")[0]["valid_loss"]
    trained = seqjax.load(tmp_path / "parts")[0].trained
    assert trained.evaluate(trained.task.splits["valid"])["loss"] == whole["valid"]["loss"]


@pytest.mark.parametrize("name", ["Linen", pytest.param("Nnx", marks=pytest.mark.slow)])
def test_batch_statistics_follow_the_batches_and_take_no_update(name, tmp_path):
    seqjax.train(make(name), tmp_path, steps=3, batch_size=12, weight_decay=0.5)
    (mean,) = (
        x
        for path, x in Checkpoints(tmp_path)._load(3, "params").items()
        if path.endswith(("mean", "others.0"))
    )
    assert_close(mean, (1 - 0.5**3) * rows(12, 0)["x"].mean(0), 1e-5)
    assert "mean" not in " ".join(Checkpoints(tmp_path)._load(3, "training"))


@pytest.mark.slow
def test_an_equinox_models_options_are_not_trained(tmp_path):
    seqjax.train(make("Equinox"), tmp_path, **SHORT)
    function, model = seqjax.load(tmp_path)
    assert model.layers[1].p == 0.2 and function(model, rows(4, 0)["x"]).shape == (4,)


@pytest.mark.slow
def test_the_carry_goes_on_from_one_batch_to_the_next(tmp_path):
    task = make("Wave")
    seqjax.train(task, tmp_path, steps=3, batch_size=2, log_every=1, **SGD | {"learning_rate": 1e-30})
    waves = np.sin((np.arange(2)[:, None, None] + np.arange(16)[None, :, None]) / 2).astype("f")
    ys = seqjax.unroll(seqjax.GRU(4), seqjax.load(tmp_path)[1], waves[:, :-1])[1]
    expected = np.square(ys[..., :1] - waves[:, 1:]).reshape(2, 3, 5).mean((0, 2))
    assert_close(np.array([row["loss"] for row in logged(tmp_path)[1:]]), expected, 1e-5)


@pytest.mark.slow
def test_files_calibration_and_selection_by_a_whole_splits_metric(tmp_path, monkeypatch):
    result = seqjax.train(make("Centred"), tmp_path, **SHORT, learning_rate=0.3)
    best = max(logged(tmp_path), key=lambda row: row.get("valid_correlation", -1))
    assert result["step"] == best["step"] > 0 and abs(result["valid"]["bias"]) < 1e-6 < abs(
        result["test"]["bias"]
    )
    monkeypatch.setattr(Ridge, "data", None)
    (function, params), valid = seqjax.load(tmp_path), rows(7, 1)
    assert function(params, valid["x"]).mean() == pytest.approx(valid["y"].mean(), abs=1e-5)


def test_a_fit_takes_no_steps(tmp_path):
    result = seqjax.train(make("LeastSquares", penalty=0), tmp_path)
    function, params = seqjax.load(tmp_path)
    assert_close(params["w"], np.float32([1, -2, 0.5]), 0.1)
    mae = np.abs(function(params, rows(5, 2)["x"]) - rows(5, 2)["y"]).mean()
    assert result["step"] == 1 and result["test"]["mae"] == pytest.approx(mae, rel=1e-5)


def test_an_epoch_reads_each_row_once_and_a_large_loss_is_no_divergence(tmp_path):
    read = []

    class Streamed(Ridge):
        def data(self):
            whole = rows(12, 0)
            whole["y"] *= 1e5

            def take(indices):
                read.append(indices.tolist())
                return {name: array[indices] for name, array in whole.items()}

            return {"train": seqjax.LazyRows(12, take), "valid": whole}

    result = seqjax.train(Streamed(), tmp_path, epochs=2, batch_size=4)
    epochs = np.reshape(read[-6:], (2, 12))
    assert (np.sort(epochs) == np.arange(12)).all() and (epochs[0] != epochs[1]).any()
    assert result["valid"]["loss"] > 1e9


@pytest.mark.slow
def test_a_task_that_cannot_be_imported_is_loaded_by_its_class(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Local(Ridge):
        width: int = 1
        squash: object = jnp.tanh

        def predict(self, params, x):
            return self.width * self.squash(x) @ params["w"]

    seqjax.train(Local(squash=jnp.sin), tmp_path, width=3, steps=1)
    with pytest.raises(UsageError, match=r"given squash.*task="):
        seqjax.load(tmp_path)
    with pytest.raises(UsageError, match="has changed"):
        seqjax.load(tmp_path, task=Local)
    with pytest.raises(UsageError, match="its squash is sin, not cos"):
        seqjax.train(Local(squash=jnp.cos), tmp_path, width=3, steps=1)
    (function, params), x = seqjax.load(tmp_path, task=Local(squash=jnp.sin)), rows(2, 0)["x"]
    assert_close(function(params, x), 3 * np.sin(x) @ params["w"])


@pytest.mark.slow
def test_a_run_refuses_other_settings_data_tasks_and_code(tmp_path, monkeypatch):
    def refused(message, task, **settings):
        with pytest.raises(UsageError, match=message):
            seqjax.train(task, tmp_path, steps=2, **settings)

    result = seqjax.train(Ridge(noise=0.5), tmp_path, steps=2)
    assert seqjax.train(Ridge(), tmp_path, steps=2, noise=0.5) == result
    refused("--penalty=0.1, not --penalty=0.2", Ridge(0.2, 0.5))
    refused("made by tests.own_tasks:Ridge, not tests.own_tasks:Weighted", make("Weighted", noise=0.5))
    with monkeypatch.context() as patch:
        patch.setattr(
            Ridge, "data", lambda self: {"train": rows(12, 9), "valid": rows(7, 1), "test": rows(5, 2)}
        )
        refused("the train data differs", Ridge(noise=0.5))
    with monkeypatch.context() as patch:  # Only training draws noise, so the weights still mean the same.
        patch.setattr(jax.random, "normal", jax.random.uniform)
        refused("another training loss", Ridge(noise=0.5))
        seqjax.load(tmp_path)
    monkeypatch.setattr(Ridge, "predict", lambda self, params, x: x @ params["w"] - params["b"])
    with pytest.raises(UsageError, match=r"the code of tests\.own_tasks:Ridge has changed"):
        seqjax.load(tmp_path)
    with pytest.raises(UsageError, match="has changed"):
        seqjax.train(Ridge(), tmp_path / "tuned", steps=2, init_from=tmp_path)
    stored = json.dumps(json.loads((tmp_path / "run.json").read_text())["task_outputs"]["batch"])
    assert not any(f"{value:.3f}"[:-1] in stored for value in rows(12, 0)["y"])


@pytest.mark.slow
def test_init_from_takes_the_parameters_and_the_state(tmp_path):
    first = seqjax.train(make("Linen"), tmp_path / "first", steps=4, learning_rate=0.1)
    seqjax.train(make("Linen"), tmp_path / "second", steps=1, seed=1, init_from=tmp_path / "first")
    assert logged(tmp_path / "second")[0]["valid_loss"] == first["valid"]["loss"]
    seqjax.train(Ridge(), tmp_path / "larger", steps=1)
    smaller = {"init": lambda self, key: {"w": jnp.ones(3)}, "predict": lambda self, p, x: x @ p["w"]}
    with pytest.raises(UsageError, match="another model, which also has b"):
        seqjax.train(type("Smaller", (Ridge,), smaller)(), tmp_path / "third", init_from=tmp_path / "larger")


@pytest.mark.slow
def test_a_profile_names_the_passes_and_changes_nothing(tmp_path):
    plain, profiled = (
        seqjax.train(make("Wave"), tmp_path / str(profile), steps=9, accumulation_steps=2, profile=profile)
        for profile in (False, True)
    )
    events = json.loads(gzip.decompress((tmp_path / "True/profile/trace.json.gz").read_bytes()))[
        "traceEvents"
    ]
    passes = collections.Counter(event.get("name", "").partition(": ")[0] for event in events)
    assert passes["train"] == 10 and min(passes["forward"], passes["backward"], passes["optimizer"]) >= 5
    assert plain == profiled and not (tmp_path / "False/profile").exists()


@pytest.mark.slow
def test_a_cell_may_be_an_object(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Squashed(seqjax.GRU):
        squash: object = None

        def project(self, params, x):
            return super().project(params, self.squash(x))

    named = seqjax.RecurrentTrainingConfig(cell=seqjax.GRU(3, reset_after=True))
    assert named == seqjax.RecurrentTrainingConfig(cell="gru", hidden_size=3, cell_options="reset_after=True")
    with pytest.raises(UsageError, match="hidden_size=5 disagree"):
        seqjax.RecurrentTrainingConfig(cell=seqjax.GRU(3), hidden_size=5)
    cells = [Squashed(3, squash=each) for each in (lambda x: 2 * x, lambda x: -x)]
    tasks = [own_tasks.Wave(seqjax.RecurrentTrainingConfig(cell=cell)) for cell in cells]
    result = seqjax.train(tasks[0], tmp_path, steps=2)
    assert seqjax.train(make("Wave"), tmp_path, steps=2, cell=cells[0]) == result
    with pytest.raises(UsageError, match="has changed"):
        seqjax.train(tasks[1], tmp_path, steps=2)
    named_cells._objects.clear()
    with pytest.raises(UsageError, match="given as an object"):
        seqjax.load(tmp_path)
    assert seqjax.load(tmp_path, task=tasks[0])[0].trained.config.make_cell() == cells[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Nnx", "Equinox"])
def test_a_loaded_module_is_in_evaluation_mode(name, tmp_path):
    result, valid = seqjax.train(make(name), tmp_path, steps=4, learning_rate=0.1), rows(7, 1)
    function, model = seqjax.load(tmp_path)
    alone = np.concatenate([function(model, x[None]) for x in valid["x"]])
    assert np.mean((alone - valid["y"]) ** 2) == pytest.approx(result["valid"]["loss"], rel=1e-5)


def test_a_selection_metric_that_starts_undefined_is_beaten(tmp_path):
    class Undefined(Ridge):
        select_by = "f1_macro"

        def validate(self, params, state, step):
            return state, {"loss": 1.0, "f1_macro": [np.nan, 0.5, 0.7, np.nan][step]}

    assert seqjax.train(Undefined(), tmp_path, steps=3, schedule="plateau")["step"] == 2


def test_predict_gets_optional_arrays_and_a_parents_batch_loss_is_kept(tmp_path):
    class Raised(Ridge):
        def batch_loss(self, params, batch, key, shares):
            value, metrics = super().batch_loss(params, batch, key, shares)
            return value + 1000, metrics

    class Child(Raised):
        def loss(self, params, batch, key):
            return jnp.sum(batch["x"] * params["w"][None], 1) * 0

        def predict(self, params, x, y=None):
            return y

    assert seqjax.train(Child(), tmp_path, steps=1)["valid"]["loss"] == 1000
    assert_close(seqjax.load(tmp_path, task=Child)[0].trained.predict(rows(4, 0)), rows(4, 0)["y"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"select_by": "mae"}, "its best checkpoint has the lowest loss"),
        ({"batch": lambda self, index: rows(4, index + 1)}, "the drawn data differs"),
        ({"limit": np.inf}, "it has --limit=0.5, not --limit=inf"),
        ({"extra": 1e-3}, "another loss"),
        ({"squash": staticmethod(jax.nn.relu)}, "another loss"),
    ],
)
def test_a_resume_refuses_small_changes(members, message, tmp_path):
    def task(limit=0.5, **changes):
        @dataclasses.dataclass(frozen=True)
        class Base(Ridge):
            limit: float = np.inf
            extra, squash, predict = 0.0, staticmethod(jnp.tanh), seqjax.Task.predict

            def batch(self, index):
                return rows(4, index)

            def loss(self, params, batch, key):
                error = self.squash(batch["x"] @ params["w"] + params["b"]) - 10 * batch["y"]
                return error**2 + self.extra * jnp.sum(params["w"] ** 2), {"mae": jnp.abs(error)}

        return type("Edited", (Base,), changes)(limit=limit)

    seqjax.train(task(), tmp_path, steps=1)
    with pytest.raises(UsageError, match=message):
        seqjax.train(task(**members), tmp_path, steps=1)


@pytest.mark.slow
def test_data_is_read_once_and_a_run_holds_none(tmp_path):
    reads = []

    @dataclasses.dataclass(frozen=True)
    class Sized(Ridge):
        people: object = None

        def data(self):
            reads.append(x := jax.random.normal(jax.random.key(0), (12, 3)))
            return {name: {"x": x, "y": x[:, 0]} for name in ("train", "valid")}

        def init(self, key):
            return {"w": jnp.zeros(self.splits["train"]["x"].shape[1]), "b": 0.0}

        def default_config(self):
            return dataclasses.replace(super().default_config(), batch_size=3)

        def loss(self, params, batch, key):
            return super().loss(params, batch, key)[0], {"rows": len(batch["y"])}

    seqjax.train(task := Sized(people=[{"name": "Ada"}]), tmp_path, steps=1)
    assert len(reads) == 1 and logged(tmp_path)[-1]["rows"] == 3
    assert seqjax.load(tmp_path, task=task) and "Ada" not in (tmp_path / "run.json").read_text()


def error_of(self, params, batch):
    return self.predict(params, batch["x"]) - batch["y"]


WRONG = [
    (
        "data",
        lambda self: rows(3, 0),
        r"data returned a dict of 'x', 'y'; expected .* \"train\" and \"valid\"",
    ),
    ("data", lambda self: {"train": rows(3, 0), "val": rows(3, 0)}, "data returned a dict of 'train', 'val'"),
    (
        "data",
        lambda self: {"train": rows(3, 0) | {"y": np.ones(2)}, "valid": rows(3, 0)},
        r"3 rows as .*'x'.* and 2 rows",
    ),
    (
        "data",
        lambda self: {"train": rows(3, 0), "valid": rows(0, 0)},
        r"data returned no rows as \['valid'\]",
    ),
    (
        "data",
        lambda self: {"train": {"x": [1.0]}, "valid": rows(3, 0)},
        "data returned a value of type float",
    ),
    ("data", lambda self: {"train": np.array(["a"]), "valid": rows(3, 0)}, "data returned an array of <U1"),
    ("data", lambda self: dict.fromkeys(["train", "valid"], np.full(2, 2**40)), "int32 cannot hold"),
    ("batch", lambda self, index: rows(4, None), "batch returned two different batches"),
    ("learning_rate", 0.5, "learning_rate would not set --learning_rate"),
    ("data", seqjax.Task.data, r"has no method data"),
    ("init", lambda self, key: None, "init returned None; expected a pytree"),
    (
        "init",
        lambda self, key: {"params": jnp.ones(2), "batch_stats": jnp.ones(2)},
        "init returned .* init_state",
    ),
    ("init", lambda self, key: {"a.b": jnp.ones(2), "a": {"b": jnp.ones(2)}}, "two arrays whose path is a.b"),
    ("loss", seqjax.Task.loss, "has no method loss"),
    ("loss", lambda self, params, batch: 0, r"loss takes \(params, batch\); expected \(params, batch, key\)"),
    ("loss", lambda self, p, b, k: None, "loss returned None"),
    (
        "loss",
        lambda self, p, b, k: error_of(self, p, b).mean(),
        "loss returned a scalar of float32.* batch_loss",
    ),
    (
        "loss",
        lambda self, p, b, k: error_of(self, p, b)[:, None],
        r"loss returned .* \(4, 1\); expected .* \(4,\)",
    ),
    ("loss", lambda self, p, b, k: error_of(self, p, b) > 0, "loss returned an array of bool"),
    ("loss", lambda self, p, b, k: (error_of(self, p, b), b["y"]), r"loss returned \(an array.*; an array"),
    (
        "loss",
        lambda self, p, b, k: (error_of(self, p, b), {"x": b["x"]}),
        r"loss returned .* \(4, 3\) as 'x'",
    ),
    (
        "loss",
        lambda self, p, b, k: (error_of(self, p, b), {"step": 1}),
        "loss returned a metric named 'step'",
    ),
    ("loss", lambda self, p, b, k: jax.random.normal(k, (len(b["y"]),)), "when its key was None"),
    ("loss", lambda self, p, b, k, state: (error_of(self, p, b), {}), "loss returned .* the next state"),
    (
        "loss",
        lambda self, p, b, k, state: (error_of(self, p, b), {}, 1.0),
        "loss returned 1 leaves in its state",
    ),
    (
        "loss",
        lambda self, p, b, k, carry: (error_of(self, p, b), {}, b["y"]),
        "loss returned .* as its carry",
    ),
    ("batch_loss", lambda self, p, b, k, weights: error_of(self, p, b), "batch_loss returned .* one scalar"),
    ("row_weights", lambda self, batch: batch["x"], r"row_weights returned .* \(4, 3\)"),
    ("initial_carry", lambda self, params, size: jnp.zeros(3), r"initial_carry returned .* \(3,\)"),
    ("batch", lambda self, index: None, "batch returned no rows"),
    ("prepare", lambda self, run: None, "prepare returned None"),
    ("files", lambda self: {"../x": ""}, r"files returned the name '\.\./x'"),
    ("files", lambda self: {"x": 1}, "files returned a value of type int"),
]


@pytest.mark.parametrize(("method", "function", "message"), WRONG, ids=[each[2] for each in WRONG])
def test_a_wrong_task_fails_before_anything_is_written(method, function, message, tmp_path):
    with pytest.raises(UsageError, match=rf"Wrong.*{message}"):
        seqjax.train(type("Wrong", (Ridge,), {method: function})(), tmp_path / "run", batch_size=4, steps=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"evaluate": lambda *_: {"mae": 1}}, "Wrong.evaluate returned a dict of 'mae'"),
        ({"evaluate": lambda *_: {"loss": np.ones(2)}}, r"Wrong.evaluate returned .* \(2,\) as 'loss'"),
        ({"validate": lambda *_: {"loss": 1}}, "Wrong.validate returned a dict of 'loss'"),
        ({"maximize": ("sise",)}, "maximize has 'sise'"),
        ({"select_by": "rmse"}, "select_by is 'rmse'; expected one of loss, mae, size"),
    ],
)
def test_wrong_validation_fails_before_the_first_step(members, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        seqjax.train(type("Wrong", (Ridge,), members)(), tmp_path, steps=1, on_log=pytest.fail)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("reward mean_return iou mIoU mAP@0.5 mrr ndcg@10 rouge2 rougeL spearman dice top5 macro_f1", 1),
        ("score log_likelihood neg_mse negative_recall exact-match r2", 1),
        ("loss dice_loss top5_error return_mae mape wer negative_log_likelihood neg_elbo negative_loss", -1),
        ("kl brier_score mapped topic gap", 0),
    ],
)
def test_a_metrics_name_gives_its_direction_unless_it_is_declared(names, expected):
    assert {name: direction(name) for name in names.split()} == dict.fromkeys(names.split(), expected)
    assert all(direction(name, [name]) == 1 for name in names.split())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sign"), [("reward", -1), ("kl", 1)])
def test_a_usual_name_is_maximised_and_an_unknown_one_is_minimised_aloud(name, sign, tmp_path, caplog):
    def loss(self, params, batch, key):
        losses = Ridge.loss(self, params, batch, key)[0]
        return losses, {name: sign * losses}

    with caplog.at_level(logging.INFO, "seqjax"):
        task = type("Named", (Ridge,), {"select_by": name, "loss": loss})()
        assert seqjax.train(task, tmp_path, steps=3, **SGD)["step"] == 3
    assert (f"Selecting the lowest {name}; name it in `maximize`" in caplog.text) == (name == "kl")


@pytest.mark.slow
def test_init_from_another_size_names_the_settings_that_differ(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Wide(Ridge):
        width: int = 2

        def init(self, key):
            return super().init(key) | {"spare": jnp.zeros(self.width)}

    seqjax.train(Wide(width=4), tmp_path / "a", steps=1)
    with pytest.raises(
        UsageError, match=r"shape \(2,\). The run of --init_from has --width=4, not --width=2$"
    ):
        seqjax.train(Wide(), tmp_path / "b", steps=2, seed=1, init_from=tmp_path / "a")


class Parts(own_tasks.Weighted):
    """Each step has the same twelve rows. Of three batches, the last weighs nothing."""

    def batch(self, index):
        train, count = rows(12, 0), self.config.accumulation_steps
        train["y"][8:] = 0
        return {name: np.split(x, count)[index % count] for name, x in train.items()}


@pytest.mark.slow
def test_accumulated_batches_equal_their_union_whatever_their_rows_weigh(tmp_path):
    for count in (1, 3):
        seqjax.train(Parts(), tmp_path / str(count), steps=3, accumulation_steps=count, **SGD)
    names = "loss", "mae", "grad_norm", "valid_loss"
    found = (np.array([[row[n] for n in names] for row in logged(tmp_path / run)[1:]]) for run in "13")
    assert_close(*found, 1e-5)


@pytest.mark.slow
def test_a_run_that_counted_its_batches_equally_resumes_so(tmp_path):
    settings = SGD | {"accumulation_steps": 3, "eval_every": 1, "log_every": 1}
    seqjax.train(Parts(), tmp_path, steps=1, **settings)
    params, record = seqjax.load(tmp_path)[1], json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"pinned": {"equal_batches": True}}))
    seqjax.train(Parts(), tmp_path, steps=2, **settings)
    task = Parts(config=seqjax.TrainingConfig(accumulation_steps=3))
    means = [
        np.average(task.loss(params, batch, None)[0], weights=np.abs(batch["y"]))
        for batch in map(task.batch, range(2))
    ]
    assert logged(tmp_path)[-1]["loss"] == pytest.approx(sum(means) / 3, rel=1e-5)
