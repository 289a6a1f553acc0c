"""From a traced step to the graph of one row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.precision import is_rounded
from seqjax.kernels.fused.compiler import rules
from seqjax.kernels.fused.compiler.graph import (
    Addresses,
    Graph,
    Node,
    Unsupported,
    ancestors,
    check_width,
    descendants,
)
from seqjax.kernels.fused.compiler.rows import one_row, row_axes
from seqjax.kernels.fused.compiler.tracing import Arguments, Product, Results, TracedCell, body, reversal
from seqjax.kernels.traced_step import live, variables

_COMPUTED = (np.float32, jnp.bfloat16, np.int32, np.bool_)
_STORED = (*_COMPUTED, np.int8, np.int16, np.uint8, np.uint16)
# Those that may be applied to each row's term of a sum in place of the sum.
_LINEAR = {*rules.MOVES, "add", "add_any", "sub", "neg", "reduce_sum"}
# Those whose result needs no rounding if their operands have had it.
_EXACT = {"select_n", "max", "min", "neg", "abs", "reduce_max", "reduce_min"}


class Roots(NamedTuple):
    """The nodes that write a step's results. There is a list of them for each array, which may be empty."""

    carry: list[list[Node]]
    outputs: list[list[Node]]
    d_carry: list[list[Node]]
    d_inputs: list[list[Node]]
    d_vectors: list[list[Node]]
    d_matrices: list[list[Node]]

    @property
    def nodes(self) -> list[Node]:
        return [node for group in self for nodes in group for node in nodes]

    @property
    def backward(self) -> list[Node]:
        return self._replace(carry=[], outputs=[]).nodes

    def zeros(self, d_carry: Sequence[bool], d_outputs: Sequence[bool]) -> set[Node]:
        """The gradients that only zero cotangents reach. Computing one could give 0 * inf."""
        order, given = ancestors(self.backward), {"d_state": list(d_carry), "d_output": list(d_outputs)}
        cotangents = [node for node in order if node.op in given]
        for _ in range(len(self.carry) + 1):  # Each turn may reach another array of the carry.
            nonzero = descendants(order, (node for node in cotangents if given[node.op][node.data]))
            reached = (not nonzero.isdisjoint(nodes) for nodes in self.d_carry)
            given["d_state"] = [any(pair) for pair in zip(d_carry, reached, strict=True)]
        return descendants(order, cotangents) - nonzero


class _Value(NamedTuple):
    array: Any  # addresses, or strided weights
    is_term: bool = False  # whether it stands for its sum over the rows


def translate(cell: TracedCell) -> Roots:
    closed, arguments, results = cell.jaxpr
    translator = _Translator(cell.rows)
    graph = translator.graph
    values = Arguments(
        [_Value(product.weights) for product in cell.products.values()],
        translator.leaves("vector", arguments.vectors),
        translator.leaves("state", arguments.carry),
        translator.leaves("input", arguments.inputs),
        [_Value(np.broadcast_to(graph.zero, translator.shape(tap))) for tap in arguments.taps],
        translator.leaves("d_state", arguments.d_carry),
        translator.leaves("d_output", arguments.d_outputs),
    )
    flat = translator.run(closed, [value for group in values for value in group if value])
    found: Results = jax.tree.unflatten(jax.tree.structure(results), flat)
    for name, types, group in zip(Results._fields, results, found, strict=True):
        for aval, value in zip(types, group, strict=True):
            if value and not translator.is_zero(value) and value.is_term != (name == "d_vectors"):
                raise Unsupported("its step mixes the rows of the batch")
            if value and name in ("carry", "outputs") and aval.shape[:1] != (cell.rows,):
                raise Unsupported("its carry or output has an array without the batch axes")

    def writers(op: str, name: str, group: Sequence[_Value | None]) -> list[list[Node]]:
        """A "concatenate" that has a destination is the next state."""
        operands = graph.parts if op == "concatenate" else lambda array: [graph.ref(array)]
        return [
            [Node(op, value.array.size, tuple(operands(value.array)), (name, index))] if value else []
            for index, value in enumerate(group)
        ]

    d_matrices: list[list[Node]] = [[] for _ in cell.sources]
    for product, operand, tap in zip(cell.products.values(), found.operands, found.d_taps, strict=True):
        if tap and not translator.is_zero(tap):
            d_matrices[product.weights.array] += _weight_gradient(graph, product, operand.array, tap.array)
    return Roots(
        writers("concatenate", "next", found.carry),
        writers("store", "output", found.outputs),
        writers("concatenate", "next", found.d_carry),
        writers("store", "d_input", found.d_inputs),
        writers("accumulate", "d_vector", found.d_vectors),
        d_matrices,
    )


def _weight_gradient(graph: Graph, product: Product, operand: Addresses, gradient: Addresses) -> list[Node]:
    if not product.dimensions:
        (view,) = product.weights.views((), (0,))
        return [Node("scatter", view.columns, (graph.ref(operand), graph.ref(gradient)), view)]
    if is_rounded(product.precision, np.float32):
        operand, gradient = (graph.elementwise("round_to_bfloat16", x) for x in (operand, gradient))
    if product.is_reversed:
        gradient = np.moveaxis(gradient, *reversal(product, gradient.ndim)[::-1])
    pairs, nodes = rules.gemms(operand, product.weights, product.dimensions), []
    for (left, view), right in zip(pairs, gradient.reshape(len(pairs), -1), strict=True):
        if view.column_stride != 1:
            left, right, view = right, left, view.transposed()
        nodes.append(Node("outer", view.columns, (graph.ref(left), graph.ref(right)), view))
    return nodes


class _Translator:
    def __init__(self, rows: int) -> None:
        self.graph, self._rows = Graph(), rows

    def shape(self, aval: Any) -> tuple[int, ...]:
        return one_row(aval.shape, self._rows)

    def is_zero(self, value: _Value) -> bool:
        return bool(np.all(value.array == self.graph.zero))

    def leaves(self, op: str, types: Sequence[Any]) -> list[Any]:
        for aval in jax.tree.leaves(types):
            _check_type(aval.dtype, _STORED if op == "input" else _COMPUTED)
            if len(row_axes(aval.shape, self._rows)) != (op != "vector"):
                raise Unsupported(
                    "its step has an array that lacks the batch axes, or a constant that has them"
                )
        return [
            None if aval is None else _Value(self.graph.add(op, self.shape(aval), data=index))
            for index, aval in enumerate(types)
        ]

    def run(self, closed: Any, arguments: Sequence[_Value]) -> list[_Value]:
        jaxpr, constants = closed.jaxpr, [_Value(self.graph.constant(each)) for each in closed.consts]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> _Value:
            return values[atom] if variables([atom]) else _Value(self.graph.constant(atom.val))

        for eqn in live(jaxpr):
            operands = list(map(read, eqn.invars))
            results = self.run(called, operands) if (called := body(eqn)) else self._apply(eqn, operands)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, operands: list[_Value]) -> list[_Value]:
        name, arrays = eqn.primitive.name, [operand.array for operand in operands]
        if name not in rules.NAMES and name != "gather":
            raise Unsupported(f"its step's gradient uses {name}, which the kernel lacks")
        is_term, aval = self._makes_terms(eqn, operands), eqn.outvars[0].aval
        shape = self.shape(aval)
        if name in rules.MOVES:
            if math.prod(shape):
                check_width(math.prod(shape))
            results = rules.MOVES[name](*arrays, **{**eqn.params, "shape": shape, "zero": self.graph.zero})
            return [
                _Value(np.asarray(each), is_term)
                for each in (results if eqn.primitive.multiple_results else [results])
            ]
        if not math.prod(shape):
            return [_Value(np.broadcast_to(self.graph.zero, shape), is_term)]
        _check_type(aval.dtype, _COMPUTED)
        result = rules.compute(self.graph, eqn, arrays, shape)
        if aval.dtype == jnp.bfloat16 and name not in _EXACT:
            result = self.graph.elementwise("round_to_bfloat16", result)
        return [_Value(np.reshape(result, shape), is_term)]

    def _makes_terms(self, eqn: Any, operands: list[_Value]) -> bool:
        """Whether the results are sums over the rows. Any other mixing of rows is refused."""
        name, params = eqn.primitive.name, eqn.params
        before, after = (
            [var.aval.shape for var in atoms if row_axes(var.aval.shape, self._rows)]
            for atoms in (eqn.invars, eqn.outvars)
        )
        terms = [operand.is_term for operand in operands]
        if any(len(row_axes(shape, self._rows)) > 1 for shape in after):
            is_allowed = False
        elif any(terms):
            is_linear = name in _LINEAR and all(each.is_term or self.is_zero(each) for each in operands)
            is_scaled = rules.kind(eqn.outvars[0].aval.dtype) == "f" and (name, terms) in (
                ("convert_element_type", [True]),
                ("mul", [True, False]),
                ("mul", [False, True]),
                ("div", [True, False]),
            )
            is_allowed = not before and not after and (is_linear or is_scaled)
        elif before and not after:
            is_allowed = name in ("reduce_sum", "dot_general")
        elif before:
            is_allowed = _keeps_rows(name, params, before[0], after[0], self._rows)
        else:
            is_allowed = (
                not after
                or name in ("broadcast_in_dim", "tile")
                or (name == "iota" and params["dimension"] not in row_axes(after[0], self._rows))
            )
        if not is_allowed:
            raise Unsupported(f"its step uses {name} across the rows of the batch")
        return any(terms) or bool(before and not after)


def _keeps_rows(name: str, params: Any, before: Any, after: Any, rows: int) -> bool:
    """Whether each row of the result comes from the same row of the operands."""
    if name == "reshape":
        before = [before[axis] for axis in params.get("dimensions") or range(len(before))]
    (axis,), (new_axis,) = row_axes(before, rows), row_axes(after, rows)
    if name == "reshape":
        return math.prod(before[:axis]) == math.prod(after[:new_axis])
    return not (
        before[axis] != after[new_axis]
        or (name == "rev" and axis in params["dimensions"])
        or (name == "pad" and any(params["padding_config"][axis]))
        or (name in rules.PREFIXES and axis == params["axis"])
    )


def _check_type(dtype: Any, allowed: Sequence[Any]) -> None:
    if dtype not in allowed:
        raise Unsupported(f"its step computes in {dtype}, which the kernel lacks")
