"""A layer, or any `Signature`, as an ONNX or a StableHLO file. Neither needs seqjax to run."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.cells.inputs import Sizes
from seqjax.cells.layer import Layer
from seqjax.errors import UsageError, require
from seqjax.interop.files import checked_input_size
from seqjax.interop.signature import Signature, named
from seqjax.interop.tracing import Traced, as_reference, trace
from seqjax.scan import unroll

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
# Of both protocol buffers and flatbuffers.
_MAX_BYTES = 2**31 - 2**26


def to_onnx(
    layer: Layer,
    params: Params,
    path: str | os.PathLike[str],
    *,
    lengths: bool = False,
    input_size: Sizes | None = None,
) -> None:
    """Writes `unroll` for this layer, with B and T free. It takes `xs` `[B, T, D]` and the carry's arrays.

    It gives `ys`, and then the next carry. With `lengths`, it also takes `lengths` `[B]`, after `xs`.
    `input_size` is found from `params`, unless the layer takes a dict of inputs.
    """
    Path(path).write_bytes(as_onnx(_of_layer(layer, params, lengths, input_size))[0])


def to_stablehlo(
    layer: Layer,
    params: Params,
    path: str | os.PathLike[str],
    *,
    lengths: bool = False,
    input_size: Sizes | None = None,
) -> None:
    """As `to_onnx`, for `jax.export.deserialize`. The function takes one dict of arrays, and gives one."""
    Path(path).write_bytes(as_stablehlo(_of_layer(layer, params, lengths, input_size))[0])


def as_onnx(signature: Signature, compares: bool = False) -> tuple[bytes, Traced]:
    require("onnx", "exporting to ONNX")
    from seqjax.interop.onnx import cells, serialise

    traced, _ = trace(signature, cells.exporter, _check_size, compares)
    return serialise(traced), traced


def as_stablehlo(signature: Signature, compares: bool = False) -> tuple[bytes, Traced]:
    def lower(traced: Traced) -> jax.export.Exported:
        def function(inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
            found = jax.core.eval_jaxpr(
                traced.jaxpr.jaxpr, traced.jaxpr.consts, *map(inputs.get, traced.inputs)
            )
            return dict(zip(traced.outputs, found, strict=True))

        _check_size(traced)
        return jax.export.export(jax.jit(function), platforms=_PLATFORMS)(traced.inputs)

    traced, exported = trace(signature, as_reference, lower, compares)
    return bytes(exported.serialize()), traced


def _check_size(traced: Traced) -> None:
    if (size := sum(x.nbytes for x in traced.jaxpr.consts)) > _MAX_BYTES:
        raise UsageError(
            f"the weights take {size / 2**30:.1f} GiB, and the format's limit is 2. Use safetensors"
        )


def _of_layer(layer: Layer, params: Params, lengths: bool, input_size: Sizes | None) -> Signature:
    sizes = checked_input_size(layer, params, input_size)
    xs = jax.tree.map(lambda size: np.zeros((1, 1, size), np.float32), sizes)

    def function(inputs: dict[str, jax.Array], carry: Carry = None) -> Any:
        given = jax.tree.unflatten(jax.tree.structure(xs), map(inputs.get, named(xs, "xs")))
        after, ys = unroll(layer, params, given, carry, lengths=inputs.get("lengths"))
        return named(ys, "ys") if carry is None else (after, named(ys, "ys"))

    inputs = named(xs, "xs") | ({"lengths": np.ones(1, np.int32)} if lengths else {})
    return Signature(function, inputs, layer.initial_carry(params, (1,)))
