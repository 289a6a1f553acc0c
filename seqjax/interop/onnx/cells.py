"""The three classic cells as ONNX's own RNN, GRU and LSTM operators. Any other cell is a Loop."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells import GRU, LSTM, Cell, Elman
from seqjax.cells.base import Carry, Params
from seqjax.cells.lookup import Lookup
from seqjax.cells.precision import is_mixed
from seqjax.cells.shapes import where_rows, zero_padding
from seqjax.interop.onnx.graph import operator
from seqjax.kernels.interface import Options, Outputs, Run, Steps

# Each cell's operator, and the place among our gates of each of its gates: z, r, g and i, o, f, g.
_OPERATORS: dict[type, Any] = {Elman: ("RNN", [0]), GRU: ("GRU", [1, 0, 2]), LSTM: ("LSTM", [0, 3, 1, 2])}


def exporter(reference: Run, padding: jax.Array | None) -> Run:
    def run(
        cell: Cell, params: Params, carry: Carry, steps: Steps, options: Options
    ) -> tuple[Carry, Outputs]:
        def plain(params: Params, carry: Carry, xs: jax.Array, mask: jax.Array | None) -> Any:
            return reference(cell, params, carry, steps._replace(xs=xs, mask=mask), options)

        inner: Any = cell.cell if isinstance(cell, Lookup) else cell
        if not (
            type(inner) in _OPERATORS
            and inner.dtype in (None, np.float32)
            and params.w_hidden.dtype == np.float32
            and not is_mixed()
            # The operators know lengths, but neither other masks nor resets.
            and (steps.mask is None or steps.mask is padding)
            and steps.resets is None
            and not options.return_carries
            and steps.xs.shape[0] > 0
        ):
            return reference(cell, params, carry, steps, options)

        @jax.custom_batching.custom_vmap
        def native(params: Params, carry: Carry, xs: jax.Array, mask: jax.Array | None) -> Any:
            xs = jax.nn.one_hot(xs[..., 0], cell.vocab_size) if isinstance(cell, Lookup) else xs
            return _as_operator(inner, params, carry, xs.astype(np.float32), mask, options.reverse)

        @native.def_vmap
        def _(size: Any, are_batched: Any, *arguments: Any) -> Any:
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(are_batched))
            found = jax.vmap(plain, axes)(*arguments)
            return found, jax.tree.map(lambda _: True, found)

        return native(params, carry, steps.xs, steps.mask)

    return run


def _as_operator(
    cell: Any, params: Params, carry: Carry, xs: jax.Array, mask: jax.Array | None, reverse: bool
) -> tuple[Carry, Outputs]:
    (kind, order), size = _OPERATORS[type(cell)], cell.hidden_size
    (steps, *batch, features), rows = xs.shape, math.prod(xs.shape[1:-1])
    attributes: dict[str, Any] = {"hidden_size": size, "direction": "reverse" if reverse else "forward"}
    hidden_bias = jnp.zeros_like(params.bias)
    if isinstance(cell, Elman):
        attributes["activations"] = (cell.activation.capitalize(),)
    if isinstance(cell, GRU) and cell.reset_after:
        attributes["linear_before_reset"] = 1
        hidden_bias = jnp.concatenate([hidden_bias[: 2 * size], params.hidden_bias])

    def reordered(weights: jax.Array) -> jax.Array:
        gates = jnp.split(weights.T, len(order))
        return jnp.concatenate([gates[index] for index in order])[None]

    bias = jnp.concatenate([reordered(params.bias), reordered(hidden_bias)], 1)
    lengths = jnp.full(batch, steps, np.int32) if mask is None else mask.sum(0, dtype=np.int32)
    states = [x.reshape(1, rows, size) for x in jax.tree.leaves(carry)]
    ys, *states = operator(
        kind,
        [
            zero_padding(mask, xs).reshape(steps, rows, features),
            *(reordered(params.w_input), reordered(params.w_hidden), bias),
            lengths.reshape(rows),
            *states,
        ],
        [((steps, 1, rows, size), np.float32), *((x.shape, x.dtype) for x in states)],
        **attributes,
    )
    after = jax.tree.unflatten(jax.tree.structure(carry), [x.reshape(*batch, size) for x in states])
    # The standard does not say what the operators give for padding, or for a row without steps.
    after = after if mask is None else where_rows(lengths > 0, after, carry)
    return after, Outputs(zero_padding(mask, ys.reshape(steps, *batch, size)))
