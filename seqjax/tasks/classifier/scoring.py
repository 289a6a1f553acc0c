"""A classifier's probabilities, and the metrics that follow from them."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import numpy as np
from scipy import optimize, special

from seqjax.cells.base import Params
from seqjax.data.batching import scoring_batches
from seqjax.models.classifier import Classifier, Inputs
from seqjax.tasks.classifier.preprocessor import Examples, Preprocessor
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics

# How many rows' worth of evidence it takes to move the blend from equal shares.
_BLEND_PRIOR = 2.0


def head_logits(
    model: Classifier,
    params: Params,
    preprocessor: Preprocessor,
    examples: Examples,
    rows: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Positions among `rows` (by default all), in no order, with their logits `[n, heads, classes]`."""
    rows = np.arange(len(examples)) if rows is None else rows
    lengths = examples.sequences.lengths[rows]
    batches = scoring_batches(lengths, preprocessor.max_length, model.pooling == "concat")

    def inputs(batch: tuple[np.ndarray, int, int]) -> tuple[Inputs]:
        return (preprocessor.inputs(examples, rows[batch[0]], batch[2]),)

    for (batch, real, _), logits in map_batches(_apply, model, params, batches, inputs):
        yield batch[:real], np.asarray(logits, np.float64)[:real]


@functools.partial(jax.jit, static_argnames="model")
def _apply(model: Classifier, params: Params, inputs: Inputs) -> jax.Array:
    return jax.numpy.asarray(model.apply({"params": params}, inputs))


def log_probabilities(logits: np.ndarray, blend: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # The training loop reports a model that has diverged.
        return special.log_softmax((logits * np.asarray(blend)[:, None]).sum(axis=1), axis=-1)


def fit_blend(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A weight for each head that minimises the loss. For one head, this is temperature scaling."""
    equal, rows = np.full(logits.shape[1], 1 / logits.shape[1]), np.arange(len(labels))

    def objective(blend: np.ndarray) -> tuple[float, np.ndarray]:
        log_p, shift = log_probabilities(logits, blend), blend - equal
        gradients = np.einsum("nhc,nc->nh", logits, np.exp(log_p)) - logits[rows, :, labels]
        value = -weights @ log_p[rows, labels] + _BLEND_PRIOR * shift @ shift / 2
        return value, weights @ gradients + _BLEND_PRIOR * shift

    # No head is turned off altogether, so that a lone one always keeps its ranking.
    bounds = [(0.01, None)] * len(equal)
    return optimize.minimize(objective, equal, jac=True, method="L-BFGS-B", bounds=bounds).x.astype(
        np.float32
    )


@dataclasses.dataclass(eq=False)
class Scores:
    """What the metrics need of the rows. They depend neither on the rows' order nor on their batches."""

    confusion: np.ndarray  # [true class, predicted class]
    batches: list[tuple[np.ndarray, np.ndarray]]  # each row's true class, and its loss in nats

    @classmethod
    def empty(cls, classes: int) -> "Scores":
        return cls(np.zeros((classes, classes), np.int32), [])

    def add(self, log_p: np.ndarray, labels: np.ndarray) -> None:
        np.add.at(self.confusion, (labels, log_p.argmax(axis=1)), 1)
        self.batches.append((labels, -log_p[np.arange(len(labels)), labels]))

    def metrics(self) -> Metrics:
        accuracy, macro_f1 = accuracy_and_macro_f1(self.confusion)
        return {"loss": self.loss(np.ones(len(self.confusion))), "accuracy": accuracy, "macro_f1": macro_f1}

    def loss(self, class_weights: np.ndarray) -> float:
        labels, nats = map(np.concatenate, zip(*self.batches, strict=True))
        # An exact sum, since training scores rows by length and `evaluate` in the file's order.
        return math.fsum(class_weights[labels] * nats) / float(class_weights @ self.confusion.sum(axis=1))


def class_scores(confusion: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's precision, recall and F1. What would be 0 / 0 is 0."""
    right, true, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    return right / predicted.clip(min=1), right / true.clip(min=1), 2 * right / (true + predicted).clip(min=1)


def classes_present(confusion: np.ndarray) -> np.ndarray:
    return np.flatnonzero(confusion.sum(axis=0) + confusion.sum(axis=1))


def accuracy_and_macro_f1(confusion: np.ndarray) -> tuple[float, float]:
    """F1 is averaged over the classes that are some row's label or prediction."""
    f1 = class_scores(confusion)[2][classes_present(confusion)]
    return float(confusion.trace() / confusion.sum()), float(f1.mean())


def majority_confusion(confusion: np.ndarray, training_counts: np.ndarray) -> np.ndarray:
    """The confusion on the same rows of always answering with training's commonest class."""
    baseline = np.zeros_like(confusion)
    baseline[:, training_counts.argmax()] = confusion.sum(axis=1)
    return baseline
