import jax
import numpy as np
from scipy.special import log_softmax

from seqjax.tasks import classifier
from seqjax.training.run_directory import RunDirectory
from tests.labelled import config

TEXTS = ["a b c", "d", "", "b a"]


def task_and_batch(labels, tmp_path, **settings):
    rows = (TEXTS, labels)
    plain = {"model": "linear", "embedding_size": 3, "dropout": 0, "word_dropout": 0}
    task = classifier.Task(config=config(**plain | settings), in_memory={"train": rows, "valid": rows})
    task = task.prepare(RunDirectory(tmp_path))
    rng, shapes = np.random.default_rng(0), jax.eval_shape(task.init, jax.random.key(0))
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype), shapes)
    return task, params, task.rows(np.arange(4), 3)


def test_the_adversary_moves_each_row_by_its_share_straight_against_the_label(tmp_path):
    task, params, batch = task_and_batch([0, 1, 1, 0], tmp_path, adversarial=0.5, label_smoothing=0.2)
    (bias, kernel), expected = params["network"]["output"].values(), []
    for tokens, length, label in zip(batch.inputs.tokens, batch.inputs.lengths, batch.labels, strict=True):
        xs, against = params["embedding"][tokens[:length]], kernel[:, 1 - label] - kernel[:, label]
        xs = xs + 0.5 * np.linalg.norm(xs) * against / np.linalg.norm(against) / max(length, 1)
        log_p = log_softmax(xs.sum(0) / max(length, 1) @ kernel + bias)
        expected.append(-0.9 * log_p[label] - 0.1 * log_p[1 - label])
    np.testing.assert_allclose(jax.jit(task.loss)(params, batch, jax.random.key(1))[0], expected, 1e-5)


def test_the_loss_gives_the_accuracy_and_each_heads_part(tmp_path):
    task, params, batch = task_and_batch([0, 1, 1, 1], tmp_path, ngrams=2, class_weights="balanced")
    losses, metrics = jax.jit(task.loss)(params, batch, None)
    network, ngrams = np.moveaxis(jax.jit(task.outputs)(params, batch.inputs), 1, 0)
    one_hot, weights = np.eye(2)[batch.labels], np.array([2, 2 / 3, 2 / 3, 2 / 3])
    entropy = -((0.9 * one_hot + 0.05) * log_softmax(network, axis=1)).sum(1)
    hinge = (np.maximum(0, 1 - (2 * one_hot - 1) * ngrams / 4) ** 2).sum(1) / 2
    np.testing.assert_allclose(metrics["network_loss"], weights * entropy, 1e-5)
    np.testing.assert_allclose(metrics["ngram_loss"], weights * hinge, 1e-5)
    np.testing.assert_allclose(losses, weights * (entropy + hinge), 1e-5)
    assert metrics["accuracy"].tolist() == ((network + ngrams).argmax(1) == batch.labels).tolist()


def test_regression_minimises_each_heads_squared_error_in_variances(tmp_path):
    labels = np.array([10, 20.5, 30, 70])
    task, params, batch = task_and_batch(labels, tmp_path, ngrams=1, regression=True)
    predictions = labels.mean() + labels.std() * jax.jit(task.outputs)(params, batch.inputs)[..., 0]
    expected = ((predictions - labels[:, None]) ** 2).sum(1) / labels.var()
    np.testing.assert_allclose(jax.jit(task.loss)(params, batch, None)[0], expected, 1e-4)
