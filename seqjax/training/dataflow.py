"""What a function does with its parameters, found by following them through its jaxpr.

Every run needs this, so it imports none of JAX's unstable names.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from seqjax.cells import marks

_PRODUCTS = ("dot_general", "conv_general_dilated")


class Flow(NamedTuple):
    """What a value has to do with the parameters, which go by their paths."""

    holds: frozenset[str] = frozenset()  # It is these themselves, perhaps cut, cast, scaled or joined.
    upstream: frozenset[str] = frozenset()  # It is an activation, behind products or lookups of these.
    last: frozenset[str] = frozenset()  # No other weights' product lies between these and it.


@dataclasses.dataclass
class Uses:
    """The paths of the parameters that are put to each use."""

    matrices: frozenset[str] = frozenset()
    multiplied: set[str] = dataclasses.field(default_factory=set)
    looked_up: set[str] = dataclasses.field(default_factory=set)
    follow_weights: set[str] = dataclasses.field(default_factory=set)
    precede_weights: set[str] = dataclasses.field(default_factory=set)
    in_a_layer: set[str] = dataclasses.field(default_factory=set)
    no_decay: set[str] = dataclasses.field(default_factory=set)

    def follow(self, jaxpr: Any, inputs: Sequence[Flow]) -> list[Flow]:
        """The flows of the outputs. Notes every use on the way."""
        flows = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Iterable[Any]) -> list[Flow]:
            return [Flow() if hasattr(x, "val") else flows.get(x, Flow()) for x in variables]

        for equation in jaxpr.eqns:
            flows.update(zip(equation.outvars, self._apply(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, inputs: list[Flow]) -> list[Flow]:
        name, whole = equation.primitive.name, _union(inputs)
        if bodies := _bodies(equation):
            outputs = [self._call(equation, body, inputs) for body in bodies]
            return [_union(each) for each in zip(*outputs, strict=True)]
        if name in _PRODUCTS:
            return [self._multiply(*inputs)]
        if name == "gather" and (tables := inputs[0].holds):
            self.looked_up |= tables
            return [Flow(upstream=whole.upstream | tables)]
        if name == "name" and equation.params["name"] == marks.NO_DECAY:
            return [whole._replace(holds=whole.holds | {marks.NO_DECAY})]
        if name == "name" and equation.params["name"] == marks.IN_A_LAYER:
            self.in_a_layer |= whole.holds
            self.no_decay |= whole.holds if marks.NO_DECAY in whole.holds else set()

        def result(output: Any) -> Flow:
            """Weights that are spread over a batch, or that meet an activation, are weights no longer."""
            pairs = zip(equation.invars, inputs, strict=True)
            kept = [
                flow for x, flow in pairs if name in ("concatenate", "stack") or _size(x) >= _size(output)
            ]
            return whole._replace(holds=frozenset() if whole.upstream else _union(kept).holds)

        return [result(output) for output in equation.outvars]

    def _multiply(self, *operands: Flow) -> Flow:
        whole = _union(operands)
        if all(flow.holds & self.matrices for flow in operands):  # The factors of one matrix.
            return whole
        if all(flow.holds or flow.upstream for flow in operands):
            self.precede_weights |= whole.upstream
        weights = whole.holds & self.matrices or whole.holds
        self.multiplied |= weights
        self.follow_weights |= weights if whole.upstream else set()
        return Flow(upstream=whole.upstream | weights, last=weights or whole.last)

    def _call(self, equation: Any, body: Any, inputs: list[Flow]) -> list[Flow]:
        """A loop's body is followed until its carry gains nothing more."""
        inputs = inputs[len(inputs) - len(body.invars) :]
        end = count = 0
        if equation.primitive.name in ("scan", "while"):
            # A carry comes last but for what is scanned over, which has an axis more outside the loop.
            end = _same_rank(equation.invars[-len(inputs) :], body.invars)
            count = _same_rank(equation.outvars, body.outvars)
        while True:
            outputs, carry = self.follow(body, inputs), inputs[end - count : end]
            if (grown := [_union(pair) for pair in zip(carry, outputs, strict=False)]) == carry:
                return outputs
            inputs[end - count : end] = grown


def trace(function: Callable[[Any], Any], argument: Any) -> tuple[Any, Any]:
    """The jaxpr, with its marks, and the shapes of the result."""
    with marks.inspecting(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    return closed.jaxpr, shapes


def _bodies(equation: Any) -> list[Any]:
    """The jaxprs that give its outputs, from the last of its inputs."""
    options = (value for name, value in equation.params.items() if name not in ("cond_jaxpr", "update_jaxpr"))
    found: Iterable[Any] = (
        getattr(x, "jaxpr", x) for each in options for x in (each if isinstance(each, tuple) else [each])
    )
    return [
        body
        for body in found
        if hasattr(body, "eqns")
        and len(body.outvars) == len(equation.outvars)
        and len(body.invars) <= len(equation.invars)
    ]


def _union(flows: Iterable[Flow]) -> Flow:
    return Flow(*(frozenset().union(*sets) for sets in zip(*flows, strict=True)))


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=False))
