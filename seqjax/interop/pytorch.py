"""Weights to and from PyTorch's recurrent layers."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from seqjax.cells import GRU, LSTM, Cell, Elman
from seqjax.cells.base import Params
from seqjax.cells.gates import GateParams
from seqjax.cells.gru import GRUParams
from seqjax.interop import mamba
from seqjax.interop.standard import GATES, check_standard
from seqjax.layers import Bidirectional, Directions, Layer, Stack

_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_NAME = re.compile(r"(?:weight|bias)_(?:ih|hh|hr)(?:_l(\d+)(_reverse)?)?")
_FIRST_NAME = re.compile(rf"(.*?)(?:weight_ih(?:_l0)?|{'|'.join(mamba.MARKERS)})")


def from_torch(
    module: Any, *, prefix: str = "", activation: str | None = None, config: Mapping[str, Any] | None = None
) -> tuple[Layer, Params]:
    """The layer and parameters that compute what a `torch.nn.RNN`, `GRU` or `LSTM`, or one's cell, computes.

    The layer is a cell, inside `Bidirectional` and `Stack` only if the module has two directions or several
    layers. The axis order is an argument of `unroll`: pass `time_major=not module.batch_first`.

    From `transformers`, a `MambaMixer` gives a `Mamba` and a `MambaBlock` a `Block`. A `MambaModel` gives a
    `Stack` of all that follows its embeddings.

    Args:
      module: the module, or a state dict of tensors or arrays, which needs no PyTorch.
      prefix: what the layer's names start with in a larger model's state dict, such as "encoder.rnn.".
      activation: "tanh" or "relu". The state dict of an `RNN` does not say which it was.
      config: the contents of a Mamba's `config.json`. Its state dict does not hold its `model_type`,
        `hidden_act` or `layer_norm_epsilon`, which are otherwise taken to be those of `MambaConfig()`.
    """
    prefix = prefix and f"{prefix.removesuffix('.')}."
    if hasattr(getattr(module, "config", None), "model_type"):
        if config is not None:
            raise ValueError("config is given; expected None, since a module knows its own")
        module, config = module.state_dict(), module.config.to_dict()
    if isinstance(module, Mapping) and any(prefix + name in module for name in mamba.MARKERS):
        return _from_mamba(module, prefix, activation, config or {})
    if isinstance(module, Mapping):
        return _from_arrays(_arrays(module, prefix), activation, dropout=0.0)
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__}
    if kinds.isdisjoint({"torch.nn.modules.rnn.RNNBase", "torch.nn.modules.rnn.RNNCellBase"}):
        raise TypeError(
            f"module is a {type(module).__name__}; expected a torch.nn.RNN, GRU or LSTM, "
            "a Mamba from transformers, or a state dict"
        )
    if activation not in (None, getattr(module, "nonlinearity", None)):
        raise ValueError(f"activation is {activation!r}; expected None, since a module knows its own")
    # As attributes, weights that are parametrised or pruned have the values that the module uses.
    names = getattr(module, "_flat_weights_names", _PARTS if module.bias else _PARTS[:2])
    arrays = _arrays({name: getattr(module, name) for name in names}, "")
    return _from_arrays(arrays, getattr(module, "nonlinearity", None), getattr(module, "dropout", 0.0))


def to_torch(layer: Layer, params: Params, *, bias: bool = True, batch_first: bool = True) -> Any:
    """The `torch.nn.RNN`, `GRU` or `LSTM` that computes what `layer` computes, in evaluation mode."""
    import torch

    arrays = to_torch_state_dict(layer, params, bias=bias)
    rows = _by_layer_and_direction(layer, params)
    cell, first = rows[0][0]
    options = {"nonlinearity": cell.activation} if isinstance(cell, Elman) else {}
    module = getattr(torch.nn, "RNN" if options else type(cell).__name__)(
        len(first.w_input),
        cell.hidden_size,
        len(rows),
        bias=bias,
        batch_first=batch_first,
        dropout=layer.dropout if isinstance(layer, Stack) and len(rows) > 1 else 0.0,
        bidirectional=len(rows[0]) == 2,
        dtype=torch.from_numpy(arrays["weight_ih_l0"]).dtype,
        **options,
    )
    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return module.eval()


def to_torch_state_dict(layer: Layer, params: Params, *, bias: bool = True) -> dict[str, np.ndarray]:
    """The state dict of `to_torch`'s module, as NumPy arrays. It needs no PyTorch."""
    arrays = {}
    for index, directions in enumerate(_by_layer_and_direction(layer, params)):
        for suffix, (cell, weights) in zip(("", "_reverse"), directions, strict=False):
            hidden_bias = np.zeros_like(weights.bias)
            if isinstance(cell, GRU):
                hidden_bias[2 * cell.hidden_size :] = weights.hidden_bias
            if not bias and (np.any(weights.bias) or hidden_bias.any()):
                raise ValueError("bias is False, which would drop biases that are not zero")
            values = weights.w_input.T, weights.w_hidden.T, weights.bias, hidden_bias
            for part, value in zip(_PARTS if bias else _PARTS[:2], values, strict=False):
                arrays[f"{part}_l{index}{suffix}"] = np.array(value, _at_least_single(value), order="C")
    return arrays


def _by_layer_and_direction(layer: Layer, params: Params) -> list[list[tuple[Cell, Params]]]:
    if isinstance(layer, Stack) and layer.residual and len(layer.layers) > 1:
        raise ValueError("the stack is residual, and PyTorch's layers have no residual connections")
    levels = zip(layer.layers, params, strict=True) if isinstance(layer, Stack) else [(layer, params)]
    rows: list[Any] = [
        [(level.forward, p.forward), (level.backward, p.backward)]
        if isinstance(level, Bidirectional)
        else [(level, p)]
        for level, p in levels
    ]
    forms = set()
    for row in rows:
        for cell, weights in row:
            check_standard(cell, weights, "PyTorch")
            forms.add((type(cell), cell.hidden_size, getattr(cell, "activation", None), len(row)))
    if len(forms) > 1:
        raise ValueError(
            "the layers differ in their cell, size or directions, and those of one PyTorch module cannot. "
            "Convert them one at a time"
        )
    return rows


def _from_mamba(
    state: Mapping[str, Any], prefix: str, activation: str | None, config: Mapping[str, Any]
) -> tuple[Layer, Params]:
    if activation is not None:
        raise ValueError(f"activation is {activation!r}; expected none, since a Mamba's is in its config")
    # FalconMamba's norms have no weights, but PyTorch's own state dicts also list the submodules.
    if any(name.endswith("dt_layernorm") for name in _under(getattr(state, "_metadata", {}), prefix)):
        raise ValueError(
            "the model normalises Δ, B and C, as FalconMamba and Jamba do; seqjax.Mamba does not"
        )
    return mamba.from_arrays({name: _array(value) for name, value in _under(state, prefix).items()}, config)


def _arrays(state: Mapping[str, Any], prefix: str) -> dict[str, np.ndarray]:
    own = _under(state, prefix)
    if not own.keys() & {"weight_ih", "weight_ih_l0"}:
        found = [match[1] for name in state if (match := _FIRST_NAME.fullmatch(name))]
        advice = f"; expected one of {', '.join(map(repr, found))}" if found else ", nor any other"
        raise ValueError(f"the state dict has no recurrent layer with the prefix {prefix!r}{advice}")
    if strangers := [name for name in own if not _NAME.fullmatch(name)]:
        raise ValueError(f"{prefix}{strangers[0]} is not part of a plain RNN, GRU or LSTM, and would be lost")
    # The names of a lone cell have no layer.
    return {name if "_l" in name else f"{name}_l0": _array(value) for name, value in own.items()}


def _under(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def _array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value if value.element_size() >= 4 else value.float()).numpy()  # NumPy has no bfloat16.
    # A copy, since PyTorch updates its weights in place.
    return np.array(value, _at_least_single(value))


def _at_least_single(array: Any) -> Any:
    return np.float64 if np.asarray(array).dtype == np.float64 else np.float32


def _from_arrays(
    arrays: dict[str, np.ndarray], activation: str | None, dropout: float
) -> tuple[Layer, Params]:
    if "weight_hr_l0" in arrays:
        size = len(arrays["weight_hr_l0"])
        raise ValueError(f"module has proj_size={size}; seqjax.LSTM has no output projection")
    depth = 1 + max(int(name.split("_l")[1].removesuffix("_reverse")) for name in arrays)
    suffixes = ["", "_reverse"] if any(name.endswith("_reverse") for name in arrays) else [""]
    parts = _PARTS if any(name.startswith("bias") for name in arrays) else _PARTS[:2]
    needed = (f"{part}_l{index}{suffix}" for index in range(depth) for suffix in suffixes for part in parts)
    if missing := next((name for name in needed if name not in arrays), None):
        raise ValueError(f"the state dict lacks {missing}")
    cell = _cell_for(arrays["weight_hh_l0"].shape, activation)
    layer: Layer = Bidirectional(cell) if len(suffixes) == 2 else cell
    params = []
    for index in range(depth):
        directions = [_cell_params(cell, arrays, f"l{index}{suffix}") for suffix in suffixes]
        params.append(Directions(*directions) if len(suffixes) == 2 else directions[0])
    return (layer, params[0]) if depth == 1 else (Stack([layer] * depth, dropout), tuple(params))


def _cell_for(shape: tuple[int, ...], activation: str | None) -> Cell:
    kind = next((kind for kind, gates in GATES.items() if shape == (gates * shape[-1], shape[-1])), None)
    if kind is None:
        raise ValueError(f"weight_hh has shape {shape}; expected [H, H], [3H, H] or [4H, H]")
    if kind is Elman:
        if activation is None:
            raise ValueError('an RNN\'s state dict does not hold its activation; pass "tanh" or "relu"')
        return Elman(shape[1], activation=activation)
    if activation is not None:
        raise ValueError(f"activation is {activation!r}; expected none, since this is a {kind.__name__}")
    return GRU(shape[1], reset_after=True) if kind is GRU else LSTM(shape[1])


def _cell_params(cell: Cell, arrays: dict[str, np.ndarray], suffix: str) -> Params:
    w_input, w_hidden = (jnp.asarray(arrays[f"{part}_{suffix}"].T) for part in _PARTS[:2])
    zeros = jnp.zeros_like(w_hidden[0])
    input_bias, hidden_bias = (jnp.asarray(arrays.get(f"{part}_{suffix}", zeros)) for part in _PARTS[2:])
    if isinstance(cell, GRU):
        # The candidate's recurrent bias is multiplied by the reset gate, so it cannot join the other one.
        gates = 2 * cell.hidden_size
        return GRUParams(
            w_input, w_hidden, input_bias.at[:gates].add(hidden_bias[:gates]), hidden_bias[gates:]
        )
    return GateParams(w_input, w_hidden, input_bias + hidden_bias)
