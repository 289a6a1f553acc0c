"""Builds an ONNX graph by interpreting a jaxpr. What does not depend on the inputs is computed at once."""

import ast
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
import onnx
from jax.extend.core import Primitive
from onnx import helper

from seqjax.interop.tracing import printable

OPSET = 18
# A constant is not computed ahead if that would make the file larger by more elements than this.
_MAX_GROWTH = 4096
# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr") | {"custom_vmap_call": "call"}
_CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
_SIZE_OPERATORS = {
    "Add": "Add",
    "Sub": "Sub",
    "Mult": "Mul",
    "Pow": "Pow",
    "max": "Max",
    "min": "Min",
    "mod": "Mod",
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[Any, ...]  # with JAX's symbolic sizes
    dtype: Any


Value: TypeAlias = Any  # a `Tensor`, or a constant array
# `rule(graph, result_type, *operands, **parameters)` gives a value or its name, or a list of them.
Rule: TypeAlias = Callable[..., Any]


class Unsupported(Exception):
    """Its message says what cannot be written."""


_operator = Primitive("onnx")
_operator.multiple_results = True
_operator.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(*each) for each in results])


def operator(
    kind: str, operands: Sequence[Any], results: Iterable[Any], **attributes: Any
) -> list[jax.Array]:
    """One of ONNX's operators, in JAX code that is only traced. Each of `results` is a shape and a type."""
    types = tuple((tuple(shape), np.dtype(dtype)) for shape, dtype in results)
    return _operator.bind(*operands, kind=kind, results=types, attributes=tuple(attributes.items()))


def onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, inputs: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
        self.inputs = [Tensor(name, x.shape, x.dtype) for name, x in inputs.items()]
        self.unsupported: list[tuple[str, str]] = []  # what could not be written, and its named scopes
        self._scopes: list[str] = []
        self._rules = {**rules, _operator.name: _emit}
        self._nodes: list[list[onnx.NodeProto]] = [[]]  # of the model, and of each loop that is being built
        self._constants: dict[int, tuple[Any, onnx.TensorProto]] = {}
        self._names = (f"_{index}" for index in itertools.count())

    def nodes(self, kind: str, *operands: Value | str, results: int, **attributes: Any) -> list[str]:
        """Adds an operator, and returns the names of its results."""
        names = list(itertools.islice(self._names, results))
        self._nodes[-1].append(helper.make_node(kind, list(map(self._name, operands)), names, **attributes))
        return names

    def node(self, kind: str, *operands: Value | str, **attributes: Any) -> str:
        return self.nodes(kind, *operands, results=1, **attributes)[0]

    def cast(self, x: Value | str, dtype: Any) -> str:
        return self.node("Cast", x, to=onnx_type(dtype))

    def sizes(self, sizes: Iterable[Any]) -> Value | str:
        """A vector of int64, of which any may be symbolic."""
        if not any(map(jax.export.is_symbolic_dim, sizes := list(sizes))):
            return np.array(sizes, np.int64)
        parsed = (ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes)
        return self.node("Concat", *map(self._size, parsed), axis=0)

    def reshape(self, x: Value | str, shape: Iterable[Any]) -> str:
        return self.node("Reshape", x, self.sizes(shape), allowzero=1)

    def call(self, function: Callable[..., Any], *operands: Value) -> list[Value]:
        """Adds what a JAX function does, so that one primitive can be written in terms of others."""
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            traced = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))
        return self.run(traced, *operands)

    def run(self, jaxpr: Any, *operands: Value) -> list[Value]:
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= zip(jaxpr.constvars, constants, strict=True)

        def read(variable: Any) -> Value:
            return (
                np.asarray(variable.val, variable.aval.dtype)
                if hasattr(variable, "val")
                else values[variable]
            )

        for equation in jaxpr.eqns:
            self._scopes.append(str(equation.source_info.name_stack))
            try:
                found = self._apply(equation, list(map(read, equation.invars)))
            except Unsupported as error:  # It goes on, since the first may lie outside the layer at fault.
                self.unsupported.append((str(error), "/".join(self._scopes)))
                found = [Tensor("", each.aval.shape, each.aval.dtype) for each in equation.outvars]
            self._scopes.pop()
            values |= zip(equation.outvars, found, strict=True)
        return list(map(read, jaxpr.outvars))

    def body(self, inputs: Iterable[Any], build: Callable[..., Sequence[Value]]) -> onnx.GraphProto:
        """A loop's graph, from the types of its `inputs` and a function of them."""
        given = [Tensor(next(self._names), x.shape, x.dtype) for x in inputs]
        self._nodes.append([])
        outputs = [Tensor(self.node("Identity", x), x.shape, x.dtype) for x in build(*given)]
        return helper.make_graph(self._nodes.pop(), next(self._names), _declared(given), _declared(outputs))

    def finish(self, outputs: Mapping[str, Value]) -> onnx.GraphProto:
        (nodes,) = self._nodes
        nodes += [helper.make_node("Identity", [self._name(x)], [name]) for name, x in outputs.items()]
        declared = _declared(Tensor(name, x.shape, x.dtype) for name, x in outputs.items())
        constants = [tensor for _, tensor in self._constants.values()]
        return helper.make_graph(nodes, "seqjax", _declared(self.inputs), declared, constants)

    def _apply(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, types = equation.primitive.name, [each.aval for each in equation.outvars]
        if name in _CALLS:
            return self.run(equation.params[_CALLS[name]], *operands)
        if _is_constant(equation, operands):
            found = equation.primitive.bind(*operands, **equation.params)
            return found if equation.primitive.multiple_results else [found]
        if any(jax.dtypes.issubdtype(x.dtype, np.complexfloating) for x in (*operands, *types)):
            raise Unsupported("complex numbers")
        if name not in self._rules:
            raise Unsupported(f"the operation {name}")
        found = self._rules[name](
            self, types if equation.primitive.multiple_results else types[0], *operands, **equation.params
        )
        found = found if isinstance(found, list) else [found]
        return [
            Tensor(x, t.shape, t.dtype) if isinstance(x, str) else x
            for x, t in zip(found, types, strict=True)
        ]

    def _name(self, x: Value | str) -> str:
        if isinstance(x, str | Tensor):
            return x if isinstance(x, str) else x.name
        if id(x) not in self._constants:  # It is kept, so that no other gets its id.
            self._constants[id(x)] = x, onnx.numpy_helper.from_array(np.asarray(x), next(self._names))
        return self._constants[id(x)][1].name

    def _size(self, tree: Any) -> Value | str:
        """`[1]`, from the expression that JAX prints for a size."""
        match tree:
            case ast.Constant(value):
                return np.array([value], np.int64)
            case ast.Name(symbol):
                x, axis = next((x, a) for x in self.inputs for a, n in enumerate(x.shape) if str(n) == symbol)
                return self.node("Shape", x, start=axis, end=axis + 1)
            case ast.UnaryOp(ast.USub(), operand):
                return self.node("Neg", self._size(operand))
            case ast.Call(ast.Name("floordiv"), operands):
                a, b = map(self._size, operands)  # ONNX's division rounds towards zero.
                return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
            case ast.Call(ast.Name(function), operands):
                return self.node(_SIZE_OPERATORS[function], *map(self._size, operands))
        return self.node(
            _SIZE_OPERATORS[type(tree.op).__name__], self._size(tree.left), self._size(tree.right)
        )


def _is_constant(equation: Any, operands: list[Value]) -> bool:
    shapes = [each.aval.shape for each in equation.outvars]
    return (
        not any(isinstance(x, Tensor) for x in operands)
        and equation.primitive.name not in (_operator.name, "dim_as_value", "scan", "while")
        and not any(jax.export.is_symbolic_dim(n) for shape in shapes for n in shape)
        and sum(map(math.prod, shapes)) <= sum(x.size for x in operands) + _MAX_GROWTH
    )


def _emit(graph: Graph, _: Any, *operands: Value, kind: str, results: Any, attributes: Any) -> Any:
    return graph.nodes(kind, *operands, results=len(results), **dict(attributes))


def _declared(tensors: Iterable[Tensor]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(x.name, onnx_type(x.dtype), printable(x.shape)) for x in tensors]
