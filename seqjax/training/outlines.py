"""A batch's outline: its structure, shapes and ranges, from which a run can draw inputs without its data."""

import collections
import sys
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.models.cell_outputs import draw

ROWS = 2


def outline(tree: Any) -> Any:
    """A batch's structure as JSON, with each array's shape, type and range. Other nodes are left out."""
    if isinstance(tree, np.ndarray | np.generic | jax.Array):
        values = np.asarray(tree).real.astype(float)
        values = values[np.isfinite(values)]
        # Whole numbers are enough to keep an index, or the argument of a logarithm, within its range.
        low, high = (np.floor(values.min()), np.ceil(values.max())) if values.size else (0, 0)
        shape = [ROWS, *tree.shape[1:]] if tree.ndim else []
        return {"shape": shape, "dtype": tree.dtype.name, "range": [low, high]}
    if hasattr(tree, "_asdict"):
        return {
            "tuple": f"{type(tree).__module__}:{type(tree).__name__}",
            "items": outline(tree._asdict())["items"],
        }
    if isinstance(tree, Mapping):
        return {"items": [[name, outline(each)] for name, each in tree.items()]}
    return [outline(each) for each in tree] if isinstance(tree, tuple | list) else None


def outlined_arrays(node: Any, name: str = "") -> dict[str, list[int]]:
    """The shape of each array that has rows, by its path."""
    if node is None or "shape" in node:
        return {name: node["shape"]} if node and node["shape"] else {}
    items = enumerate(node) if isinstance(node, list) else node["items"]
    found = (outlined_arrays(each, f"{name}.{key}".removeprefix(".")) for key, each in items)
    return {path: shape for part in found for path, shape in part.items()}


def drawn(node: Any, name: str) -> Any:
    if node is None or isinstance(node, list):
        return node and tuple(drawn(each, f"{name}.{index}") for index, each in enumerate(node))
    if "shape" in node:
        (low, high), dtype = node["range"], jnp.dtype(node["dtype"])
        values = low + (high - low) * (draw(name, tuple(node["shape"])) / 12**0.5 + 0.5)
        return np.asarray(values if jnp.issubdtype(dtype, jnp.inexact) else np.round(values)).astype(dtype)
    items = {key: drawn(each, f"{name}.{key}") for key, each in node["items"]}
    if "tuple" not in node:
        return items
    # A run decides no import, and can have nothing called but a named tuple.
    module, _, label = node["tuple"].partition(":")
    found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(label)
    if not (
        isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", ()) == (*items,)
    ):
        found = cast(Any, collections.namedtuple)("Batch", items)
    return found(*items.values())
