"""Weights from PyTorch's recurrent layers."""

from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells import GRU, LSTM, Cell, Elman
from seqjax.cells.base import Params
from seqjax.cells.gates import GateParams
from seqjax.cells.gru import GRUParams
from seqjax.layers import Bidirectional, Directions, Layer, Stack


def from_torch(module: Any) -> tuple[Layer, Params]:
    """Returns the layer and parameters that compute what a `torch.nn.RNN`, `GRU` or `LSTM` computes.

    The layer is a cell, inside `Bidirectional` and `Stack` only if the module has two directions or several
    layers. The axis order is an argument of `unroll`: pass `time_major=not module.batch_first`.
    """
    cell = _cell_like(module)
    layer: Layer = Bidirectional(cell) if module.bidirectional else cell
    params: list[Params] = []
    for index in range(module.num_layers):
        forward = _cell_params(cell, module, f"l{index}")
        if module.bidirectional:
            params.append(Directions(forward, _cell_params(cell, module, f"l{index}_reverse")))
        else:
            params.append(forward)
    if module.num_layers == 1:
        return layer, params[0]
    return Stack([layer] * module.num_layers, dropout=module.dropout), tuple(params)


def _cell_like(module: Any) -> Cell:
    match getattr(module, "mode", None):
        case "LSTM" if module.proj_size:
            raise ValueError(f"module has proj_size={module.proj_size}; seqjax.LSTM has no output projection")
        case "LSTM":
            return LSTM(module.hidden_size)
        case "GRU":
            return GRU(module.hidden_size, reset_after=True)
        case "RNN_TANH" | "RNN_RELU":
            return Elman(module.hidden_size, activation=module.nonlinearity)
    raise TypeError(f"module is a {type(module).__name__}; expected a torch.nn.RNN, GRU or LSTM")


def _cell_params(cell: Cell, module: Any, suffix: str) -> Params:
    def read(name: str) -> jax.Array:
        tensor = getattr(module, f"{name}_{suffix}").detach().cpu()
        # A copy, since PyTorch updates its weights in place. NumPy has no bfloat16.
        return jnp.array((tensor if tensor.element_size() >= 4 else tensor.float()).numpy().copy())

    w_input, w_hidden = read("weight_ih").T, read("weight_hh").T
    zeros = jnp.zeros_like(w_hidden[0])
    input_bias, hidden_bias = (read("bias_ih"), read("bias_hh")) if module.bias else (zeros, zeros)
    if isinstance(cell, GRU):
        # The candidate's recurrent bias is multiplied by the reset gate, so it cannot join the other one.
        gates = 2 * cell.hidden_size
        return GRUParams(
            w_input, w_hidden, input_bias.at[:gates].add(hidden_bias[:gates]), hidden_bias[gates:]
        )
    return GateParams(w_input, w_hidden, input_bias + hidden_bias)
