"""What is fastest, by shape and platform. docs/benchmarks.md gives the reasons for each rule."""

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
    # Steps in one turn of the loop.
    unroll: int = 1
    # Whether the backward pass recomputes all but the matrix products, or only the cheapest arithmetic.
    store_only_products: bool = False


def default_platform() -> str:
    """Where computations run unless their inputs say otherwise."""
    device: Any = jax.default_device.value
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def kernel_pays(cell: Cell, params: Params, steps: int, batch_size: int) -> bool:
    """Whether the fused kernel is faster than the scan on a CPU."""
    # The kernel's vectors run across units, and the scan's across the batch too.
    if cell.hidden_size <= 8 and batch_size >= 16 * cell.hidden_size:
        return False
    # The kernel packs the weights at every call, which a few steps do not repay.
    weight_bytes = _bytes(params)
    if steps == 1:
        return batch_size >= 4 and weight_bytes < 3 * _MEGABYTE
    return weight_bytes < 4 * _MEGABYTE or steps >= 16 or steps * batch_size >= 64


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
