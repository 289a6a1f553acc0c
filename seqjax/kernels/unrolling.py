"""Rewrites the scans of a finished program so that a GPU launches few kernels for each step.

A turn of a loop costs a launch for its counter, and one for each array that it writes to. So a turn holds
several steps. What the next step does not need is computed for all of a turn's steps at once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var, primitives
from jax.interpreters import ad, partial_eval

from seqjax.kernels.traced_step import (
    evaluate,
    inlined,
    is_product,
    is_reduction,
    needed_for,
    read,
    split_invariants,
    variables,
)

_Arrays = list[jax.Array]
_Evaluate = Callable[[Any], Callable[..., _Arrays]]  # as `jaxpr_as_fun`

# No derivative is taken after this rewriting, so calls with rules of their own can be opened too.
_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")


def with_scans_unrolled(
    function: Callable[..., Any], arguments: Sequence[Any], most_steps: int, evaluate_steps: _Evaluate
) -> _Arrays:
    """`function(*arguments)`. Each of its scans becomes at most `most_steps` copies of its step."""
    traced = jax.make_jaxpr(function)(*arguments)
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))
    for eqn in jaxpr.eqns:
        inputs = [read(values, atom) for atom in eqn.invars]
        if eqn.primitive is primitives.scan_p and (counts := _layout(eqn)):
            with eqn.ctx.manager:
                results = _scan(eqn, inputs, *counts, most_steps, evaluate_steps)
            values.update(zip(eqn.outvars, results, strict=True))
        else:
            evaluate(eqn, inputs, values)
    return [read(values, atom) for atom in jaxpr.outvars]


def steps_in_a_turn(steps: int, most_steps: int) -> int:
    """As many as leave room for those that are left over, which lie outside the loop."""
    return max(size for size in range(1, min(steps, most_steps) + 1) if size + steps % size <= most_steps)


def _layout(eqn: JaxprEqn) -> tuple[int, int] | None:
    """How many constants and carries a scan has. Releases of JAX record that differently; shapes tell too."""
    body = eqn.params["jaxpr"].jaxpr
    if (len(body.invars), len(body.outvars)) != (len(eqn.invars), len(eqn.outvars)) or body.effects:
        return None

    def without_time(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = without_time(eqn.outvars, body.outvars)
    return (without_time(eqn.invars, body.invars) - carries, carries) if eqn.params["length"] else None


def _scan(
    eqn: JaxprEqn,
    inputs: _Arrays,
    constant_count: int,
    carry_count: int,
    most_steps: int,
    evaluate_steps: _Evaluate,
) -> _Arrays:
    steps, reverse = eqn.params["length"], eqn.params["reverse"]
    constants, xs = inputs[:constant_count], inputs[constant_count + carry_count :]
    carry = inputs[constant_count : constant_count + carry_count]
    body = _Body(inlined(eqn.params["jaxpr"], _CALLS, is_product), constants, carry_count)

    def turn(size: int, state: tuple[_Arrays, _Arrays], start: Any) -> tuple[_Arrays, _Arrays]:
        window = [jax.lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False) for x in xs]
        carry, found = body.run(state[0], window, size, reverse, evaluate_steps)
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
        return carry, [write(ys, y, start, 0) for ys, y in zip(state[1], found, strict=True)]

    # A step with many products or reductions takes long to compile, and gains less.
    size = steps_in_a_turn(steps, max(min(most_steps, 4), 2 * most_steps // max(2, body.stages)))
    turns, left_over = divmod(steps, size)
    state = carry, [ad.zeros_like_aval(var.aval) for var in eqn.outvars[carry_count:]]

    def next_turn(index: Any, state: tuple[_Arrays, _Arrays]) -> tuple[_Arrays, _Arrays]:
        return turn(size, state, size * (turns - 1 - index) if reverse else left_over + size * index)

    if left_over:  # These go first. After the loop, XLA would copy all its results to add theirs.
        state = turn(left_over, state, turns * size if reverse else 0)
    state = _loop(turns, next_turn, state) if turns > 1 else next_turn(0, state)
    return [*state[0], *state[1]]


def _loop(turns: int, turn: Callable[[Any, Any], Any], state: Any) -> Any:
    """`fori_loop`, after all that is the same in every turn. XLA would pad and round weights inside."""
    traced, (leaves, structure) = jax.make_jaxpr(turn)(np.int32(0), state), jax.tree.flatten(state)
    fixed = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    before, inside, _ = split_invariants(traced.jaxpr.eqns, traced.jaxpr.invars)
    _evaluate_all(before, fixed)

    def body(index: jax.Array, leaves: _Arrays) -> _Arrays:
        values = fixed | dict(zip(traced.jaxpr.invars, [index.astype(np.int32), *leaves], strict=True))
        _evaluate_all(inside, values)
        return [read(values, atom) for atom in traced.jaxpr.outvars]

    return jax.tree.unflatten(structure, jax.lax.fori_loop(0, turns, body, leaves))


class _Body:
    """A scan's step, split into what the next carry needs, and the rest."""

    def __init__(self, traced: Any, constants: _Arrays, carry_count: int) -> None:
        jaxpr, count = traced.jaxpr, len(constants)
        self._fixed = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *constants], strict=False))
        self._carry, self._xs = jaxpr.invars[count : count + carry_count], jaxpr.invars[count + carry_count :]
        self._next, self._ys = jaxpr.outvars[:carry_count], jaxpr.outvars[carry_count:]
        before, inside, _ = split_invariants(jaxpr.eqns, jaxpr.invars[count:])
        _evaluate_all(before, self._fixed)
        self._serial = needed_for(self._next, inside)
        _, _, carried = split_invariants(self._serial, self._carry)
        self.stages = sum(is_product(eqn) or is_reduction(eqn) for eqn in self._serial)
        self._parallel = needed_for(self._ys, [eqn for eqn in inside if carried.isdisjoint(eqn.outvars)])
        reads = variables([*(atom for eqn in self._parallel for atom in eqn.invars), *self._ys])
        self._handed_over = [var for var in dict.fromkeys(reads) if var in carried]

    def run(
        self, carry: _Arrays, xs: _Arrays, size: int, reverse: bool, evaluate_steps: _Evaluate
    ) -> tuple[_Arrays, _Arrays]:
        order = slice(None, None, -1 if reverse else 1)

        def serial(carry: _Arrays) -> tuple[_Arrays, list[_Arrays]]:
            kept = []
            for index in range(size)[order]:
                x = [jax.lax.index_in_dim(each, index, keepdims=False) for each in xs]
                values = self._fixed | dict(zip([*self._carry, *self._xs], [*carry, *x], strict=True))
                _evaluate_all(self._serial, values)
                carry = [read(values, atom) for atom in self._next]
                kept.append([values[var] for var in self._handed_over])
            return carry, kept[order]

        def parallel(kept: _Arrays, x: _Arrays) -> _Arrays:
            values = self._fixed | dict(zip([*self._handed_over, *self._xs], [*kept, *x], strict=True))
            _evaluate_all(self._parallel, values)
            return [read(values, atom) for atom in self._ys]

        traced, result = jax.make_jaxpr(serial, return_shape=True)(carry)
        carry, kept = jax.tree.unflatten(jax.tree.structure(result), evaluate_steps(traced)(*carry))
        stacked = [jnp.stack(each) for each in zip(*kept, strict=True)]
        return carry, jax.vmap(parallel, axis_size=size)(stacked, xs) if self._ys else []


def _evaluate_all(eqns: Sequence[JaxprEqn], values: dict[Var, Any]) -> None:
    for eqn in eqns:
        evaluate(eqn, [read(values, atom) for atom in eqn.invars], values)
