"""Weights to and from Flax's own cells. Flax is imported only when a function is called."""

import importlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells import GRU, LSTM, Cell, Elman
from seqjax.cells.base import Params
from seqjax.cells.gates import GateParams
from seqjax.cells.gru import GRUParams
from seqjax.interop.standard import check_standard

# Most of Flax's cells have a dense layer for each gate's input, and one for each gate's state.
_GATE_NAMES: dict[type, list[str]] = {Elman: [""], GRU: list("rzn"), LSTM: list("ifgo")}
_NNX_NAMES = {"if_": "if", "dense_i": "i", "dense_h": "h"}


def from_flax(cell: Any, variables: Mapping[str, Any] | None = None) -> tuple[Cell, Params]:
    """The cell and parameters that compute what one of Flax's LSTM, GRU or simple cells computes.

    An NNX cell holds its weights. A Linen cell needs its `variables`, or those of an `RNN` around it. Flax's
    LSTM carry is `(c, h)`, and seqjax's is `(h, c)`.
    """
    from flax import linen

    kind = _kind_of(cell)
    if is_nnx := not isinstance(cell, linen.Module):
        from seqjax.interop.nnx import nnx

        dense = nnx.to_pure_dict(nnx.state(cell, nnx.Param))
        dense = {_NNX_NAMES.get(name, name): weights for name, weights in dense.items()}
    elif variables is None:
        raise ValueError("variables is None; expected those of the Linen cell, which holds no weights")
    else:
        dense = linen.meta.unbox(variables.get("params", variables))
        dense = dense.get("cell", dense)
    gates = [""] if is_nnx and "i" in dense else _GATE_NAMES[kind]
    expected = {side + gate for side in "ih" for gate in gates}
    if set(dense) != expected:
        raise ValueError(
            f"the weights are named {sorted(dense)}; expected {sorted(expected)}, a cell's own part"
        )

    def joined(side: str) -> tuple[jax.Array, jax.Array]:
        layers = [dense[side + gate] for gate in gates]
        biases = [layer.get("bias", jnp.zeros_like(layer["kernel"][0])) for layer in layers]
        return jnp.concatenate([layer["kernel"] for layer in layers], 1), jnp.concatenate(biases)

    (w_input, input_bias), (w_hidden, hidden_bias) = joined("i"), joined("h")
    size = len(w_hidden)
    if kind is GRU:
        bias = input_bias.at[: 2 * size].add(hidden_bias[: 2 * size])
        return GRU(size, reset_after=True), GRUParams(w_input, w_hidden, bias, hidden_bias[2 * size :])
    if getattr(cell, "residual", False):
        w_hidden += jnp.eye(size, dtype=w_hidden.dtype)
    ours = (
        LSTM(size) if kind is LSTM else Elman(size, "relu" if cell.activation_fn is jax.nn.relu else "tanh")
    )
    return ours, GateParams(w_input, w_hidden, input_bias + hidden_bias)


def to_linen(cell: Cell, params: Params) -> tuple[Any, dict[str, Any]]:
    """Linen's `OptimizedLSTMCell`, `GRUCell` or `SimpleCell` that computes the same, and its variables."""
    from flax import linen

    check_standard(cell, params, "Flax")
    gates, dense = _GATE_NAMES[type(cell)], {}
    parts = (jnp.split(jnp.asarray(array), len(gates), axis=-1) for array in params[:3])
    for gate, w_input, w_hidden, bias in zip(gates, *parts, strict=True):
        dense[f"i{gate}"], dense[f"h{gate}"] = {"kernel": w_input}, {"kernel": w_hidden}
        dense[f"{'h' if isinstance(cell, LSTM) else 'i'}{gate}"]["bias"] = bias
    if isinstance(cell, GRU):
        dense["hn"]["bias"] = jnp.asarray(params.hidden_bias)
    return _like(linen, cell, params, cell.hidden_size), {"params": dense}


def to_nnx(cell: Cell, params: Params) -> Any:
    """NNX's `OptimizedLSTMCell`, `GRUCell` or `SimpleCell` that computes the same."""
    from seqjax.interop.nnx import nnx

    check_standard(cell, params, "Flax")
    if isinstance(cell, GRU) and jnp.any(params.hidden_bias):
        raise ValueError(
            "this GRU has a hidden_bias, inside its reset, and nnx.GRUCell has none. "
            "seqjax.interop.nnx.RNNCell keeps it"
        )
    theirs = _like(nnx, cell, params, *(len(params.w_input), cell.hidden_size), rngs=nnx.Rngs(0))
    theirs.dense_i.kernel[...], theirs.dense_h.kernel[...] = map(jnp.asarray, params[:2])
    (theirs.dense_h if isinstance(cell, LSTM) else theirs.dense_i).bias[...] = jnp.asarray(params.bias)
    return theirs


def _like(library: Any, cell: Cell, params: Params, *sizes: int, **options: Any) -> Any:
    options |= {"dtype": params.w_input.dtype, "param_dtype": params.w_input.dtype}
    if isinstance(cell, Elman):
        return library.SimpleCell(*sizes, activation_fn=getattr(jax.nn, cell.activation), **options)
    return (library.GRUCell if isinstance(cell, GRU) else library.OptimizedLSTMCell)(*sizes, **options)


def _kind_of(cell: Any) -> type:
    from flax import linen

    library = linen if isinstance(cell, linen.Module) else importlib.import_module("seqjax.interop.nnx").nnx
    names = {"SimpleCell": Elman, "GRUCell": GRU, "LSTMCell": LSTM, "OptimizedLSTMCell": LSTM}
    kinds = {getattr(library, name): kind for name, kind in names.items()}
    if (kind := kinds.get(type(cell))) is None:
        raise TypeError(f"cell is a {type(cell).__name__}; expected one of Flax's {', '.join(names)}")
    activations = [jnp.tanh, jax.nn.relu] if kind is Elman else [jnp.tanh]
    if (
        cell.activation_fn not in activations
        or getattr(cell, "gate_fn", jax.nn.sigmoid) is not jax.nn.sigmoid
    ):
        raise ValueError(
            f"the cell has an activation_fn or gate_fn of its own, which seqjax.{kind.__name__} does not have"
        )
    if getattr(cell, "carry_init", None) not in (None, jax.nn.initializers.zeros):
        raise ValueError(
            f"the cell has a carry_init of its own, and seqjax.{kind.__name__} starts from zeros"
        )
    return kind
