"""Which evaluator a call of `unroll` gets."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from seqjax.cells import shapes
from seqjax.cells.base import Carry, Cell, Params
from seqjax.errors import UsageError
from seqjax.kernels import associative, fused, tuning
from seqjax.layers import Bidirectional, Layer, Stack, check_layer

IMPLEMENTATIONS = ("auto", "scan", "fused", "associative")
_OPTIONS_THAT_DO_NOT_MATTER = {"lengths", "mask", "resets", "reverse", "key", "chunk_size"}


def which_implementation(
    layer: Layer,
    params: Params,
    xs: ArrayLike | jax.ShapeDtypeStruct,
    carry: Carry | None = None,
    *,
    implementation: str = "auto",
    time_major: bool = False,
    return_carries: bool = False,
    **options: Any,
) -> str:
    """The evaluator that `unroll` uses on the same arguments: "scan", "fused" or "associative".

    "auto" chooses for each cell, and a layer whose cells differ gives "fused+scan".
    """
    if unknown := options.keys() - _OPTIONS_THAT_DO_NOT_MATTER:
        raise TypeError(f"unroll takes no argument {min(unknown)!r}")
    check_layer("layer", layer)
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"implementation is {implementation!r}; expected one of {', '.join(IMPLEMENTATIONS)}"
        )
    shape = np.shape(xs)
    if len(shape) < 2:
        raise ValueError(f"xs has shape {shape}; expected at least a time axis and a feature axis")
    shapes.check_params(layer, params, "xs", shape[-1])
    if not time_major:
        shape = (shape[-2], *shape[:-2], shape[-1])
    names = {
        choose(cell, weights, shape, implementation, return_carries)
        for cell, weights in _cells(layer, params)
    }
    return "+".join(sorted(names))


def choose(
    cell: Cell, params: Params, shape: tuple[int, ...], implementation: str, return_carries: bool
) -> str:
    """The evaluator for one cell, on inputs of shape `[T, ..., D]`."""
    if implementation == "scan":
        return "scan"
    if implementation == "associative":
        if reason := associative.obstacle(cell):
            raise UsageError(f'implementation "associative" cannot run this call: {reason}')
        return "associative"
    if implementation == "auto" and not associative.obstacle(cell) and tuning.associative_pays(cell, shape):
        return "associative"
    reason = "it does not take return_carries" if return_carries else fused.obstacle(cell, params, shape)
    if implementation == "fused":
        if reason := reason or fused.installation_fault(announce=False):
            raise UsageError(f'implementation "fused" cannot run this call: {reason}')
        return "fused"
    if reason or not tuning.kernel_pays(cell, params, shape[0], math.prod(shape[1:-1])):
        return "scan"
    return "scan" if fused.installation_fault(announce=True) else "fused"


def _cells(layer: Layer, params: Params) -> Iterator[tuple[Cell, Params]]:
    if isinstance(layer, Cell):
        yield layer, params
        return
    assert isinstance(layer, Stack | Bidirectional)
    parts = layer.layers if isinstance(layer, Stack) else (layer.forward, layer.backward)
    for part, weights in zip(parts, params, strict=True):
        yield from _cells(part, weights)
