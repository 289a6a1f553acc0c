"""The "scan" implementation on a CPU: input projections and weight gradients are hoisted out of the loop.

Ordinary differentiation of `h @ W` in a loop adds a thin product to W's gradient at every step, reading and
writing all of it each time. Here the step is traced, its products with a loop-invariant matrix are found, and
a `custom_jvp` supplies `h @ dW` for all steps from outside the loop. The transpose of that is the one large
product. Being a JVP rule, it keeps forward mode and higher derivatives, and it needs no help from the cell.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Cell, Params, take_step
from seqjax.cells.inputs import Inputs, leading_shape
from seqjax.cells.precision import as_operand, at_this_precision
from seqjax.cells.shapes import where_rows, zero_padding
from seqjax.kernels.interface import Options, Outputs, Steps
from seqjax.kernels.traced_step import TracedStep
from seqjax.kernels.tuning import ScanTuning, tune_scan

_Arrays = list[jax.Array]

# The backward pass redoes these rather than store their results.
_CHEAP = {"add", "add_any", "sub", "mul", "neg", "select_n", "broadcast_in_dim", "convert_element_type"}


def run(cell: Cell, params: Params, carry: Carry, steps: Steps, options: Options) -> tuple[Carry, Outputs]:
    step = step_with_flags(cell, params, leading_shape(steps.xs)[1:], options.reverse, options.return_carries)
    xs, flags = zero_padding(steps.mask, steps.xs), (steps.mask, steps.resets, steps.noise)
    tuning = tune_scan(cell, params, xs)
    return hoisted_scan(
        at_this_precision(cell.project), step, params, carry, xs, flags, options.reverse, tuning
    )


def step_with_flags(
    cell: Cell, params: Params, batch_shape: tuple[int, ...], reverse: bool, return_carries: bool = False
) -> Callable[[Carry, Any, Any], tuple[Carry, Outputs]]:
    """`step(carry, projected, (real, reset, noise))`"""
    initial = cell.initial_carry(params, batch_shape)

    def step(carry: Carry, projected: Any, flags: tuple[Any, ...]) -> tuple[Carry, Outputs]:
        real, reset, noise = flags
        if reset is not None and not reverse:
            carry = where_rows(reset, initial, carry)
        before = carry if real is None else where_rows(real, carry, initial)
        after, y = take_step(cell, params, before, projected, noise)
        if real is not None:
            after, y = where_rows(real, after, carry), zero_padding(real, y)
        outputs = Outputs(y, after if return_carries else None)
        if reset is not None and reverse:
            after = where_rows(reset, initial, after)
        return after, outputs

    return step


def hoisted_scan(
    project: Callable[[Any, Inputs], Any],
    step: Callable[[Carry, Any, Any], tuple[Carry, Any]],
    params: Any,
    carry: Carry,
    xs: Inputs,
    flags: Any,
    reverse: bool,
    tuning: ScanTuning,
) -> tuple[Carry, Any]:
    """Scans `step(carry, project(params, x), flag)` over `xs` and `flags`.

    `step` closes over its weights. `flags` are any arrays that have a time axis and take no gradient.
    """
    # Any one step's worth serves for tracing; a sum exists even when there are no steps.
    first_x, first_flag = jax.tree.map(lambda x: x.sum(axis=0, dtype=x.dtype), (xs, flags))
    first = (carry, project(params, first_x), first_flag)
    traced, result = jax.make_jaxpr(step, return_shape=True)(*first)
    before, after = (str(jax.tree.structure(tree)) for tree in (carry, result[0]))
    if after != before:
        raise TypeError(
            f"step returned a carry of structure {after}; expected {before}, as initial_carry has"
        )
    body = TracedStep(traced.jaxpr, len(jax.tree.leaves(carry)), len(jax.tree.leaves(first[1])))

    def project_all(params: Any, xs: Inputs) -> _Arrays:
        return jax.tree.leaves(_over_rows(functools.partial(project, params), xs, tuning))

    def loop(fixed: _Fixed, constants: _Arrays, carry: _Arrays, taps: _Arrays | None) -> Any:
        hoist = tuning.hoist_for_inference if taps is None else tuning.hoist_for_training
        weights = list(map(as_operand, body.products, fixed.weights))

        @functools.partial(jax.checkpoint, prevent_cse=False, policy=_worth_storing)
        def one_step(carry: _Arrays, inputs: tuple[Any, Any, _Arrays | None]) -> Any:
            x, flag, taps = inputs
            projected = x if hoist else jax.tree.leaves(project(fixed.params, x))
            found = body(weights, constants, carry, projected, jax.tree.leaves(flag), taps)
            return found.carry, (found.ys, found.operands)

        xs = project_all(fixed.params, fixed.xs) if hoist else fixed.xs
        inputs = (xs, fixed.flags, taps)
        carry, (ys, operands) = jax.lax.scan(one_step, carry, inputs, reverse=reverse)
        return (carry, ys), operands

    @jax.custom_jvp
    def scan(fixed: _Fixed, constants: _Arrays, carry: _Arrays) -> tuple[_Arrays, _Arrays]:
        return loop(fixed, constants, carry, None)[0]

    @scan.defjvp
    def scan_jvp(primals: Any, tangents: Any) -> Any:
        (fixed, constants, carry), (d_fixed, d_constants, d_carry) = primals, tangents
        taps = body.zero_taps(leading_shape(fixed.xs)[0])
        outputs, push, operands = jax.linearize(
            functools.partial(loop, fixed), constants, carry, taps, has_aux=True
        )
        _, d_projected = jax.jvp(project_all, (fixed.params, fixed.xs), (d_fixed.params, d_fixed.xs))
        over_rows = functools.partial(_over_rows, tuning=tuning)
        d_taps = body.tangents_of_taps(d_projected, operands, d_fixed.weights, over_rows)
        return outputs, push(d_constants, d_carry, d_taps)

    weights, constants = body.invariants(traced.consts)
    carry_leaves, ys = scan(_Fixed(weights, params, xs, flags), constants, jax.tree.leaves(carry))
    return jax.tree.unflatten(jax.tree.structure(result), [*carry_leaves, *ys])


class _Fixed(NamedTuple):
    """What the loop is not differentiated with respect to: its tangents enter through the taps."""

    weights: _Arrays
    params: Any
    xs: Inputs
    flags: Any


def _over_rows(function: Callable[[Inputs], Any], xs: Inputs, tuning: ScanTuning) -> Any:
    if not tuning.flatten_rows:
        return function(xs)
    shape = leading_shape(xs)
    rows = function(jax.tree.map(lambda x: x.reshape(math.prod(shape), x.shape[-1]), xs))
    return jax.tree.map(lambda y: y.reshape(*shape, *y.shape[1:]), rows)


def _worth_storing(primitive: Any, /, *operands: Any, **_: Any) -> bool:
    # `jax.checkpoint` fails on a complex value that it stores.
    if primitive.name in ("complex", "fft") or any(map(_is_complex, operands)):
        return False
    return primitive.name not in _CHEAP


def _is_complex(operand: Any) -> bool:
    return hasattr(operand, "dtype") and jnp.issubdtype(operand.dtype, jnp.complexfloating)
