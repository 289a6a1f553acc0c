"""The graph's element-wise operations in JAX. All arrays are float32, and an integer keeps its own bits."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_Operation: TypeAlias = Callable[..., jax.Array]


def integers(words: Any) -> jax.Array:
    return lax.bitcast_convert_type(words, np.int32)


def words(integers: Any) -> jax.Array:
    return lax.bitcast_convert_type(integers, np.float32)


def _truth(compare: _Operation, read: _Operation = jnp.asarray) -> _Operation:
    return lambda a, b: jnp.where(compare(read(a), read(b)), np.float32(1), np.float32(0))


def _on_integers(operation: _Operation) -> _Operation:
    return lambda a, b: words(operation(integers(a), integers(b)))


_SAME_NAME = "add sub mul div max min neg abs sqrt rsqrt exp log logistic tanh sin cos"
_SAME_NAME_IN_XLA = "sign floor round expm1 log1p erf erfc asinh asin acos atan2 pow rem"
_EVERYWHERE: dict[str, _Operation] = {
    **{name: getattr(lax, name) for name in _SAME_NAME.split()},
    **{name: _truth(getattr(lax, name)) for name in ("lt", "le", "eq", "ne")},
    **{f"integer_{name}": _truth(getattr(lax, name), integers) for name in ("lt", "le", "eq", "ne")},
    **{f"integer_{name}": _on_integers(getattr(lax, name)) for name in ("add", "sub", "mul", "div", "rem")},
    "integer_and": _on_integers(lax.bitwise_and),
    "integer_to_float": lambda a: integers(a).astype(np.float32),
    "float_to_integer": lambda a: words(a.astype(np.int32)),
    "round_to_bfloat16": lambda a: a.astype(jnp.bfloat16).astype(np.float32),
    "round_to_even": lambda a: lax.round(a, lax.RoundingMethod.TO_NEAREST_EVEN),
    "select": lambda which, a, b: jnp.where(which != 0, b, a),
    "tanh_gradient": lambda a, b: a * ((1 - b) * (1 + b)),
}
IN_XLA = _EVERYWHERE | {name: getattr(lax, name) for name in _SAME_NAME_IN_XLA.split()}


# Mosaic GPU lacks the functions below.
def _floor(x: jax.Array) -> jax.Array:
    nearest = _EVERYWHERE["round_to_even"](x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _round(x: jax.Array) -> jax.Array:
    below = _floor(abs(x))
    return _with_sign(x, jnp.where(abs(x) - below >= 0.5, below + 1, below))


def _with_sign(x: jax.Array, size: jax.Array) -> jax.Array:
    return jnp.where(x < 0, -size, size)


def _expm1(x: jax.Array) -> jax.Array:
    """With t = tanh(x / 2), it is 2t / (1 - t), in which nothing cancels near zero."""
    t = lax.tanh(x * 0.5)
    return jnp.where(abs(x) < 1, (t + t) / (1 - t), lax.exp(x) - 1)


def _log1p(x: jax.Array) -> jax.Array:
    """With s = x / (2 + x), it is 2 artanh(s), whose series is short near zero."""
    s = x / (2 + x)
    series = 1 + s * s * (1 / 3 + s * s * (1 / 5 + s * s * (1 / 7 + s * s * (1 / 9))))
    return jnp.where(abs(x) < 0.3, (s + s) * series, lax.log(1 + x))


def _asinh(x: jax.Array) -> jax.Array:
    size = abs(x)
    near = _log1p(size + size * size / (1 + lax.sqrt(1 + size * size)))
    return _with_sign(x, jnp.where(size < 1e9, near, lax.log(size) + math.log(2)))


def _tail(x: jax.Array) -> jax.Array:
    """erfc of a positive number, to 2e-7, by formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.3275911 * x)
    series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    return t * series * lax.exp(-x * x)


def _pow(x: jax.Array, y: jax.Array) -> jax.Array:
    size = jnp.where((y == 0) | (abs(x) == 1), 1, lax.exp(y * lax.log(abs(x))))
    signed = jnp.where(_floor(y * 0.5) * 2 == y, size, jnp.where(_floor(y) == y, -size, np.nan))
    return jnp.where(x < 0, signed, size)


IN_MOSAIC: dict[str, _Operation] = _EVERYWHERE | {
    "asinh": _asinh,
    "erf": lambda x: _with_sign(x, 1 - _tail(abs(x))),
    "erfc": lambda x: jnp.where(x < 0, 2 - _tail(-x), _tail(x)),
    "expm1": _expm1,
    "floor": _floor,
    "log1p": _log1p,
    "pow": _pow,
    "rem": lambda a, b: a - b * _with_sign(a / b, _floor(abs(a / b))),
    "round": _round,
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
}

# For each reduction: its operation on two values, on an axis, and the value that changes nothing.
REDUCTIONS: dict[str, tuple[str, _Operation, float]] = {
    "reduce_sum": ("add", jnp.sum, 0),
    "reduce_max": ("max", jnp.max, -math.inf),
    "reduce_min": ("min", jnp.min, math.inf),
}


def to_tf32(x: jax.Array) -> jax.Array:
    """Rounds to nearest. The tensor cores would truncate, which shrinks every product a little."""
    return jnp.where(x == x, words((integers(x) + 0x1000) & -0x2000), x)
