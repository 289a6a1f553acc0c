"""The plan of a call of `unroll`: an implementation for each cell of the layer."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from seqjax.cells import shapes
from seqjax.cells.base import Carry, Cell, Params
from seqjax.kernels.dispatch import IMPLEMENTATIONS, Request, choose
from seqjax.layers import Bidirectional, Layer, Stack, check_layer

# For a cell, an implementation's name. For any other layer, a tuple of its parts' plans.
Plan: TypeAlias = Any

_OPTIONS_THAT_DO_NOT_MATTER = {"lengths", "mask", "resets", "reverse", "key", "chunk_size"}
_recorded: contextvars.ContextVar[list[Plan] | None] = contextvars.ContextVar("plans", default=None)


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
    """What `unroll` uses on the same arguments: "reference", "scan", "fused" or "associative".

    "auto" chooses for each cell, and a layer whose cells differ gives a name such as "fused+scan".
    """
    if unknown := options.keys() - _OPTIONS_THAT_DO_NOT_MATTER:
        raise TypeError(f"unroll takes no argument {min(unknown)!r}")
    return describe(make_plan(layer, params, np.shape(xs), implementation, time_major, return_carries))


def make_plan(
    layer: Layer,
    params: Params,
    shape: tuple[int, ...],
    implementation: str,
    time_major: bool,
    return_carries: bool,
) -> Plan:
    check_layer("layer", layer)
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"implementation is {implementation!r}; expected one of {', '.join(IMPLEMENTATIONS)}"
        )
    if len(shape) < 2:
        raise ValueError(f"xs has shape {shape}; expected at least a time axis and a feature axis")
    shapes.check_params(layer, params, "xs", shape[-1])
    if not time_major:
        shape = (shape[-2], *shape[:-2], shape[-1])

    def plan(layer: Layer, params: Params) -> Plan:
        if isinstance(layer, Cell):
            return choose(Request(layer, params, shape, return_carries), implementation)
        assert isinstance(layer, Stack | Bidirectional)
        parts = layer.layers if isinstance(layer, Stack) else (layer.forward, layer.backward)
        return tuple(plan(*each) for each in zip(parts, params, strict=True))

    return plan(layer, params)


def describe(plan: Plan) -> str:
    """The implementations in a plan, or in a list of plans."""
    return "+".join(sorted(set(jax.tree.leaves(plan))))


@contextlib.contextmanager
def recording() -> Iterator[list[Plan]]:
    """Lists the plan of each call of `unroll` that is made or traced inside."""
    plans: list[Plan] = []
    token = _recorded.set(plans)
    try:
        yield plans
    finally:
        _recorded.reset(token)


def record(plan: Plan) -> None:
    if (plans := _recorded.get()) is not None:
        plans.append(plan)
