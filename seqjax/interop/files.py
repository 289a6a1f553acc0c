"""A layer and its parameters in one safetensors file."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.cells.inputs import Sizes
from seqjax.cells.layer import check_layer
from seqjax.cells.shapes import check_params
from seqjax.interop.signature import named
from seqjax.layers import BY_NAME, Bidirectional, Block, CausalConv, Layer, Stack

_FORMAT_VERSION = 1
_LAYERS: list[Any] = [Stack, Bidirectional, Block, CausalConv, *BY_NAME.values()]
_ONLY_FOR_INIT = ("forget_bias", "r_min", "r_max", "max_phase")
_KINDS = {kind.__name__: kind for kind in _LAYERS}


def save_safetensors(
    path: str | os.PathLike[str], layer: Layer, params: Params, *, input_size: Sizes | None = None
) -> None:
    """Writes each array under its dotted path in `params`, and a description of `layer` as metadata.

    `input_size` is found from `params`, unless the layer takes a dict of inputs.
    """
    import safetensors.numpy

    input_size = checked_input_size(layer, params, input_size)
    arrays = {name: np.array(leaf, order="C") for name, leaf in named(params).items()}
    header = {"format_version": _FORMAT_VERSION, "input_size": input_size, "layer": _describe(layer)}
    Path(path).write_bytes(safetensors.numpy.save(arrays, {"seqjax": json.dumps(header, default=repr)}))


def load_safetensors(path: str | os.PathLike[str], layer: Layer | None = None) -> tuple[Layer, Params]:
    """What `save_safetensors` wrote. Nothing is imported, so a cell of your own needs its `layer` given."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, arrays = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    if "seqjax" not in metadata:
        raise ValueError(
            f"{path} was not written by seqjax. "
            "For PyTorch's weights, use from_torch(safetensors.numpy.load_file(path))"
        )
    header = json.loads(metadata["seqjax"])
    if header["format_version"] > _FORMAT_VERSION:
        raise ValueError(f"{path} has format version {header['format_version']}. Upgrade seqjax")
    chosen = _rebuild(header["layer"], path) if layer is None else layer
    abstract_params = jax.eval_shape(lambda: chosen.init(jax.random.key(0), header["input_size"]))
    names = list(named(abstract_params))
    if set(names) != set(arrays):
        raise ValueError(f"{path} holds the arrays {sorted(arrays)}; expected {sorted(names)}, for {chosen}")
    params = jax.tree.unflatten(
        jax.tree.structure(abstract_params), [jnp.asarray(arrays[name]) for name in names]
    )
    check_params(chosen, params, "inputs", header["input_size"])
    if _differ(json.loads(json.dumps(_describe(chosen), default=repr)), header["layer"]):
        raise ValueError(f"{path} holds the weights of {header['layer']}; layer is {chosen}")
    return chosen, params


def checked_input_size(layer: Layer, params: Params, given: Sizes | None) -> Sizes:
    """The one that is given, or else the one that `params` were made for. Raises unless they fit `layer`."""
    check_layer("layer", layer)
    input_size = _input_size_of(layer, params) if given is None else given
    check_params(layer, params, "inputs", input_size)
    return input_size


def _input_size_of(layer: Layer, params: Params) -> int:
    """The number of input features that `params` were made for, found among their own sizes."""
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(params)]
    lengths = [length for shape in shapes for length in shape]
    # A cell may also keep the weights for its input and its state in one matrix.
    for size in dict.fromkeys([*lengths, *(a - b for a in lengths for b in lengths if a > b)]):
        with contextlib.suppress(ValueError):
            check_params(layer, params, "inputs", size)
            return size
    raise ValueError(
        f"params has arrays of shapes {shapes}; expected what init gives for {layer}. "
        "If it takes a dict of inputs, give their sizes as input_size"
    )


def _describe(value: Any) -> Any:
    if isinstance(value, Layer):
        kind, fields = type(value), dataclasses.fields(value)  # type: ignore[arg-type]
        name = kind.__name__ if kind in _KINDS.values() else f"{kind.__module__}:{kind.__qualname__}"
        return {"class": name, **{field.name: _describe(getattr(value, field.name)) for field in fields}}
    if isinstance(value, tuple):
        return [*map(_describe, value)]
    return (
        value.item()
        if isinstance(value, np.generic)
        else str(value)
        if isinstance(value, np.dtype)
        else value
    )


def _differ(ours: Any, stored: Any) -> bool:
    """Leaves out what does not define the function, and what is new or has no lasting description."""
    if isinstance(ours, dict) and isinstance(stored, dict):
        classes = (str(each.get("class")).rpartition(":")[2] for each in (ours, stored))
        shared = (ours.keys() & stored.keys()) - {"class", "dropout", "dtype", *_ONLY_FOR_INIT}
        return len(set(classes)) > 1 or any(_differ(ours[name], stored[name]) for name in shared)
    if isinstance(ours, list) and isinstance(stored, list) and len(ours) == len(stored):
        return any(map(_differ, ours, stored))
    return ours != stored and " at 0x" not in str(stored)


def _rebuild(value: Any, path: str | os.PathLike[str]) -> Any:
    if isinstance(value, list):
        return [_rebuild(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    options = dict(value)
    if (name := options.pop("class")) not in _KINDS:
        raise ValueError(
            f"{path} holds the cell {name}, with {options}. Build its layer, and pass it as layer"
        )
    return _KINDS[name](**{field: _rebuild(item, path) for field, item in options.items()})
