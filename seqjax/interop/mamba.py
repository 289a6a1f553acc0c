"""Weights from the Mamba of `transformers`, which is never imported."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Params
from seqjax.layers import Block, Layer, Mamba, Stack
from seqjax.layers.block import BlockParams
from seqjax.layers.causal_conv import ConvParams
from seqjax.layers.mamba import MambaParams, SSMParams

# A name that tells each apart: a MambaModel, a MambaBlock and a MambaMixer.
MODEL, BLOCK, MIXER = MARKERS = "layers.0.mixer.A_log", "mixer.A_log", "A_log"


def from_arrays(arrays: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[Layer, Params]:
    """`config` has what no shape shows. Its defaults are those of `MambaConfig`."""
    if (kind := config.get("model_type", "mamba")) != "mamba":
        raise ValueError(f"model_type is {kind!r}; expected 'mamba', since seqjax.Mamba is no variant of it")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"the activation is {activation!r}; seqjax.Mamba has only 'silu'")
    left, epsilon = dict(arrays), config.get("layer_norm_epsilon", 1e-5)

    def block(prefix: str, is_last: bool = False) -> tuple[Layer, Params]:
        mixer, params = _mixer(left, f"{prefix}mixer.")
        gain = _take(left, f"{prefix}norm.weight", mixer.hidden_size)
        final_gain = _take(left, "norm_f.weight", mixer.hidden_size) if is_last else None
        layer = Block(mixer, expansion=0, final_norm=is_last, epsilon=epsilon)
        return layer, BlockParams(gain, params, final_gain=final_gain)

    result: tuple[Layer, Params]
    if MODEL in arrays:
        left.pop("embeddings.weight", None)
        depth = sum(name.endswith(BLOCK) for name in arrays)
        layers, params = zip(*(block(f"layers.{i}.", i == depth - 1) for i in range(depth)), strict=True)
        result = Stack(layers), params
    else:
        result = block("") if BLOCK in arrays else _mixer(left, "")
    if left:
        raise ValueError(f"{min(left)} is not part of a plain Mamba, and would be lost")
    return result


def _mixer(arrays: dict[str, Any], prefix: str) -> tuple[Mamba, MambaParams]:
    def take(name: str, *shape: int | None) -> jax.Array:
        return _take(arrays, prefix + name, *shape)

    if f"{prefix}dt_bias" in arrays:
        raise ValueError(f"{prefix}dt_bias belongs to Mamba-2 or Gated DeltaNet; expected the first Mamba")
    if f"{prefix}in_proj.bias" in arrays:
        raise ValueError("the model has use_bias=True; the projections of seqjax.Mamba have no biases")
    log_a = take("A_log", None, None)
    channels, states = log_a.shape
    w_output, w_delta = take("out_proj.weight", None, channels), take("dt_proj.weight", channels, None)
    size, rank, kernel = len(w_output), w_delta.shape[1], take("conv1d.weight", channels, 1, None)
    if channels % size:
        raise ValueError(f"intermediate_size is {channels}; expected a multiple of hidden_size, {size}")
    arrays.setdefault(f"{prefix}conv1d.bias", jnp.zeros(channels, kernel.dtype))
    w_input, w_gate = jnp.split(take("in_proj.weight", 2 * channels, size).T, 2, 1)
    w_select = take("x_proj.weight", rank + 2 * states, channels)
    conv = ConvParams(kernel[:, 0].T, take("conv1d.bias", channels))
    ssm = SSMParams(
        w_select.T, w_delta.T, take("dt_proj.bias", channels), log_a.T, take("D", channels), w_output.T
    )
    layer = Mamba(size, states, channels // size, kernel.shape[2], rank)
    return layer, MambaParams(w_input, w_gate, conv, ssm)


def _take(arrays: dict[str, Any], name: str, *shape: int | None) -> jax.Array:
    """Removes the array. `None` in `shape` is any length."""
    if name not in arrays:
        raise ValueError(f"the state dict lacks {name}")
    array = arrays.pop(name)
    if array.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True)):
        raise ValueError(f"{name} has shape {array.shape}; expected {str(shape).replace('None', 'any')}")
    return jnp.asarray(array)
