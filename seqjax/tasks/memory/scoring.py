"""Losses and metrics on the memory problems."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from seqjax.cells.base import Params
from seqjax.models.recall import Recall
from seqjax.tasks.memory.problems import Examples
from seqjax.training.evaluation import map_batches
from seqjax.training.task import Metrics

_BATCH_STEPS = 2**16


def losses(outputs: jax.Array, targets: ArrayLike) -> jax.Array:
    """`[B, answers]`: squared errors where there is one output, and otherwise cross-entropies."""
    if outputs.shape[-1] == 1:
        return (outputs[..., 0] - targets) ** 2
    return optax.softmax_cross_entropy_with_integer_labels(outputs, jnp.asarray(targets, jnp.int32))


def outputs_of(model: Recall, params: Params, inputs: np.ndarray) -> np.ndarray:
    rows = max(1, _BATCH_STEPS // inputs.shape[1])
    found = map_batches(_apply, model, params, range(0, len(inputs), rows), lambda i: (inputs[i : i + rows],))
    return np.concatenate([outputs for _, outputs in found])


def score(model: Recall, params: Params, examples: Examples) -> Metrics:
    outputs = outputs_of(model, params, examples.inputs)
    loss = float(np.mean(np.asarray(losses(jnp.asarray(outputs), examples.targets), np.float64)))
    if model.outputs == 1:
        return {"loss": loss, "mse": loss}
    return {"loss": loss, "accuracy": float(np.mean(outputs.argmax(-1) == examples.targets))}


@functools.partial(jax.jit, static_argnames="model")
def _apply(model: Recall, params: Params, inputs: jax.Array) -> jax.Array:
    return jnp.asarray(model.apply({"params": params}, inputs))
