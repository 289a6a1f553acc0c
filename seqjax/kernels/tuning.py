"""What is fastest, by shape and platform. docs/benchmarks.md gives the reasons for each rule."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from seqjax.cells.base import Cell, Params
from seqjax.cells.inputs import Inputs, leading_shape
from seqjax.memory import tree_bytes

# What launch/tune_accelerator.py measured, by kind of device.
TABLE = Path(__file__).with_name("accelerators.json")

_MEGABYTE = 2**20
_MOST_UNROLLED_STEPS = 16


@dataclasses.dataclass(frozen=True)
class ScanTuning:
    """The choices of the CPU's loop. They change speed, and results by rounding at most."""

    # Whether `project` runs for all steps before the loop, or a step at a time inside it.
    hoist_for_inference: bool = True
    hoist_for_training: bool = True
    # Whether products over all steps see one axis of `T * B` rows.
    flatten_rows: bool = False


def default_platform() -> str:
    """Where computations run unless their inputs say otherwise."""
    device: Any = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def default_device() -> Any:
    return jax.local_devices(backend=default_platform())[0]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def should_fuse(cell: Cell, params: Params, steps: int, batch_size: int) -> bool:
    """Whether the fused kernel is faster than the scan on a CPU."""
    # The kernel's vectors run across units, and the scan's across the batch too.
    if cell.hidden_size <= 8 and batch_size >= 16 * cell.hidden_size:
        return False
    # The kernel packs the weights at every call, which a few steps do not repay.
    weight_bytes = tree_bytes(params)
    if steps == 1:
        return batch_size >= 4 and weight_bytes < 3 * _MEGABYTE
    return weight_bytes < 4 * _MEGABYTE or steps >= 16 or steps * batch_size >= 64


def should_chunk(steps: int) -> bool:
    """Whether a CPU runs a matrix state faster as GEMMs than step by step in the fused kernel."""
    return steps >= 4


def should_fuse_pointwise(steps: int, batch_size: int) -> bool:
    """The kernel gives a row to one thread, where XLA shares it out at about half the speed."""
    return steps * batch_size >= 256 and 2 * batch_size > usable_cores()


def has_a_matrix_state(cell: Cell, params: Params) -> bool:
    """Whether its carry is so much larger than its output that saving it at every step would dominate."""
    carry = jax.eval_shape(lambda params: cell.initial_carry(params, (1,)), params)
    return any(x.size >= 6 * cell.hidden_size > 0 for x in jax.tree.leaves(carry))


def checkpoint_interval(steps: int, batch_size: int) -> int | None:
    """√T steps need the least memory. The kernel's GEMMs want 256 rows."""
    if jax.export.is_symbolic_dim(steps) or jax.export.is_symbolic_dim(batch_size):
        return None
    size = max(math.isqrt(steps), 256 // max(batch_size, 1), 1)
    return size if size < steps else None


def should_fuse_stream(params: Params, batch_size: int) -> bool:
    """A smaller step takes about as long as JAX's dispatch, and the kernel needs microseconds to start."""
    return batch_size * tree_bytes(params) >= _MEGABYTE // 2


def should_fuse_softmax(tokens: int, words: int) -> bool:
    """The kernel shares out words between its threads, and packs the tokens for them to reuse."""
    return words >= 384 and tokens >= 12


def prefers_associative(cell: Cell, shape: tuple[int, ...]) -> bool:
    """Whether the associative scan won on this device, at the measured shape nearest to `[T, ..., D]`."""
    return _winner("linear", cell, shape, lambda steps, rows, size: (steps, rows * size)) == "associative"


def prefers_chunkwise(cell: Cell, shape: tuple[int, ...]) -> bool:
    """Whether the chunkwise form of a matrix state did."""
    return _winner("matrix", cell, shape, lambda *sizes: sizes) == "chunkwise"


def prefers_fused(cell: Cell, shape: tuple[int, ...]) -> bool:
    """Whether the GPU kernel did, for every cell that was measured there."""
    return _winner("fused", cell, shape, lambda *sizes: sizes) == "fused"


def _winner(
    entry: str, cell: Cell, shape: tuple[int, ...], sizes: Callable[..., Sequence[int]]
) -> str | None:
    """Shapes are near if the `sizes` of their steps, rows and hidden units are, on a log scale."""
    winners = _measured().get(entry)
    if not winners or any(map(jax.export.is_symbolic_dim, shape)) or not math.prod(shape):
        return None

    def point(*shape: int) -> list[float]:
        return list(map(math.log, sizes(*shape)))

    wanted = point(shape[0], math.prod(shape[1:-1]), cell.hidden_size)
    return winners[min(winners, key=lambda name: math.dist(wanted, point(*map(int, name.split("x")))))]


def tune_scan(cell: Cell, params: Params, xs: Inputs) -> ScanTuning:
    """The choices for `xs` of shape `[T, ..., D]`."""
    if any(jax.export.is_symbolic_dim(size) for x in jax.tree.leaves(xs) for size in x.shape):
        return ScanTuning()
    if default_platform() != "cpu":
        return ScanTuning()
    batch_size = math.prod(leading_shape(xs)[1:])
    projected_bytes = tree_bytes(jax.eval_shape(cell.project, params, xs))
    # Hoisting saves reading the input weights at every step, and costs an array of all steps' projections.
    weight_bound = batch_size == 1 or (batch_size <= 32 and tree_bytes(params) > 4 * _MEGABYTE)
    small = projected_bytes < 8 * _MEGABYTE
    return ScanTuning(
        hoist_for_inference=weight_bound or (small and projected_bytes <= tree_bytes(xs)),
        hoist_for_training=weight_bound or small,
        # Merging time with a batch axis that may be sharded would gather the batch.
        flatten_rows=jax.device_count() == 1,
    )


def most_unrolled_steps() -> int:
    """How many copies of its step an accelerator's loop may hold. Each costs compile time."""
    return _measured().get("scan", {}).get("unroll", _MOST_UNROLLED_STEPS)


def _measured() -> dict[str, Any]:
    """The table's entry for the default device. A kind that was never measured has none."""
    return {} if default_platform() == "cpu" else _table().get(default_device().device_kind, {})


@functools.cache
def _table() -> dict[str, Any]:
    return json.loads(TABLE.read_bytes())
