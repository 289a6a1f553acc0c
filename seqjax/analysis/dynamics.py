"""Gradient flow (vanishing and exploding gradients) and gate activations of recurrent layers."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.inputs import Inputs, as_inputs, leading_shape
from seqjax.cells.layer import Context, apply_layer
from seqjax.cells.matrix import MatrixCell
from seqjax.layers import Bidirectional, Block, Layer, Stack
from seqjax.layers.fusing import Part
from seqjax.memory import check_fits, tree_bytes
from seqjax.scan import unroll


def gradient_norms(layer: Layer, params: Params, xs: ArrayLike) -> np.ndarray:
    """How much the last output depends on the input that lies 0, 1, ... T - 1 steps before it.

    For each row of `xs` `[B, T, D]`, this is the norm of the gradient of that output's component in a random
    direction. The result is the median of the rows. It is 0 or infinite where float32 gives out.
    """
    xs = _checked(xs, "[B, T, D]")
    forward = functools.partial(
        jax.vjp, lambda xs: _one_array("the output", unroll(layer, params, xs)[1])[:, -1], xs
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
        return gate_activity(*_sublayer_calls(layer, params, xs)[0])
    gates = {f"{name} gate": np.asarray(gate) for name, gate in _gates(layer, params, xs).items()}
    return gates | {"h": np.asarray(_one_array("the output", unroll(layer, params, xs)[1]))}


def _gates(layer: Layer, params: Params, xs: Inputs) -> dict[str, jax.Array]:
    """Those of the first cell in `layer` that has any."""
    if not isinstance(layer, Cell):
        return next(filter(None, itertools.starmap(_gates, _sublayer_calls(layer, params, xs))), {})
    projected, steps = layer.project(params, xs), leading_shape(xs)[0]
    first = layer.initial_carry(params, (1,))
    if hasattr(layer, "gates"):
        after, _ = unroll(layer, params, xs, return_carries=True)
        before = jax.tree.map(lambda first, later: jnp.concatenate([first, later[:-1]]), first, after)
        return layer.gates(params, before, projected)
    if isinstance(layer, MatrixCell):
        form = layer.checked_form(params, first, projected)
        gates = {"decay": jnp.exp(form.log_decay), "write": form.beta}
        return {name: gate.reshape(steps, -1) for name, gate in gates.items() if gate is not None}
    if hasattr(layer, "linear_form"):
        pairs = zip(*map(jax.tree.leaves, (layer.linear_form(params, projected)[0], first)), strict=True)
        decays = [jnp.broadcast_to(jnp.abs(a), (steps, *h.shape[1:])).reshape(steps, -1) for a, h in pairs]
        return {"decay": jnp.concatenate(decays, -1)}
    return {}


def _sublayer_calls(layer: Layer, params: Params, xs: Inputs) -> list[tuple[Layer, Params, Any]]:
    """The layers that it runs forwards, each with its parameters and inputs."""
    calls = []

    def run(inner: Layer, params: Params, carry: Carry, xs: Inputs, context: Context) -> tuple[Carry, Any]:
        if isinstance(inner, Part):  # It is a piece of `layer` itself.
            return apply_layer(inner, params, carry, xs, context, run, run)
        if not context.reverse:
            calls.append((inner, params, xs))
        return unroll(inner, params, xs, carry, time_major=True, reverse=context.reverse)

    apply_layer(layer, params, layer.initial_carry(params), xs, Context(), run, run)
    return calls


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
