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
from seqjax.training.task import Metrics

_BATCH_STEPS = 2**16


def losses(outputs: jax.Array, targets: ArrayLike) -> jax.Array:
    """`[B, answers]`: squared errors where there is one output, and otherwise cross-entropies."""
    if outputs.shape[-1] == 1:
        return (outputs[..., 0] - targets) ** 2
    return optax.softmax_cross_entropy_with_integer_labels(outputs, jnp.asarray(targets, jnp.int32))


def outputs_of(model: Recall, params: Params, inputs: np.ndarray) -> jax.Array:
    rows = max(1, _BATCH_STEPS // inputs.shape[1])
    return jnp.concatenate([_apply(model, params, inputs[i : i + rows]) for i in range(0, len(inputs), rows)])


def score(model: Recall, params: Params, examples: Examples) -> Metrics:
    outputs = outputs_of(model, params, examples.inputs)
    loss = float(np.mean(np.asarray(losses(outputs, examples.targets), np.float64)))
    if model.outputs == 1:
        return {"loss": loss, "mse": loss}
    return {"loss": loss, "accuracy": float(np.mean(np.argmax(np.asarray(outputs), -1) == examples.targets))}


@functools.partial(jax.jit, static_argnames="model")
def _apply(model: Recall, params: Params, inputs: jax.Array) -> jax.Array:
    return jnp.asarray(model.apply({"params": params}, inputs))
