"""What a user's task computes for fixed inputs, by which a run notices that its code has changed.

The inputs are random, in the shapes and ranges of a batch. So the run holds no row, and needs no data.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.errors import is_out_of_memory
from seqjax.models.cell_outputs import Outputs, alike_everywhere, random_parameters, summary
from seqjax.training import objective
from seqjax.training.outlines import ROWS, drawn, outline
from seqjax.training.task import Task

# Factors on the parameters and on the inputs. Larger parameters show a nonlinearity, and still let rounding
# errors fade. Small inputs show a penalty that the error on random rows would hide.
_SCALES = {"": (1, 1), " with larger parameters": (3, 1), " with small inputs": (3, 0.01)}


def task_outputs(task: Task, batch: Any, training: bool) -> Outputs:
    """`batch` is an outline. The loss under `training`, with a key, matters only to a resume."""
    # In float32, whose rounding hides no change, and alike for every seed.
    task, outputs = task._with(dataclasses.replace(task.config, dtype="float32", seed=0)), {}

    def loss(key: Any) -> Callable[[Any, Any], Any]:
        def compute(packed: Any, inputs: Any) -> Any:
            carry = task.initial_carry(task._packing.unpack(*packed)[0], ROWS)
            value, outcome = objective.loss_of(
                task, packed[0], packed[1], carry, objective.Padded(inputs, ROWS), key
            )
            return value, outcome.metrics["loss"]  # What is minimised, and what is reported.

        return jax.jit(compute)

    with alike_everywhere():
        cases = {"loss": loss(None), "predictions": lambda *given: task._programs.predict(None, *given)}
        cases |= {"training loss": loss(jax.random.key(0))} if training else {}
        weights, buffers = task._packing.abstract
        weights, buffers = random_parameters(weights, "weak"), random_parameters(buffers, "positive")
        for (name, compute), (label, (gain, loudness)) in itertools.product(cases.items(), _SCALES.items()):
            packed = _scaled(weights, gain), buffers
            try:
                found = jax.tree.leaves(compute(packed, _scaled(drawn(batch, "inputs"), loudness)))
            except Exception as error:  # It is the user's code, on inputs that it may refuse.
                if is_out_of_memory(error) or isinstance(error, OSError):
                    raise
                continue
            # Rounding can flip a whole number, such as an argmax.
            outputs[name + label] = [
                summary(np.asarray(x)) for x in found if jnp.issubdtype(x.dtype, jnp.inexact)
            ]
    return {name: rows for name, rows in outputs.items() if rows}


def shared_outline(task: Task) -> Any:
    """Of seed 0's first batch, so that a report can tell whether the seeds of a setting ran the same code."""
    return outline(task._with(dataclasses.replace(task.config, seed=0))._first_batch())


def _scaled(tree: Any, factor: float) -> Any:
    def scale(x: Any) -> Any:
        return (np.asarray(x) * factor).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x

    return jax.tree.map(scale, tree)
