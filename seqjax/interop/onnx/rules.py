"""ONNX for JAX's arithmetic, reductions and changes of shape."""

import functools
import string
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.precision import is_rounded
from seqjax.interop.onnx.graph import Graph, Rule, Tensor, Unsupported, Value

# ONNX Runtime has few operators for any other type.
_ARITHMETIC_TYPES = (np.float32, np.int32, np.int64, bool)
_SAME_NAMES = """
    abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul neg pow sign sin
    sinh sqrt sub tan tanh
"""
_ELEMENTWISE = {name: name.capitalize() for name in _SAME_NAMES.split()} | {
    "add_any": "Add",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}


def in_jax(function: Callable[..., Any]) -> Rule:
    """The rule that writes a primitive as `function(*operands, **parameters)`."""
    return lambda graph, _, *operands, **params: graph.call(functools.partial(function, **params), *operands)


def on_numbers(
    graph: Graph, out: Any, kind: str, *operands: Value, further: Any = (), **attributes: Any
) -> str:
    """An operator that takes no booleans. Those of `operands` go through it as integers."""
    _check_arithmetic(*operands)
    numbers = [graph.cast(x, np.int32) if x.dtype == bool else x for x in operands]
    found = graph.node(kind, *numbers, *further, **attributes)
    return graph.cast(found, bool) if operands[0].dtype == out.dtype == bool else found


def _check_arithmetic(*arrays: Any, types: Any = _ARITHMETIC_TYPES) -> None:
    if wrong := [x.dtype for x in arrays if x.dtype not in types]:
        raise Unsupported(f"arithmetic in {wrong[0]}")


def _elementwise(kind: str, **attributes: Any) -> Rule:
    return lambda graph, out, *operands, **_: on_numbers(graph, out, kind, *operands, **attributes)


def _logical(kind: str) -> Rule:
    return lambda graph, out, *xs: graph.node(kind if out.dtype == bool else f"Bitwise{kind}", *xs)


def _reduction(kind: str) -> Rule:
    def rule(graph: Graph, out: Any, x: Value, axes: Any, **_: Any) -> str:
        options = {"further": [graph.sizes(axes)], "keepdims": 0, "noop_with_empty_axes": 1}
        return on_numbers(graph, out, f"Reduce{kind}", x, **options)

    return rule


def _index_of(kind: str) -> Rule:
    def rule(graph: Graph, out: Any, x: Value, axes: Any, **_: Any) -> str:
        return graph.cast(on_numbers(graph, out, kind, x, axis=axes[0], keepdims=0), out.dtype)

    return rule


def _select(graph: Graph, out: Any, which: Value, *cases: Value) -> Any:
    def by_number(which: jax.Array, found: jax.Array, *others: jax.Array) -> jax.Array:
        for number, other in enumerate(others, 1):
            found = jnp.where(which == number, other, found)
        return found

    if which.dtype != bool:
        return graph.call(by_number, which, *cases)
    if out.dtype == bool:
        return graph.call(lambda which, no, yes: which & yes | ~which & no, which, *cases)
    _check_arithmetic(out)
    return graph.node("Where", which, *cases[::-1])


def _product(
    graph: Graph, out: Any, a: Value, b: Value, dimension_numbers: Any, precision: Any, **_: Any
) -> str:
    def operand(x: Value) -> Value | str:
        if is_rounded(precision, out.dtype):
            return graph.cast(graph.cast(x, jnp.bfloat16), out.dtype)
        return x if x.dtype == out.dtype else graph.cast(x, out.dtype)

    _check_arithmetic(out, types=(np.float32, np.int32))
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    if len(b.shape) == 2 and a_summed == (len(a.shape) - 1,) and not a_batch:
        matrix = graph.node("Transpose", operand(b)) if b_summed[0] else operand(b)
        return graph.node("MatMul", operand(a), matrix)
    letters = iter(string.ascii_lowercase)
    left, right = ([next(letters) for _ in x.shape] for x in (a, b))
    for a_axis, b_axis in zip((*a_summed, *a_batch), (*b_summed, *b_batch), strict=True):
        right[b_axis] = left[a_axis]
    result = [left[axis] for axis in a_batch]
    result += [each for each in left + right if (each in left) != (each in right)]
    equation = "{},{}->{}".format(*map("".join, (left, right, result)))
    return graph.node("Einsum", operand(a), operand(b), equation=equation)


def _convolution(
    graph: Graph, out: Any, x: Value, kernel: Value, *, dimension_numbers: Any, padding: Any, **params: Any
) -> str:
    if max(params["lhs_dilation"]) > 1 or params["batch_group_count"] > 1:
        raise Unsupported("a transposed convolution")
    operands = [
        graph.node("Transpose", a, perm=order)
        for a, order in zip((x, kernel), dimension_numbers, strict=False)
    ]
    if is_rounded(params["precision"], out.dtype):
        operands = [graph.cast(graph.cast(a, jnp.bfloat16), out.dtype) for a in operands]
    _check_arithmetic(x, types=[np.float32])
    # Unlike the operator's own padding, this may depend on the length.
    operands[0] = graph.node("Pad", operands[0], graph.sizes(_pads([(0, 0), (0, 0), *padding])))
    options = {"strides": params["window_strides"], "dilations": params["rhs_dilation"]}
    found = graph.node("Conv", *operands, group=params["feature_group_count"], **options)
    return graph.node("Transpose", found, perm=np.argsort(dimension_numbers.out_spec).tolist())


def _pooling(combine: Callable[..., Any], neutral: float) -> Rule:
    def pooled(
        x: jax.Array, window_dimensions: Any, window_strides: Any, padding: Any, **dilations: Any
    ) -> Any:
        if max(*dilations["base_dilation"], *dilations["window_dilation"]) > 1:
            raise Unsupported("dilated pooling")
        x = jnp.pad(x, padding, constant_values=neutral)
        for axis, (width, stride) in enumerate(zip(window_dimensions, window_strides, strict=True)):
            ends = (x.shape[axis] - width + 1 + start for start in range(width))
            shifted = [jax.lax.slice_in_dim(x, start, end, stride, axis) for start, end in enumerate(ends)]
            x = functools.reduce(combine, shifted)
        return x

    return in_jax(pooled)


def _pads(padding: Any) -> list[Any]:
    return [each[0] for each in padding] + [each[1] for each in padding]


def _pad(graph: Graph, out: Any, x: Value, value: Value, padding_config: Any) -> str:
    if any(interior for _, _, interior in padding_config):
        raise Unsupported("padding between elements")
    numbers = [graph.cast(each, np.int32) if out.dtype == bool else each for each in (x, value)]
    return graph.cast(
        graph.node("Pad", numbers[0], graph.sizes(_pads(padding_config)), numbers[1]), out.dtype
    )


def _broadcast(graph: Graph, out: Any, x: Value, broadcast_dimensions: Any, **_: Any) -> Value | str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(out.ndim))
    x = x if shape == x.shape else graph.reshape(x, shape)
    return x if shape == out.shape else graph.node("Expand", x, graph.sizes(out.shape))


def _reshape(graph: Graph, out: Any, x: Value, dimensions: Any, **_: Any) -> str:
    return graph.reshape(x if dimensions is None else graph.node("Transpose", x, perm=dimensions), out.shape)


def _iota(graph: Graph, out: Any, dimension: int, **_: Any) -> Value | str:
    size = out.shape[dimension]
    steps = graph.node("Range", np.int64(0), graph.reshape(graph.sizes([size]), ()), np.int64(1))
    return _broadcast(graph, out, Tensor(graph.cast(steps, out.dtype), (size,), out.dtype), [dimension])


def _concatenate(graph: Graph, out: Any, *parts: Value, dimension: int) -> str:
    return graph.node("Concat", *([x for x in parts if x.shape[dimension] != 0] or parts), axis=dimension)


def _log1p(x: jax.Array, **_: Any) -> jax.Array:
    """Kahan's formula, which undoes the rounding of 1 + x."""
    u = 1 + x
    return jnp.where((u == 1) | (u == jnp.inf), x, jnp.log(u) * (x / (u - 1)))


def _round(graph: Graph, out: Any, x: Value, rounding_method: Any) -> Any:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.node("Round", x)
    return graph.call(lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5), x)


def _integer_power(x: jax.Array, y: int) -> jax.Array:
    product = functools.reduce(jnp.multiply, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


RULES: dict[str, Rule] = {
    **{name: _elementwise(kind) for name, kind in _ELEMENTWISE.items()},
    **{name: _logical(name.capitalize()) for name in ("and", "or", "xor", "not")},
    **{f"reduce_{name}": _reduction(kind) for name, kind in _REDUCTIONS.items()},
    **dict.fromkeys(
        ("copy", "name", "stop_gradient", "optimization_barrier", "sharding_constraint", "device_put"),
        lambda graph, out, *operands, **_: list(operands),
    ),
    "rem": _elementwise("Mod", fmod=1),
    "ne": in_jax(lambda a, b: ~(a == b)),
    # ONNX Runtime's own rounds its lower tail to 0, which has no logarithm.
    "logistic": in_jax(lambda x, **_: 1 / (1 + jnp.exp(-x))),
    "square": in_jax(lambda x: x * x),
    "integer_pow": in_jax(_integer_power),
    "rsqrt": in_jax(lambda x, **_: 1 / jnp.sqrt(x)),
    "exp2": in_jax(lambda x, **_: 2.0**x),
    "log1p": in_jax(_log1p),
    "expm1": in_jax(
        lambda x, **_: jnp.where(jnp.abs(x) < 1, jnp.tanh(x / 2) * (jnp.exp(x) + 1), jnp.exp(x) - 1)
    ),
    "erfc": in_jax(lambda x, **_: 1 - jax.lax.erf(x)),
    "is_finite": in_jax(lambda x: jnp.abs(x) < jnp.inf),
    "clamp": in_jax(lambda low, x, high: jnp.clip(x, low, high)),
    "round": _round,
    "select_n": _select,
    "convert_element_type": lambda graph, out, x, **_: (
        x if x.dtype == out.dtype else graph.cast(x, out.dtype)
    ),
    "argmax": _index_of("ArgMax"),
    "argmin": _index_of("ArgMin"),
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _pooling(jnp.add, 0),
    "reduce_window_max": _pooling(jnp.maximum, -np.inf),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda graph, out, x, dimensions: graph.node("Squeeze", x, graph.sizes(dimensions)),
    "transpose": lambda graph, out, x, permutation: graph.node("Transpose", x, perm=permutation),
    "tile": lambda graph, out, x, reps: graph.node("Tile", x, graph.sizes(reps)),
    "stack": in_jax(lambda *xs, axis: jnp.concatenate([jnp.expand_dims(x, axis) for x in xs], axis)),
    "unstack": in_jax(
        lambda x, axis: [jax.lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])]
    ),
    "concatenate": _concatenate,
    "split": lambda graph, out, x, sizes, axis: graph.nodes(
        "Split", x, graph.sizes(sizes), results=len(sizes), axis=axis
    ),
    "pad": _pad,
    "iota": _iota,
    "dim_as_value": lambda graph, out, dim: graph.cast(graph.reshape(graph.sizes([dim]), ()), out.dtype),
}
