"""ONNX for `lax.scan`, `lax.while_loop` and cumulative operations. Each becomes a Loop, but for a sum."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.interop.onnx.graph import Graph, Rule, Tensor, Value
from seqjax.interop.onnx.rules import in_jax, on_numbers

# What ONNX hands a loop's body before the carry: the number of the turn, and whether to go on.
_TURN = Tensor("", (), np.int64), Tensor("", (), bool)


def _scan(
    graph: Graph, outs: Any, *operands: Value, jaxpr: Any, length: Any, reverse: bool, **_: Any
) -> list[Value]:
    """The operands are constants, the carry, and what is scanned over, which has an axis more than inside."""
    inner = [each.aval for each in jaxpr.invars]
    xs = [x for x, aval in zip(operands, inner, strict=True) if len(x.shape) > aval.ndim]
    count = graph.reshape(graph.sizes([length]), ())
    carried = sum(out.ndim == each.aval.ndim for out, each in zip(outs, jaxpr.outvars, strict=True))
    end = len(operands) - len(xs)
    constants, carry = operands[: end - carried], operands[end - carried : end]

    def step(turn: Tensor, goes_on: Tensor, *carry: Tensor) -> list[Value]:
        index = graph.node("Sub", np.int64(-1), turn) if reverse else turn
        now = [Tensor(graph.node("Gather", x, index), x.shape[1:], x.dtype) for x in xs]
        return [goes_on, *graph.run(jaxpr, *constants, *carry, *now)]

    body = graph.body([*_TURN, *carry], step)
    found = graph.nodes("Loop", count, np.True_, *carry, results=len(jaxpr.outvars), body=body)
    ys: list[Value] = []
    for name, out in zip(found[carried:], outs[carried:], strict=True):
        # A loop without a turn does not know the shapes of its outputs.
        y = Tensor(graph.reshape(name, out.shape), out.shape, out.dtype)
        ys += graph.call(lambda y: jax.lax.rev(y, [0]), y) if reverse else [y]
    return [*found[:carried], *ys]


def _while(
    graph: Graph,
    _: Any,
    *operands: Value,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> list[str]:
    end = cond_nconsts + body_nconsts

    def goes_on(*carry: Value) -> list[Value]:
        return graph.run(cond_jaxpr, *operands[:cond_nconsts], *carry)

    def step(_: Tensor, __: Tensor, *carry: Tensor) -> list[Value]:
        after = graph.run(body_jaxpr, *operands[cond_nconsts:end], *carry)
        return [*goes_on(*after), *after]

    carry = operands[end:]
    return graph.nodes(
        "Loop", "", *goes_on(*carry), *carry, results=len(carry), body=graph.body([*_TURN, *carry], step)
    )


def _cond(graph: Graph, _: Any, index: Value, *operands: Value, branches: Any, **__: Any) -> list[Value]:
    """Every branch is computed, as under `vmap`."""
    results = zip(*(graph.run(branch, *operands) for branch in branches), strict=True)
    return [graph.call(jax.lax.select_n, index, *cases)[0] for cases in results]


def _cumulative(combine: Callable[..., Any]) -> Rule:
    def accumulated(x: jax.Array, axis: int, reverse: bool) -> jax.Array:
        def step(carry: Any, x: jax.Array) -> Any:
            total = jnp.where(carry[0], combine(carry[1], x), x)
            return (True, total), total

        x = jnp.moveaxis(x, axis, 0)
        return jnp.moveaxis(
            jax.lax.scan(step, (False, jnp.zeros(x.shape[1:], x.dtype)), x, reverse=reverse)[1], 0, axis
        )

    return in_jax(accumulated)


def _cumsum(graph: Graph, out: Any, x: Value, axis: int, reverse: bool) -> str:
    return on_numbers(graph, out, "CumSum", x, further=[np.int64(axis)], reverse=int(reverse))


RULES: dict[str, Rule] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "cumsum": _cumsum,
    "cumprod": _cumulative(jnp.multiply),
    "cummax": _cumulative(jnp.maximum),
    "cummin": _cumulative(jnp.minimum),
    "cumlogsumexp": _cumulative(jnp.logaddexp),
}
