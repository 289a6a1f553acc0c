"""Between a task's own pytrees, which may be NNX or Equinox modules, and the plain arrays of training.

Training holds `weights`, which take gradients, and `buffers`, which do not. `weights` has the structure of
the parameters, with `None` in place of any other leaf.
"""

import collections
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.cells.shapes import is_key
from seqjax.errors import UsageError, described
from seqjax.training.paths import path_name

if TYPE_CHECKING:
    from seqjax.training.task import Task

# "state" is the task's, and "others" the arrays among its parameters that take no gradient.
Buffers: TypeAlias = dict[str, Any]


class _Leaf(NamedTuple):
    role: str  # "weight", "buffer" or "static"
    value: Any  # a static leaf itself, or else an array's shape and type


class Packing:
    """`abstract` is the shapes of the weights and the buffers, or `None` for a fit's arrays by name."""

    def __init__(self, task: "Task") -> None:
        self._task = task
        self._params_tree: Any
        self._state_tree: Any
        self.abstract: Any = jax.eval_shape(self._learn, jax.random.key(0)) if task.takes_steps else None

    def init(self, key: jax.Array) -> tuple[Params, Buffers]:
        return self.pack(self._task.init(key), self._task.init_state(key))

    def pack(self, params: Params, state: Any, method: str = "init") -> tuple[Params, Buffers]:
        if not self._task.takes_steps:
            return params, {"state": state}
        found = self._arrays(params, self._params, method, "parameters")
        weights = [x if leaf.role == "weight" else None for x, leaf in zip(found, self._params, strict=True)]
        others = [x for x, leaf in zip(found, self._params, strict=True) if leaf.role == "buffer"]
        state = self._state_tree.unflatten(self._arrays(state, self._state, method, "state"))
        return self._params_tree.unflatten(weights), {"state": state, "others": others}

    def unpack(self, weights: Params, buffers: Buffers, training: bool = False) -> tuple[Params, Any]:
        """Unless for `training`, modules are in their evaluation mode."""
        if not self._task.takes_steps:
            return weights, buffers["state"]
        sources = {"weight": iter(jax.tree.leaves(weights)), "buffer": iter(buffers["others"])}
        state = _filled(self._state, {"buffer": iter(jax.tree.leaves(buffers["state"]))})
        params = self._params_tree.unflatten(_filled(self._params, sources))
        return params if training else _in_evaluation(params), self._state_tree.unflatten(state)

    def _learn(self, key: jax.Array) -> tuple[Params, Buffers]:
        params, state = self._task.init(key), self._task.init_state(key)
        self._params_tree, self._state_tree = jax.tree.structure(params), jax.tree.structure(state)
        self._params, self._state = list(_leaves(params, "weight")), list(_leaves(state, "buffer"))
        method = f"{type(self._task).__name__}.init"
        if not any(leaf.role == "weight" for leaf in self._params):
            raise UsageError(
                f"{method} returned {described(params)}; expected a pytree with arrays of floats"
            )
        if isinstance(params, Mapping) and "batch_stats" in params:
            raise UsageError(
                f'{method} returned "batch_stats" among the parameters. They take no gradient, so return '
                "them from init_state"
            )
        packed = self.pack(params, state)
        names = collections.Counter(path_name(path) for path, _ in jax.tree.leaves_with_path(packed))
        if (twice := names.most_common(1)[0])[1] > 1:
            raise UsageError(f"{method} returned two arrays whose path is {twice[0].partition('.')[2]}")
        return packed

    def _arrays(self, tree: Any, leaves: list[_Leaf], method: str, what: str) -> list[Any]:
        """`None` for each static leaf. A random key becomes its integers, which NumPy can hold."""

        def refuse(found: str, expected: str) -> UsageError:
            name = f"{type(self._task).__name__}.{method}"
            return UsageError(f"{name} returned {found} in its {what}; expected {expected}, as at the start")

        if len(found := jax.tree.leaves(tree)) != len(leaves):
            raise refuse(f"{len(found)} leaves", str(len(leaves)))
        arrays: list[Any] = []
        for x, leaf in zip(found, leaves, strict=True):
            if leaf.role == "static":
                arrays.append(None)
            elif np.shape(x) != leaf.value.shape:
                raise refuse(described(x), described(leaf.value))
            elif is_key(leaf.value):
                arrays.append(jax.random.key_data(x))
            elif jnp.issubdtype(jnp.result_type(x), jnp.inexact) > jnp.issubdtype(
                leaf.value.dtype, jnp.inexact
            ):
                raise refuse(described(jnp.asarray(x)), described(leaf.value))
            else:
                arrays.append(
                    x if getattr(x, "dtype", None) == leaf.value.dtype else jnp.asarray(x, leaf.value.dtype)
                )
        return arrays


def _leaves(tree: Any, role: str, in_equinox: bool = False) -> Iterator[_Leaf]:
    """Equinox keeps its options, such as a dropout rate, as leaves. NNX marks what takes no gradient."""
    equinox, nnx = sys.modules.get("equinox"), sys.modules.get("flax.nnx")

    def is_marked(node: Any) -> bool:
        if nnx and role == "weight" and isinstance(node, nnx.Variable):
            return not isinstance(node, nnx.Param)
        return bool(equinox and not in_equinox and isinstance(node, equinox.Module))

    for node in jax.tree.leaves(tree, is_marked):
        numbers = () if in_equinox else (float, complex) if role == "weight" else (int, float, complex)
        if is_marked(node):
            is_module = bool(equinox and isinstance(node, equinox.Module))
            yield from _leaves(node, role if is_module else "buffer", is_module)
        elif isinstance(node, (jax.Array, np.ndarray, np.generic, *numbers)):
            array = jnp.asarray(node)
            takes_gradient = not is_key(array) and jnp.issubdtype(array.dtype, jnp.inexact)
            yield _Leaf(role if takes_gradient else "buffer", jax.ShapeDtypeStruct(array.shape, array.dtype))
        else:
            yield _Leaf("static", node)


def _in_evaluation(params: Params) -> Params:
    equinox, nnx = sys.modules.get("equinox"), sys.modules.get("flax.nnx")
    kinds = tuple(library.Module for library in (equinox, nnx) if library)

    def switched(node: Any) -> Any:
        if equinox and isinstance(node, equinox.Module):
            return equinox.nn.inference_mode(node)
        if nnx and isinstance(node, nnx.Module):
            node.eval()
        return node

    return jax.tree.map(switched, params, is_leaf=lambda node: isinstance(node, kinds))


def _filled(leaves: list[_Leaf], sources: Mapping[str, Iterator[Any]]) -> list[Any]:
    def fill(leaf: _Leaf) -> Any:
        if leaf.role == "static":
            return leaf.value
        array = next(sources[leaf.role])
        if not is_key(leaf.value):
            return array
        return jax.random.wrap_key_data(array, impl=_key_implementation(leaf.value))

    return list(map(fill, leaves))


def _key_implementation(abstract: Any) -> Any:
    found = []
    jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), abstract)
    return found[0]
