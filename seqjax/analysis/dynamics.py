"""Gradient flow (vanishing and exploding gradients) and gate activations of recurrent layers."""

import functools
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.inputs import Inputs, as_inputs
from seqjax.cells.layer import Context, apply_layer
from seqjax.cells.matrix import MatrixCell
from seqjax.layers import Bidirectional, Block, Layer, Stack
from seqjax.layers.fusing import Part
from seqjax.memory import check_fits, tree_bytes
from seqjax.scan import unroll


def gradient_norms(
    layer: Layer, params: Params, xs: ArrayLike, resets: ArrayLike | None = None
) -> np.ndarray:
    """How much the last output depends on the input that lies 0, 1, ... T - 1 steps before it.

    For each row of `xs` `[B, T, D]`, this is the norm of the gradient of that output's component in a random
    direction. The result is the median of the rows. It is 0 or infinite where float32 gives out.
    `resets` are as for `unroll`.
    """
    xs = _checked(xs, "[B, T, D]")
    forward = functools.partial(
        jax.vjp, lambda xs: _one_array("the output", unroll(layer, params, xs, resets=resets)[1])[:, -1], xs
    )
    check_fits(tree_bytes(jax.eval_shape(forward)), "the gradient flow", "--distance, or the model's size")
    last, pullback = forward()
    directions = np.random.default_rng(0).standard_normal(last.shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    # In float64, where the squares neither vanish nor overflow.
    norms = np.linalg.norm(np.asarray(pullback(jnp.asarray(directions, last.dtype))[0], np.float64), axis=-1)
    return np.quantile(np.where(np.isnan(norms), np.inf, norms), 0.5, axis=0, method="lower")[::-1]


def gate_activity(layer: Layer, params: Params, xs: ArrayLike, index: int = -1) -> dict[str, np.ndarray]:
    """What a cell's `gates` gives at each step of `xs` `[T, D]`, then its output as "h". Each is `[T, H]`.

    A linear recurrence that names no gates gives its decay, and the delta rule's β as "write". Of a stack it
    takes layer `index`, of a bidirectional layer the forward direction, and of a block its layer.
    """
    xs = _checked(xs, "[T, D]")
    if isinstance(layer, Bidirectional):
        return gate_activity(layer.forward, params.forward, xs, index)
    if isinstance(layer, Stack):
        if below := layer.layers[:index]:
            _, xs = unroll(Stack(below, residual=layer.residual), tuple(params[:index]), xs)
        return gate_activity(layer.layers[index], params[index], xs)
    if isinstance(layer, Block):
        return gate_activity(*_look_inside(layer, params, xs)[0][0])
    first: dict[str, jax.Array] = next(filter(None, _look_inside(layer, params, xs)[1]), {})
    gates = {f"{name} gate": np.asarray(gate) for name, gate in first.items()}
    return gates | {"h": np.asarray(_one_array("the output", unroll(layer, params, xs)[1]))}


def _look_inside(layer: Layer, params: Params, xs: Inputs) -> tuple[list[Any], list[dict[str, jax.Array]]]:
    """The layers that it runs forwards, each with its parameters and inputs, and the gates of its cells."""
    calls, gates = [], []

    def run_layer(inner: Layer, params: Params, carry: Carry, xs: Inputs, context: Context) -> Any:
        if not (context.reverse or isinstance(inner, Part)):  # That is a piece of the layer around it.
            calls.append((inner, params, xs))
        return apply_layer(inner, params, carry, xs, context, run_layer, run_cell)

    def run_cell(cell: Cell, params: Params, carry: Carry, xs: Inputs, context: Context) -> Any:
        def step(carry: Carry, x: Inputs) -> tuple[Carry, Any]:
            after, y = cell.recurrence_step(params, carry, x, None)
            return after, (y, _gates(cell, params, carry, cell.project(params, x)))

        carry, (ys, found) = jax.lax.scan(step, carry, xs, reverse=context.reverse)
        if not context.reverse:
            gates.append(dict(found))
        return carry, ys

    apply_layer(layer, params, layer.initial_carry(params, ()), xs, Context(), run_layer, run_cell)
    return calls, gates


def _gates(cell: Cell, params: Params, carry: Carry, projected: Any) -> OrderedDict[str, jax.Array]:
    """Those of one step. `lax.scan` would sort a plain dict."""
    if hasattr(cell, "gates"):
        return OrderedDict(cell.gates(params, carry, projected))
    if isinstance(cell, MatrixCell):
        form = cell.checked_form(params, carry, projected)
        gates = {"decay": jnp.exp(form.log_decay), "write": form.beta}
        return OrderedDict((name, gate.ravel()) for name, gate in gates.items() if gate is not None)
    if hasattr(cell, "linear_form"):
        pairs = zip(*map(jax.tree.leaves, (cell.linear_form(params, projected)[0], carry)), strict=True)
        return OrderedDict(decay=jnp.hstack([jnp.broadcast_to(abs(a), h.shape).ravel() for a, h in pairs]))
    return OrderedDict()


def _one_array(name: str, tree: Any) -> Any:
    if not hasattr(tree, "shape"):
        raise ValueError(
            f"{name} is a {type(tree).__name__}; expected one array, since only that is analysed"
        )
    return tree


def _checked(xs: ArrayLike, axes: str) -> jax.Array:
    xs = jnp.asarray(_one_array("xs", as_inputs("xs", xs, has_time=False)), float)
    if xs.ndim != axes.count(",") + 1 or not xs.size:
        raise ValueError(f"xs has shape {xs.shape}; expected {axes}")
    return xs
