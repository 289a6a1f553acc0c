"""What each of JAX's primitives is, on arrays of addresses. The axis of rows has length 1 in them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.precision import is_rounded
from seqjax.kernels.fused.compiler.graph import Addresses, Graph, Unsupported, View, check_width
from seqjax.kernels.fused.compiler.weights import Strided

_Rule: TypeAlias = Callable[..., Addresses]


def _broadcast(x: Addresses, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Addresses:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _slice(x: Addresses, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Addresses:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: Addresses, value: Addresses, *, padding_config: Any, shape: Any, **_: Any) -> Addresses:
    places = [
        low + np.arange(size) * (gap + 1) for size, (low, _, gap) in zip(x.shape, padding_config, strict=True)
    ]
    kept = [(at >= 0) & (at < size) for at, size in zip(places, shape, strict=True)]
    result = np.full(shape, value)
    result[np.ix_(*(at[keep] for at, keep in zip(places, kept, strict=True)))] = x[np.ix_(*kept)]
    return result


def _reshape(x: Addresses, *, dimensions: Any = None, shape: Any, **_: Any) -> Addresses:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(shape)


# These get their operands, the primitive's parameters, the `shape` of the result, and the address of `zero`.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda x, dimensions, **_: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, shape, **_: x.reshape(shape),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "take": lambda x, positions, zero, **_: np.append(x, np.full((len(x), 1), zero), 1)[:, list(positions)],
    "tile": lambda x, shape, **_: np.tile(x, np.floor_divide(shape, x.shape)),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    "unstack": lambda x, axis, **_: list(np.moveaxis(x, axis, 0)),
    "optimization_barrier": lambda *xs, **_: list(xs),
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda x, **_: x),
}

REDUCTIONS = {name: name for name in ("reduce_sum", "reduce_max", "reduce_min")}
REDUCTIONS |= {"reduce_or": "reduce_max", "reduce_and": "reduce_min"}
# These are made of the element-wise operation that they repeat, as are the reductions of integers.
PREFIXES = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
_FOLDS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}


class _Operations:
    """`op.mul(x, 2.0)` adds that operation to the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __getattr__(self, name: str) -> _Rule:
        def apply(*operands: Any) -> Addresses:
            arrays = (self.graph.constant(x) if type(x) in (int, float) else x for x in operands)
            return self.graph.elementwise(name, *arrays)

        return apply


def _direct(name: str, swapped: bool = False) -> _Rule:
    return lambda op, *xs, **_: getattr(op, name)(*xs[:: -1 if swapped else 1])


def _comparisons(prefix: str) -> dict[str, _Rule]:
    rules = {name: _direct(prefix + name) for name in ("lt", "le", "eq", "ne")}
    return rules | {"gt": _direct(f"{prefix}lt", swapped=True), "ge": _direct(f"{prefix}le", swapped=True)}


def _integer_pow(op: _Operations, x: Addresses, *, y: int, **_: Any) -> Addresses:
    if y < 0:
        return op.div(1.0, _integer_pow(op, x, y=-y))
    if y < 2:
        return x if y else np.broadcast_to(op.graph.constant(1.0), x.shape)
    half = _integer_pow(op, x, y=y // 2)
    return op.mul(op.mul(half, half), x) if y % 2 else op.mul(half, half)


def _integer_max(op: _Operations, a: Addresses, b: Addresses, **_: Any) -> Addresses:
    return op.select(op.integer_lt(a, b), a, b)


def _integer_min(op: _Operations, a: Addresses, b: Addresses, **_: Any) -> Addresses:
    return op.select(op.integer_lt(b, a), a, b)


def _polynomial(op: _Operations, x: Addresses, *lowest_first: Addresses, **_: Any) -> Addresses:
    total = np.broadcast_to(lowest_first[-1], np.broadcast_shapes(x.shape, lowest_first[-1].shape))
    for coefficient in lowest_first[-2::-1]:
        total = op.add(op.mul(total, x), coefficient)
    return total


def _round(op: _Operations, x: Addresses, *, rounding_method: Any, **_: Any) -> Addresses:
    return op.round(x) if rounding_method == jax.lax.RoundingMethod.AWAY_FROM_ZERO else op.round_to_even(x)


def _sinh(op: _Operations, x: Addresses, **_: Any) -> Addresses:
    return op.mul(op.sub(op.expm1(x), op.expm1(op.neg(x))), 0.5)


_SAME_NAME = """
    sub mul div rem pow max min neg abs sign floor sqrt rsqrt exp expm1 log log1p logistic tanh erf erfc
    sin cos asin acos atan2 asinh
"""
_ON_FLOATS: dict[str, _Rule] = {
    **{name: _direct(name) for name in _SAME_NAME.split()},
    **_comparisons(""),
    **dict.fromkeys(("add", "add_any"), lambda op, a, b, **_: op.graph.plus(a, b)),
    "atan": lambda op, x, **_: op.atan2(x, 1.0),
    "atanh": lambda op, x, **_: op.mul(op.sub(op.log1p(x), op.log1p(op.neg(x))), 0.5),
    "ceil": lambda op, x, **_: op.neg(op.floor(op.neg(x))),
    "clamp": lambda op, low, x, high, **_: op.min(op.max(x, low), high),
    "cosh": lambda op, x, **_: op.mul(op.add(op.exp(x), op.exp(op.neg(x))), 0.5),
    "exp2": lambda op, x, **_: op.exp(op.mul(x, math.log(2))),
    "integer_pow": _integer_pow,
    "is_finite": lambda op, x, **_: op.lt(op.abs(x), math.inf),
    "log2": lambda op, x, **_: op.div(op.log(x), math.log(2)),
    "one_minus_square": lambda op, x, **_: op.tanh_gradient(1.0, x),
    "polynomial": _polynomial,
    "round": _round,
    "sinh": _sinh,
    "square": lambda op, x, **_: op.mul(x, x),
    "tan": lambda op, x, **_: op.div(op.sin(x), op.cos(x)),
}
_ON_INTEGERS: dict[str, _Rule] = {
    **{name: _direct(f"integer_{name}") for name in ("add", "sub", "mul", "div", "rem", "and")},
    **_comparisons("integer_"),
    "neg": lambda op, x, **_: op.integer_sub(0, x),
    "sign": lambda op, x, **_: op.select(op.integer_lt(x, 0), op.select(op.integer_lt(0, x), 0, 1), -1),
    "max": _integer_max,
    "min": _integer_min,
    "clamp": lambda op, low, x, high, **_: _integer_min(op, _integer_max(op, x, low), high),
}
_ON_BOOLEANS: dict[str, _Rule] = {
    **_comparisons(""),
    "and": _direct("min"),
    "or": _direct("max"),
    "xor": _direct("ne"),
    "not": lambda op, x, **_: op.sub(1.0, x),
}
ARITHMETIC = {"f": _ON_FLOATS, "i": _ON_INTEGERS, "b": _ON_BOOLEANS}
_CONVERSIONS: dict[str, _Rule] = {
    **dict.fromkeys(("ff", "ii", "bb", "bf"), lambda op, x: x),
    "if": lambda op, x: op.integer_to_float(x),
    "fi": lambda op, x: op.float_to_integer(x),
    "fb": lambda op, x: op.ne(x, 0.0),
    "ib": lambda op, x: op.integer_ne(x, 0),
    "bi": lambda op, x: op.select(x, 0, 1),
}
NAMES = {
    *MOVES,
    *REDUCTIONS,
    *PREFIXES,
    *_FOLDS,
    "argmax",
    "argmin",
    "iota",
    "convert_element_type",
    "bitcast_convert_type",
    "dot_general",
    "select_n",
}.union(*ARITHMETIC.values())


def kind(dtype: Any) -> str:
    return "f" if jnp.issubdtype(dtype, jnp.floating) else "i" if jnp.issubdtype(dtype, jnp.integer) else "b"


def compute(graph: Graph, eqn: Any, operands: list[Any], shape: tuple[int, ...]) -> Addresses:
    """Any primitive that is not a move."""
    if eqn.primitive.name == "iota":
        axis = eqn.params["dimension"]
        numbers = graph.constant(np.arange(shape[axis]).astype(eqn.params["dtype"]))
        return _broadcast(numbers, shape=shape, broadcast_dimensions=[axis])
    name, op, kinds = eqn.primitive.name, _Operations(graph), [kind(atom.aval.dtype) for atom in eqn.invars]
    conversion = kinds[0] + kind(eqn.outvars[0].aval.dtype)
    if name == "pow" and kinds == ["f", "i"]:
        return op.pow(operands[0], op.integer_to_float(operands[1]))
    if name in ARITHMETIC[kinds[0]]:
        return ARITHMETIC[kinds[0]][name](op, *operands, **eqn.params)
    if name == "convert_element_type" and conversion in _CONVERSIONS:
        return _CONVERSIONS[conversion](op, *operands)
    if name == "bitcast_convert_type" and all(
        var.aval.dtype in (np.float32, np.int32) for var in (*eqn.invars, *eqn.outvars)
    ):
        return operands[0]
    if name == "select_n" and kinds[0] == "b" and len(operands) == 3:
        return op.select(*operands)
    if name == "select_n" and kinds[0] == "i":
        which, result, *others = operands
        for index, other in enumerate(others, 1):
            result = op.select(op.integer_eq(which, index), result, other)
        return result
    if name in REDUCTIONS and kinds[0] != "i":
        return graph.reduce(REDUCTIONS[name], operands[0], eqn.params["axes"])
    if repeated := ARITHMETIC[kinds[0]].get((PREFIXES | _FOLDS).get(name, "")):
        return (_prefixes if name in PREFIXES else _fold)(
            functools.partial(repeated, op), *operands, **eqn.params
        )
    if name in ("argmax", "argmin") and kinds[0] != "i":
        return _first_extreme(op, f"reduce_{name[3:]}", *operands, **eqn.params)
    if name == "dot_general" and kinds == ["f", "f"]:
        if is_rounded(eqn.params["precision"], eqn.outvars[0].aval.dtype):
            # Weights are rounded as they are packed.
            operands = [x if isinstance(x, Strided) else op.round_to_bfloat16(x) for x in operands]
        multiply = _matmul if isinstance(operands[1], Strided) else _multiply_out
        return multiply(graph, *operands, eqn.params["dimension_numbers"])  # type: ignore[call-arg]
    if name == "gather" and isinstance(table := operands[0], Strided):
        (view,) = table.views((), (0,))
        return graph.add("lookup", (1, view.columns), [graph.ref(operands[1])], view)
    types = " and ".join(dict.fromkeys(str(var.aval.dtype) for var in (*eqn.invars, *eqn.outvars)))
    raise Unsupported(f"its step uses {name} with {types}, which the kernel lacks")


def _prefixes(combine: _Rule, x: Addresses, *, axis: int, reverse: bool) -> Addresses:
    """Hillis and Steele's scan, which takes a few wide operations."""
    along = np.moveaxis(x := x.copy(), axis, -1)
    for level in range((along.shape[-1] - 1).bit_length()):
        earlier, later = along[..., : -(2**level)], along[..., 2**level :]
        (earlier if reverse else later)[...] = combine(earlier, later)
    return x


def _fold(combine: _Rule, x: Addresses, *, axes: Sequence[int], **_: Any) -> Addresses:
    x = np.moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[axis] for axis in axes), -1)
    while half := len(x) // 2:
        x = np.concatenate([combine(x[:half], x[half : 2 * half]), x[2 * half :]])
    return x


def _first_extreme(
    op: _Operations, reduction: str, x: Addresses, *, axes: Sequence[int], **_: Any
) -> Addresses:
    """Its index. A NaN counts as the extreme."""
    x, graph = np.moveaxis(x, axes[0], -1), op.graph
    is_extreme = op.max(op.eq(x, graph.reduce(reduction, x, [x.ndim - 1])[..., None]), op.ne(x, x))
    indices = op.select(is_extreme, math.inf, graph.constant(np.arange(x.shape[-1], dtype=np.float32)))
    return op.float_to_integer(graph.reduce("reduce_min", indices, [x.ndim - 1]))


def gemms(x: Addresses, weights: Strided, dimensions: Any) -> list[tuple[Addresses, View]]:
    """The vectors and matrices of a product, in the order of its result."""
    (x_contracted, contracted), (x_batch, batch) = dimensions
    x_contracted = [x_contracted[index] for index in np.argsort(contracted)]
    free = [axis for axis in range(x.ndim) if axis not in (*x_batch, *x_contracted)]
    views = weights.views(batch, contracted)
    stacks = x.transpose(*x_batch, *free, *x_contracted).reshape(len(views), -1, views[0].rows)
    return [(vector, view) for vectors, view in zip(stacks, views, strict=True) for vector in vectors]


def _matmul(graph: Graph, x: Addresses, weights: Strided, dimensions: Any) -> Addresses:
    pairs = gemms(x, weights, dimensions)
    return np.concatenate([graph.add("matmul", [view.columns], [graph.ref(x)], view) for x, view in pairs])


def _multiply_out(graph: Graph, a: Addresses, b: Addresses, dimensions: Any) -> Addresses:
    """A product of two arrays that both change, such as a matrix state and a query."""
    (a_contracted, b_contracted), (a_batch, b_batch) = dimensions
    # Each axis has a label: its place in `a`, or for a free axis of `b` one after those.
    shared = dict(zip((*b_batch, *b_contracted), (*a_batch, *a_contracted), strict=True))
    a_labels, b_labels = list(range(a.ndim)), [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    result = [*a_batch, *(label for label in a_labels + b_labels if label not in shared.values())]
    # The largest array keeps its layout, and so is not copied.
    larger = b_labels if b.size > a.size else a_labels
    is_outer = all(a.shape[axis] == 1 for axis in a_contracted)
    order = list(dict.fromkeys((result if is_outer else larger) + a_labels + b_labels))
    aligned = [_align(array, labels, order) for array, labels in ((a, a_labels), (b, b_labels))]
    check_width(math.prod(np.broadcast_shapes(*(array.shape for array in aligned))))
    total = graph.reduce(
        "reduce_sum", graph.elementwise("mul", *aligned), list(map(order.index, a_contracted))
    )
    return _align(total, [label for label in order if label in result], result)


def _align(array: Addresses, labels: Sequence[int], order: Sequence[int]) -> Addresses:
    missing = [axis for axis, label in enumerate(order) if label not in labels]
    return np.expand_dims(array.transpose([labels.index(each) for each in order if each in labels]), missing)
