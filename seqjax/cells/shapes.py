"""Shape checks whose errors name the argument, what came and what was expected."""

import functools
from collections.abc import Hashable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np


class _Initialisable(Hashable, Protocol):
    def init(self, key: jax.Array, input_size: Any) -> Any: ...


def check_size(name: str, size: Any) -> None:
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"{name} is {size!r}; expected a positive integer")


def check_switch(name: str, value: Any) -> None:
    """The text "false" would count as true."""
    if value not in (True, False):
        raise ValueError(f"{name} is {value!r}; expected True or False")


def check_hashable(layer: object) -> None:
    try:
        hash(layer)
    except TypeError as error:
        raise TypeError(
            f"{type(layer).__name__} is not hashable; declare cells and layers with @dataclass(frozen=True), "
            "and keep arrays and lists out of their fields"
        ) from error


def check_params(layer: _Initialisable, params: Any, input_name: str, input_size: Any) -> None:
    """Raises unless `params` is laid out as `layer.init` lays it out for inputs of this size."""
    check_hashable(layer)
    sizes, structure = jax.tree.flatten(input_size)
    try:
        expected = _param_shapes(layer, structure, tuple(sizes))
    except (TypeError, KeyError, AttributeError) as error:  # A dict where it wants a number, or the reverse.
        raise ValueError(
            f"{layer} cannot take {input_name} with {input_size} features: its init raises "
            f"{type(error).__name__}: {error}"
        ) from error
    if difference := _difference("params", _shapes(params), expected):
        raise ValueError(f"{difference}, for {layer} on {input_name} with {input_size} features")


def check_carry(carry: Any, initial_carry: Any) -> None:
    if difference := _difference("carry", _shapes(carry), _shapes(initial_carry)):
        raise ValueError(f"{difference}, as initial_carry gives for this batch")


def check_returned_carry(layer: object, returned: Any, given: Any, time_axes: tuple[int, ...]) -> None:
    expected = {path: (*time_axes, *shape) for path, shape in _shapes(given).items()}
    if difference := _difference("carry", _shapes(returned), expected):
        why = "since context.return_carries is true" if time_axes else "as it was given"
        raise ValueError(f"from {type(layer).__name__}.apply_sequence, {difference}, {why}")


def check_leading(name: str, tree: Any, axes: tuple[int, ...], meaning: str) -> None:
    for path, shape in _shapes(tree).items():
        if shape[: len(axes)] != axes:
            where = f" at {path}" if path else ""
            raise ValueError(f"{name} has shape {shape}{where}; expected it to start with {axes}, {meaning}")


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def zero_padding(mask: jax.Array | None, tree: Any) -> Any:
    """Padding is replaced and not just ignored, since 0 * NaN is NaN."""
    return tree if mask is None else where_rows(mask, tree, jax.tree.map(jnp.zeros_like, tree))


def checked_reset(reset: Any, batch_shape: tuple[int, ...]) -> jax.Array:
    reset = jnp.asarray(reset, bool)
    if reset.shape not in (batch_shape, ()):
        raise ValueError(f"reset has shape {reset.shape}; expected {batch_shape}, the batch shape of x")
    return reset


def where_rows(rows: jax.Array, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` on trees of arrays that start with the axes of `rows`."""

    def select(a: jax.Array, b: jax.Array) -> jax.Array:
        if jnp.shape(b)[: rows.ndim] != rows.shape:
            raise ValueError(
                f"carry holds an array of shape {jnp.shape(b)}; with masks or resets, "
                f"each must start with the batch shape {rows.shape}"
            )
        flags = jnp.expand_dims(rows, range(rows.ndim, jnp.ndim(b)))
        if flags.shape == jnp.shape(b):  # Explicit sharding reaches these only through a broadcast or a sum.
            a, b = (x + jnp.zeros_like(flags, jnp.result_type(x)) for x in (a, b))
        return jnp.where(flags, a, b)

    return jax.tree.map(select, chosen, otherwise)


_Shapes = dict[str, tuple[int, ...]]


def _shapes(tree: Any) -> _Shapes:
    return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


@functools.lru_cache(maxsize=256)
def _param_shapes(layer: _Initialisable, structure: Any, sizes: tuple[int, ...]) -> _Shapes:
    input_size = jax.tree.unflatten(structure, sizes)
    return _shapes(jax.eval_shape(lambda: layer.init(jax.random.key(0), input_size)))


def _difference(name: str, found: _Shapes, expected: _Shapes) -> str | None:
    if found.keys() != expected.keys():
        holds, should_hold = (", ".join(name + path for path in paths) for paths in (found, expected))
        return f"{name} holds the arrays ({holds}); expected ({should_hold})"
    for path, shape in found.items():
        if shape != expected[path]:
            return f"{name}{path} has shape {shape}; expected {expected[path]}"
    return None
