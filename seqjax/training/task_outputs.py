"""What a user's task computes for fixed inputs, by which a run notices that its code has changed.

The inputs are random, in the shapes and ranges of a batch. So the run holds no row, and needs no data.
"""

import collections
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.errors import is_out_of_memory
from seqjax.models.cell_outputs import Outputs, alike_everywhere, draw, random_parameters, summary
from seqjax.training import objective, splits, task_settings
from seqjax.training.task import Task

_ROWS = 2


def outline(tree: Any) -> Any:
    """A batch's structure as JSON, with each array's shape, type and range. Other nodes are left out."""
    if isinstance(tree, np.ndarray | np.generic | jax.Array):
        values = np.asarray(tree).real.astype(float)
        values = values[np.isfinite(values)]
        # Whole numbers are enough to keep an index, or the argument of a logarithm, within its range.
        low, high = (np.floor(values.min()), np.ceil(values.max())) if values.size else (0, 0)
        shape = [_ROWS, *tree.shape[1:]] if tree.ndim else []
        return {"shape": shape, "dtype": tree.dtype.name, "range": [low, high]}
    if hasattr(tree, "_asdict"):
        return {
            "tuple": f"{type(tree).__module__}:{type(tree).__name__}",
            "items": outline(tree._asdict())["items"],
        }
    if isinstance(tree, Mapping):
        return {"items": [[name, outline(each)] for name, each in tree.items()]}
    return [outline(each) for each in tree] if isinstance(tree, tuple | list) else None


def task_outputs(task: Task, batch: Any, training: bool) -> Outputs:
    """`batch` is an outline. The loss under `training`, with a key, matters only to a resume."""
    # In float32, whose rounding hides no change, and alike for every seed.
    task, outputs = (
        dataclasses.replace(task, config=dataclasses.replace(task.config, dtype="float32", seed=0)),
        {},
    )

    def loss(key: Any) -> Callable[[Any, Any], Any]:
        def compute(packed: Any, inputs: Any) -> Any:
            carry = task.initial_carry(task._packing.unpack(*packed)[0], _ROWS)
            value, outcome = objective.loss_of(
                task, packed[0], packed[1], carry, objective.Padded(inputs, _ROWS), key
            )
            return value, outcome.metrics["loss"]  # What is minimised, and what is reported.

        return jax.jit(compute)

    with alike_everywhere():
        cases = {"loss": loss(None), "predictions": lambda *given: task._programs.predict(None, *given)}
        cases |= {"training loss": loss(jax.random.key(0))} if training else {}
        weights, buffers = task._packing.abstract
        packed = random_parameters(weights, "weak"), random_parameters(buffers, "positive")
        for name, compute in cases.items():
            try:
                found = jax.tree.leaves(compute(packed, _drawn(batch, "inputs")))
            except Exception as error:  # It is the user's code, on inputs that it may refuse.
                if is_out_of_memory(error):
                    raise
                continue
            # Rounding can flip a whole number, such as an argmax.
            outputs[name] = [summary(np.asarray(x)) for x in found if jnp.issubdtype(x.dtype, jnp.inexact)]
    return {name: rows for name, rows in outputs.items() if rows}


def shared_outline(task: Task) -> Any:
    """Of seed 0's first batch, so that a report can tell whether the seeds of a setting ran the same code."""
    copy = task_settings.with_config(task, dataclasses.replace(task.config, seed=0))
    vars(copy).pop("order", None)
    return outline(first_rows(copy))


def first_rows(task: Task) -> Any:
    batch = task.batch(0)
    return splits.take(batch, np.arange(splits.count_rows(batch)))


def _drawn(node: Any, name: str) -> Any:
    if node is None or isinstance(node, list):
        return node and tuple(_drawn(each, f"{name}.{index}") for index, each in enumerate(node))
    if "shape" in node:
        (low, high), dtype = node["range"], jnp.dtype(node["dtype"])
        values = low + (high - low) * (draw(name, tuple(node["shape"])) / 12**0.5 + 0.5)
        return np.asarray(values if jnp.issubdtype(dtype, jnp.inexact) else np.round(values)).astype(dtype)
    items = {key: _drawn(each, f"{name}.{key}") for key, each in node["items"]}
    if "tuple" not in node:
        return items
    # A run decides no import, and can have nothing called but a named tuple.
    module, _, label = node["tuple"].partition(":")
    found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(label)
    if not (
        isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", ()) == (*items,)
    ):
        found = cast(Any, collections.namedtuple)("Batch", items)
    return found(*items.values())
