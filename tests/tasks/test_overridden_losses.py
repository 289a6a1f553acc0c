"""A flag of a built-in loss is applied around a subclass's, or else refused."""

import jax
import numpy as np
import optax
import pytest

import seqjax
from seqjax.errors import UsageError
from seqjax.tasks import classifier, forecaster, lm
from seqjax.training import objective
from seqjax.training.preparing import prepared
from seqjax.training.run_directory import RunDirectory
from tests import labelled, sequences, texts

pytestmark = pytest.mark.slow

REGULARISED = {"output_dropout": 0.4, "activation_penalty": 2.0, "temporal_penalty": 3.0}
SAMPLED = {"softmax_samples": 3, "batch_size": 1, "sequence_length": 4}  # fewer than the vocabulary


class Plain(lm.Task):
    def loss(self, params, batch, key, carry):
        model = self.bound(params, key)
        carry, states = self.read_window(model, batch, carry)
        nats = optax.softmax_cross_entropy_with_integer_labels(model.logits(states), batch.targets)
        return nats.mean(-1), {}, carry


class OnLoss(lm.Task):
    def loss(self, params, batch, key, carry):
        return super().loss(params, batch, key, carry)


class OnBatchLoss(lm.Task):
    def batch_loss(self, params, batch, key, weights, carry):
        return super().batch_loss(params, batch, key, weights, carry)


class Penalising(lm.Task):
    def loss(self, params, batch, key, carry):
        nats, metrics, following = super().loss(params, batch, key, carry)
        states = self.read_window(self.bound(params, key), batch, carry)[1]
        return nats + self.config.activation_penalty * (states**2).mean((1, 2)), metrics, following


class Direct(lm.Task):
    def loss(self, params, batch, key, carry):
        logits = self.bound(params)(batch.inputs)[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean(-1), {}, carry


class Unsmoothed(classifier.Task):
    def loss(self, params, batch, key):
        logits = self.outputs(params, batch.inputs, key)[:, 0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)


class Doubled(classifier.Task):
    def loss(self, params, batch, key):
        return 2 * super().loss(params, batch, key)[0]


class Cubed(forecaster.Task):
    def loss(self, params, batch, key):
        return (abs(self.bound(params)(batch.inputs, True) - batch.future_targets) ** 3).mean((1, 2))


def first_loss(task, folder):
    task = prepared(task, RunDirectory(folder / "none"))[0]

    def loss(key, batch):
        packed, rows = task._packing.init(key), task.config.batch_size
        carry = task.initial_carry(task._packing.unpack(*packed)[0], rows)
        return objective.loss_of(task, *packed, carry, objective.Padded(batch, rows), key)[0]

    return float(jax.jit(loss)(jax.random.key(1), task._first_batch()))


@pytest.fixture
def book(tmp_path):
    return texts.write(tmp_path / "book.txt", texts.sentences(100))


@pytest.fixture
def table(tmp_path):
    return texts.write(tmp_path / "rows.csv", labelled.as_csv(labelled.rows(60)))


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_a_language_models_flags_apply_once(kind, book, tmp_path):
    config = texts.config(train=book, objective=kind, **REGULARISED)
    expected = first_loss(lm.Task(config), tmp_path)
    for task in (Plain, OnLoss, OnBatchLoss):
        assert first_loss(task(config), tmp_path) == pytest.approx(expected, rel=1e-5)


def test_a_setting_that_the_loss_reads_is_left_to_it(book, tmp_path):
    config = texts.config(train=book, dropout=0, activation_penalty=20)
    assert first_loss(Penalising(config), tmp_path) == pytest.approx(first_loss(lm.Task(config), tmp_path))


def test_a_masked_run_trains_and_loads(book, tmp_path):
    seqjax.train(Plain(texts.config(train=book, objective="masked", steps=2)), tmp_path / "run")
    assert isinstance(lm.load(tmp_path / "run").task, Plain)
    assert RunDirectory(tmp_path / "run").record()["implementation"]


def test_what_cannot_apply_to_a_language_model_is_refused(book, tmp_path):
    with pytest.raises(UsageError, match=r"^--softmax_samples=3 would do nothing, since Plain.loss"):
        first_loss(Plain(texts.config(train=book, **SAMPLED)), tmp_path)
    with pytest.raises(UsageError, match=r"^--dropout=0.1 --temporal_penalty=1.0 would do nothing"):
        first_loss(Direct(texts.config(train=book, temporal_penalty=1)), tmp_path)
    with pytest.raises(UsageError, match="would see its targets"):
        first_loss(Direct(texts.config(train=book, objective="masked", dropout=0)), tmp_path)
    assert np.isfinite(first_loss(OnBatchLoss(texts.config(train=book, **SAMPLED)), tmp_path))


def test_a_classifiers_flags_apply_once_or_are_refused(table, tmp_path):
    flags = {"train": table, "ngrams": 0, "adversarial": 2.0, "class_weights": ("007=5",)}
    plain, smoothed = (labelled.config(**flags, label_smoothing=share) for share in (0, 0.3))
    expected = [first_loss(classifier.Task(config), tmp_path) for config in (plain, smoothed)]
    assert first_loss(Unsmoothed(plain), tmp_path) == pytest.approx(expected[0], rel=1e-5)
    assert first_loss(Doubled(smoothed), tmp_path) == pytest.approx(2 * expected[1], rel=1e-5)
    with pytest.raises(UsageError, match=r"^--label_smoothing=0.3 would do nothing"):
        first_loss(Unsmoothed(smoothed), tmp_path)


def test_an_idle_default_is_recorded_as_off(table, cli, tmp_path):
    command = "train", f"--task={__name__}:Unsmoothed", *labelled.flags(train=table, steps=2)
    assert "would do nothing" in cli(*command, "--label_smoothing=0.1", f"--workdir={tmp_path}/a")[2]
    assert cli(*command, f"--workdir={tmp_path}/a")[0] == 0
    assert RunDirectory(tmp_path / "a").record()["settings"]["label_smoothing"] == 0
    status, _, log = cli("train", f"--flagfile={tmp_path}/a/flags.cfg", f"--workdir={tmp_path}/a")
    assert status == 0, log


def test_a_forecasters_idle_flags_are_refused_and_its_own_flagfile_is_not(cli, tmp_path):
    np.savetxt(path := tmp_path / "a.csv", np.sin(np.arange(200)), header="y", comments="")
    with pytest.raises(UsageError, match=r"^--dropout=0.2 --loss=mae would do nothing"):
        first_loss(Cubed(sequences.forecasting(train=path, loss="mae", dropout=0.2)), tmp_path)
    seqjax.train(Cubed(sequences.forecasting(train=path, steps=2)), tmp_path / "run")
    status, _, log = cli("train", f"--flagfile={tmp_path}/run/flags.cfg", f"--workdir={tmp_path}/again")
    assert status == 0 and "time steps/s" in log, log
