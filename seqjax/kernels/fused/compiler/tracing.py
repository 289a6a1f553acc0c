"""A step and its VJP as one jaxpr, without the work that is the same for every row and step.

The step is traced with a batch of a size that no other axis has, so every type shows where its rows are. JAX
differentiates it, so custom derivatives and the conventions at kinks are JAX's own. The gradients of matrices
are left out. Each product has a tap instead, a zero whose gradient is that of the product's result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.precision import is_rounded
from seqjax.cells.shapes import is_key
from seqjax.kernels.fused.compiler import complex_numbers, indexing, weights
from seqjax.kernels.fused.compiler.graph import Unsupported
from seqjax.kernels.fused.compiler.rows import row_axes, with_rows
from seqjax.kernels.traced_step import evaluate, live, read, split_invariants, variables

# A product with more matrices, or more vectors a row, is multiplied out element by element.
_MAX_GEMMS = 128
# The scan is faster with more weights than this.
_MAX_MULTIPLIED_OUT = 4096
_FLOATS = (np.float32, jnp.bfloat16)
_CHECKPOINTS = ("remat2", "checkpoint")


class Product(NamedTuple):
    """A changing operand times a matrix, or with no `dimensions` the rows of a table that it names."""

    operand: Any
    weights: weights.Strided
    dimensions: Any = None
    is_reversed: bool = False  # whether the step has the matrix on the left
    precision: Any = jax.lax.Precision.HIGHEST


class Arguments(NamedTuple):
    weights: list[Any]  # for each product
    vectors: list[Any]
    carry: list[Any]
    inputs: list[Any]
    taps: list[Any]
    d_carry: list[Any]
    d_outputs: list[Any]


class Results(NamedTuple):
    """The gradient of what is not a floating-point array is `None`."""

    carry: list[Any]
    outputs: list[Any]
    operands: list[Any]  # for each product
    d_vectors: list[Any]
    d_carry: list[Any]
    d_inputs: list[Any]
    d_taps: list[Any]


class TracedCell:
    """`step(params, carry, inputs) -> (carry, outputs)`, for a carry and inputs that start with `rows`."""

    def __init__(
        self, step: Callable[..., Any], params: Any, carry: Any, inputs: Any, rows: int, known: Container[str]
    ) -> None:
        # This inlines the functions that the step calls, and unrolls its own loops.
        with jax.disable_jit():
            traced: Any = jax.make_jaxpr(step, return_shape=True)(params, carry, inputs)
        self._step, (after, self.outputs) = traced
        on_pairs = functools.partial(complex_numbers.on_pairs, rows, len(jax.tree.leaves(params)))
        with_takes = functools.partial(indexing.with_takes, rows)
        rewrites: list[tuple[Any, Callable[[Any], bool]]] = [
            (_without_checkpoints, lambda eqn: eqn.primitive.name in _CHECKPOINTS),
            (on_pairs, lambda eqn: any(complex_numbers.is_complex(var.aval) for var in eqn.outvars)),
            (with_takes, lambda eqn: eqn.primitive.name in indexing.PRIMITIVES),
        ]
        for rewrite, is_needed in rewrites:
            if any(map(is_needed, self._step.jaxpr.eqns)):
                self._step = jax.make_jaxpr(functools.partial(rewrite, self._step))(*self._step.in_avals)
        if _describe(after) != _describe(carry):
            raise Unsupported("its step changes the shape or type of the carry")
        self.rows, self._has_carry, jaxpr = rows, carry is not None, self._step.jaxpr
        ends = list(itertools.accumulate(len(jax.tree.leaves(tree)) for tree in (params, carry)))
        self._params, self._carry, self._inputs = (
            jaxpr.invars[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)
        )
        self._before, self._inside, varying = split_invariants(
            live(jaxpr), [*self._carry, *self._inputs, *with_rows(jaxpr, rows)]
        )

        self.sources: list[weights.Source] = []
        producers = {var: eqn for eqn in self._before for var in eqn.outvars}
        found = (
            (eqn.outvars[0], self._product(eqn, varying, producers)) for eqn in self._inside if eqn.outvars
        )
        self.products: dict[Any, Product] = {result: product for result, product in found if product}
        others = [eqn for eqn in self._inside if not self._product_of(eqn)]
        for eqn in _all_equations(others):
            if eqn.primitive.name in indexing.PRIMITIVES:
                raise Unsupported(f"its step uses {eqn.primitive.name}, which {indexing.LIMITS}")
            if eqn.effects or eqn.primitive.name not in known:
                raise Unsupported(f"its step uses {eqn.primitive.name}, which the kernel lacks")
            if eqn.primitive.name == "dot_general" and any(
                x.dtype in _FLOATS and not row_axes(x.shape, rows) and x.size > _MAX_MULTIPLIED_OUT
                for x in _types(eqn.invars)
            ):
                raise Unsupported(
                    "its step has a weight product that is within a custom derivative, or of too many blocks"
                )
        atoms = [*(atom for eqn in others for atom in eqn.invars), *jaxpr.outvars]
        self.vectors = [var for var in dict.fromkeys(variables(atoms)) if var not in varying]

    def invariants(self, params: Any) -> tuple[list[jax.Array], list[jax.Array]]:
        """The sources of the matrices, and the other arrays that all rows and steps read."""
        values = dict(zip(self._step.jaxpr.constvars, self._step.consts, strict=True))
        values.update(zip(self._params, jax.tree.leaves(params), strict=True))
        for eqn in self._before:
            evaluate(eqn, [read(values, atom) for atom in eqn.invars], values)
        matrices = [jnp.transpose(values[var], order) for var, order in self.sources]
        return matrices, [jnp.asarray(values[var]) for var in self.vectors]

    def precisions(self) -> list[Any]:
        """Those that the step asks of its weight products."""
        return [eqn.params.get("precision") for eqn in self._inside if self._product_of(eqn)]

    def numbers(self) -> list[Any]:
        """All the operations and the numbers in them, by which two tracings can be compared."""
        found = list(_numbers(self._step))
        if any(name.startswith("custom") for name, _ in found):  # Its derivative may have numbers of its own.
            found += _numbers(self.jaxpr[0])
        return found

    @functools.cached_property
    def jaxpr(self) -> tuple[Any, Arguments, Results]:
        """A closed jaxpr, and the types of its arguments and results. With no carry, it has no gradients."""

        def floats(arrays: Sequence[Any]) -> list[Any]:
            return [x if self._has_carry and jnp.issubdtype(x.dtype, jnp.floating) else None for x in arrays]

        matrices = [jax.ShapeDtypeStruct(each.weights.shape, np.float32) for each in self.products.values()]
        taps = [jax.ShapeDtypeStruct(var.aval.shape, np.float32) for var in self.products]
        carry, outputs = _types(self._carry), jax.tree.leaves(self.outputs)
        arguments = Arguments(
            matrices, _types(self.vectors), carry, _types(self._inputs), taps, floats(carry), floats(outputs)
        )
        both = functools.partial(self._forward_and_backward, floats)
        closed, results = jax.make_jaxpr(both, return_shape=True)(arguments)
        return closed, arguments, results

    def _forward_and_backward(self, floats: Callable[[Any], list[Any]], given: Arguments) -> Results:
        primals = given.vectors, given.carry, given.inputs, given.taps

        def forward(free: Any) -> Any:
            merged = jax.tree.map(lambda x, new: x if new is None else new, primals, free)
            carry, outputs, operands = self._forward(given.weights, *merged)
            return (floats(carry), floats(outputs)), (carry, outputs, operands)

        _, pull, results = jax.vjp(forward, tuple(map(floats, primals)), has_aux=True)
        return Results(*results, *pull((given.d_carry, given.d_outputs))[0])

    def _forward(
        self, matrices: Any, vectors: Any, carry: Any, inputs: Any, taps: Any
    ) -> tuple[Any, Any, Any]:
        values = dict(
            zip([*self.vectors, *self._carry, *self._inputs], [*vectors, *carry, *inputs], strict=True)
        )
        remaining = zip(matrices, taps, strict=True)
        eqn: Any
        for eqn in self._inside:
            if product := self._product_of(eqn):
                matrix, tap = next(remaining)
                result = _multiply(product, values[product.operand], matrix) + tap
                values[eqn.outvars[0]] = result.astype(eqn.outvars[0].aval.dtype)
            else:
                evaluate(eqn, [read(values, atom) for atom in eqn.invars], values)
        results = [jnp.asarray(read(values, atom)) for atom in self._step.jaxpr.outvars]
        operands = [values[product.operand] for product in self.products.values()]
        return results[: len(carry)], results[len(carry) :], operands

    def _product_of(self, eqn: Any) -> Product | None:
        return self.products.get(eqn.outvars[0]) if eqn.outvars else None

    def _product(self, eqn: Any, varying: Container[Any], producers: Any) -> Product | None:
        operands, params = variables(eqn.invars), eqn.params
        if eqn.primitive.name not in ("dot_general", "gather") or len(operands) != 2:
            return None
        is_reversed = operands[0] not in varying
        operand, matrix = operands[:: -1 if is_reversed else 1]
        floats = (var.aval.dtype in _FLOATS for var in (matrix, *eqn.outvars))
        if matrix in varying or not all(floats) or not matrix.aval.size:
            return None
        if eqn.primitive.name == "gather":
            is_lookup = (
                is_reversed
                and operand.aval.size == self.rows
                and params["dimension_numbers"] == _table_lookup(operand.aval.ndim)
                and params["slice_sizes"] == (1, matrix.aval.shape[-1])
                and params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
                and np.isnan(params["fill_value"])
            )
            return Product(operand, weights.locate(matrix, (), (0,), {}, self.sources)) if is_lookup else None
        contracted, batch = dimensions = tuple(
            tuple(map(tuple, pair[:: -1 if is_reversed else 1])) for pair in params["dimension_numbers"]
        )
        vectors = operand.aval.size // math.prod(operand.aval.shape[axis] for axis in contracted[0])
        if vectors > _MAX_GEMMS * self.rows:
            return None
        located = weights.locate(matrix, batch[1], contracted[1], producers, self.sources)
        if is_rounded(params["precision"], eqn.outvars[0].aval.dtype):
            return Product(
                operand, located._replace(rounded=True), dimensions, is_reversed, params["precision"]
            )
        return Product(operand, located, dimensions, is_reversed)


def _table_lookup(rank: int) -> jax.lax.GatherDimensionNumbers:
    return jax.lax.GatherDimensionNumbers((rank - 1,), (0,), (0,))


def _multiply(product: Product, operand: jax.Array, matrix: jax.Array) -> jax.Array:
    """In float32, and with the matrix on the right."""
    if not product.dimensions:
        return jax.lax.gather(matrix, operand, _table_lookup(operand.ndim), (1, matrix.shape[1]), mode="fill")
    result = jax.lax.dot_general(operand.astype(np.float32), matrix, product.dimensions, product.precision)
    return jnp.moveaxis(result, *reversal(product, result.ndim)) if product.is_reversed else result


def reversal(product: Product, rank: int) -> tuple[list[int], list[int]]:
    """The matrix's free axes in a product's result: with the matrix on the right, and on the left."""
    (_, contracted), (_, batch) = product.dimensions
    free = len(product.weights.shape) - len(contracted) - len(batch)
    return list(range(rank - free, rank)), list(range(len(batch), len(batch) + free))


def body(eqn: Any) -> Any:
    """The closed jaxpr that `eqn` merely calls, if it does."""
    if eqn.primitive.name not in CALLS:
        return None
    called = eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))
    return called if hasattr(called, "consts") else _Closed(called, [])


CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", *_CHECKPOINTS)


class _Closed(NamedTuple):
    jaxpr: Any
    consts: list[Any]


def _without_checkpoints(closed: Any, *arguments: Any) -> list[Any]:
    """They would hide their products, and the kernel makes its own choice of what to recompute."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    for eqn in jaxpr.eqns:
        operands = [read(values, atom) for atom in eqn.invars]
        if eqn.primitive.name in _CHECKPOINTS:
            values.update(zip(eqn.outvars, _without_checkpoints(body(eqn), *operands), strict=True))
        else:
            evaluate(eqn, operands, values)
    return [read(values, atom) for atom in jaxpr.outvars]


def _all_equations(eqns: Sequence[Any]) -> Iterator[Any]:
    for eqn in eqns:
        yield from _all_equations(live(called.jaxpr)) if (called := body(eqn)) else [eqn]


def _numbers(closed: Any) -> Iterator[tuple[str, list[Any]]]:
    constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))

    def known(atoms: Sequence[Any]) -> list[Any]:
        values = (read(constants, atom) for atom in atoms if not variables([atom]) or atom in constants)
        return [np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes() for x in values]

    for eqn in live(closed.jaxpr):
        yield eqn.primitive.name, known(eqn.invars)
        yield from _numbers(called) if (called := body(eqn)) else ()
    yield "", known(closed.jaxpr.outvars)


def _types(variables: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in variables]


def _describe(tree: Any) -> Any:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]
