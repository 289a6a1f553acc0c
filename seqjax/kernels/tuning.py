"""How to lay out a scan, by shape and platform. docs/benchmarks.md gives the reasons for each rule."""

import dataclasses
import math
from typing import Any

import jax

from seqjax.cells.base import Cell, Params

_MEGABYTE = 2**20


@dataclasses.dataclass(frozen=True)
class ScanPlan:
    """Choices that change speed, and results by rounding at most."""

    # Whether `project` runs for all steps before the loop, or a step at a time inside it.
    hoist_for_inference: bool = True
    hoist_for_training: bool = True
    # Whether products over all steps see one axis of `T * B` rows.
    flatten_rows: bool = False
    unroll: int = 1


def default_platform() -> str:
    """Where computations run unless their inputs say otherwise."""
    device: Any = jax.default_device.value
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def plan_scan(cell: Cell, params: Params, xs: jax.Array) -> ScanPlan:
    """The plan for `xs` of shape `[T, ..., D]`."""
    if default_platform() != "cpu" or any(map(jax.export.is_symbolic_dim, xs.shape)):
        return ScanPlan()
    batch_size = math.prod(xs.shape[1:-1])
    projected_bytes = _bytes(jax.eval_shape(cell.project, params, xs))
    # Hoisting saves reading the input weights at every step, and costs an array of all steps' projections.
    weight_bound = batch_size == 1 or (batch_size <= 32 and _bytes(params) > 4 * _MEGABYTE)
    small = projected_bytes < 8 * _MEGABYTE
    return ScanPlan(
        hoist_for_inference=weight_bound or (small and projected_bytes <= _bytes(xs)),
        hoist_for_training=weight_bound or small,
        # Merging time with a batch axis that may be sharded would gather the batch.
        flatten_rows=jax.device_count() == 1,
    )


def _bytes(tree: Any) -> int:
    return sum(jax.typeof(leaf).size * jax.typeof(leaf).dtype.itemsize for leaf in jax.tree.leaves(tree))
