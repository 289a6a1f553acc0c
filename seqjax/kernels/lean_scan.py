"""The "scan" implementation on an accelerator, where a loop's time goes to launching kernels.

The forward loop stores nothing but its carries. From those, the products and reductions of all steps are
computed again at once, so the backward loop has only the gates' arithmetic and one product for each of the
step's. As on a CPU, input projections and weight gradients lie outside the loops.

The cell is traced here, under the caller's settings. The loops are made only when they are lowered.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun, mapped_aval, unmapped_aval
from jax.interpreters import ad

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.inputs import leading_shape
from seqjax.cells.shapes import zero_padding
from seqjax.kernels import hoisted_scan, tuning
from seqjax.kernels.deferred import defer
from seqjax.kernels.interface import Options, Outputs, Steps, merge
from seqjax.kernels.traced_step import TracedStep, inlined, is_product, is_reduction

_Arrays = list[Any]


class _Inputs(NamedTuple):
    params: _Arrays
    carry: _Arrays
    xs: _Arrays  # and the mask
    flags: _Arrays


def run(cell: Cell, params: Params, carry: Carry, steps: Steps, options: Options) -> tuple[Carry, Outputs]:
    shape, flags = leading_shape(steps.xs), (steps.mask, steps.resets, steps.noise)
    if any(jax.export.is_symbolic_dim(size) or not size for size in shape):
        return hoisted_scan.run(cell, params, carry, steps, options)

    def project(params: Params, xs: Any, mask: Any) -> Any:
        return cell.project(params, zero_padding(mask, xs))

    def step(params: Params, *inputs: Any) -> tuple[Carry, Outputs]:
        return hoisted_scan.step_with_flags(cell, params, shape[1:], options.reverse, options.return_carries)(
            *inputs
        )

    projecting, projected = _trace(project, params, steps.xs, steps.mask)
    sequences = projected.unflatten(projecting.out_avals), jax.tree.map(jax.typeof, flags)
    stepping, results = _trace(
        step, params, carry, *jax.tree.map(lambda aval: mapped_aval(shape[0], 0, aval), sequences)
    )
    inputs = _Inputs(*map(jax.tree.leaves, (params, carry, (steps.xs, steps.mask), flags)))
    keeps_carry = results.children()[0] == jax.tree.structure(carry) and all(
        (before.shape, before.dtype) == (after.shape, after.dtype)
        for before, after in zip(inputs.carry, stepping.out_avals, strict=False)
    )
    # The other loop gives the error for a carry that changes.
    if not (keeps_carry and _can_repeat(projecting) and _can_repeat(stepping)):
        return hoisted_scan.run(cell, params, carry, steps, options)
    loop = _Loop(projecting, stepping, jax.tree.structure(inputs), shape, options.reverse)
    return results.unflatten(loop.differentiable(tuning.most_unrolled_steps())(*jax.tree.leaves(inputs)))


def _trace(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return traced, jax.tree.structure(results)


def _can_repeat(traced: Any) -> bool:
    return not traced.effects and not any(isinstance(each, jax.core.Tracer) for each in traced.consts)


@dataclasses.dataclass(frozen=True, eq=False)
class _Loop:
    project: Any  # closed jaxprs
    step: Any
    structure: Any  # of the inputs
    shape: tuple[int, ...]  # `[T, ...]`
    reverse: bool

    def differentiable(self, unroll: int) -> Callable[..., _Arrays]:
        """From the leaves of the inputs to those of the last carry and the outputs."""
        count = self.structure.children()[1].num_leaves
        over_time = [unmapped_aval(self.shape[0], 0, aval) for aval in self.step.out_avals]
        types = [*self.step.out_avals[:count], *over_time[count:]]

        @jax.custom_jvp
        def scan(*leaves: Any) -> _Arrays:
            return defer(lambda *leaves: self._forward(*leaves)[: len(types)], leaves, types, unroll)

        @functools.partial(scan.defjvp, symbolic_zeros=True)
        def scan_jvp(leaves: Any, tangents: Any) -> tuple[_Arrays, _Arrays]:
            found = defer(self._forward, leaves, [*types, *over_time[:count]], unroll)
            outputs, carries = found[: len(types)], found[len(types) :]
            is_given = [not isinstance(d, SymbolicZero) and _is_inexact(d) for d in tangents]
            zeros = [SymbolicZero(aval.to_tangent_aval()) for aval in types]
            if not any(is_given):
                return outputs, zeros
            d_outputs = defer(
                functools.partial(self._push, is_given),
                [*leaves, *carries, *itertools.compress(tangents, is_given)],
                [aval.to_tangent_aval() for aval in types if _is_inexact(aval)],
                unroll,
            )
            return outputs, merge(list(map(_is_inexact, types)), d_outputs, zeros)

        return scan

    def _forward(self, *leaves: Any) -> _Arrays:
        """The last carry, the outputs, and the carry that each step met."""
        inputs: _Inputs = self.structure.unflatten(leaves)

        def step(carry: _Arrays, x: _Arrays) -> Any:
            results = jaxpr_as_fun(self.step)(*inputs.params, *carry, *x)
            return results[: len(carry)], [*results[len(carry) :], *carry]

        xs = [*jaxpr_as_fun(self.project)(*inputs.params, *inputs.xs), *inputs.flags]
        carry, ys = jax.lax.scan(step, inputs.carry, xs, length=self.shape[0], reverse=self.reverse)
        return [*carry, *ys]

    def _push(self, is_given: list[bool], *arguments: Any) -> _Arrays:
        """The tangents of the last carry and the outputs. JAX transposes this into the backward pass."""
        leaves, rest = arguments[: len(is_given)], arguments[len(is_given) :]
        inputs: _Inputs = self.structure.unflatten(leaves)
        carries, tangents = list(rest[: len(inputs.carry)]), rest[len(inputs.carry) :]
        d: _Inputs = self.structure.unflatten(merge(is_given, tangents, list(map(_zero_tangent, leaves))))
        bodies = []

        def prepare(params: _Arrays, xs: _Arrays) -> Any:
            step = functools.partial(jaxpr_as_fun(self.step), *params)
            traced = jax.make_jaxpr(step)(*self.step.in_avals[len(params) :])
            traced = inlined(traced, ("jit",), lambda eqn: is_product(eqn) or is_reduction(eqn))
            bodies.append(TracedStep(traced.jaxpr, len(inputs.carry), len(self.project.out_avals)))
            return *bodies[0].invariants(traced.consts), jaxpr_as_fun(self.project)(*params, *xs)

        (weights, constants, projected), push = jax.linearize(prepare, inputs.params, inputs.xs)
        (d_weights, d_constants, d_projected), (body,) = push(d.params, d.xs), bodies
        every_step = jax.vmap(functools.partial(body, weights, constants))(
            carries, projected, inputs.flags, None
        )
        d_taps = body.tangents_of_taps(d_projected, every_step.operands, d_weights, lambda f, x: f(x))
        d_constants = _inexact(d_constants)
        is_summed_later = [self._sums_later(each, inputs.carry) for each in d_constants]
        d_each_step = [
            jax.lax.broadcast(each, self.shape[:1])
            for each in itertools.compress(d_constants, is_summed_later)
        ]

        def step(d_carry: _Arrays, x: Any) -> Any:
            (carry, projected, flags, costly), d_taps, d_own = x

            # Nothing is stored for the transpose, which computes the gates again.
            @functools.partial(jax.checkpoint, prevent_cse=False)
            def function(free_constants: _Arrays, free_carry: _Arrays, taps: _Arrays) -> Any:
                all_constants, all_carry = (
                    _with_inexact(constants, free_constants),
                    _with_inexact(carry, free_carry),
                )
                found = body(weights, all_constants, all_carry, projected, flags, taps, costly)
                return _inexact(found.carry), _inexact(found.ys)

            taps = [ad.zeros_like_aval(var.aval) for var in body.tapped]
            _, push = jax.linearize(function, _inexact(constants), _inexact(carry), taps)
            return push(merge(is_summed_later, d_own, d_constants), d_carry, d_taps)

        xs = (carries, projected, inputs.flags, every_step.costly), d_taps, d_each_step
        d_carry, d_ys = jax.lax.scan(step, _inexact(d.carry), xs, reverse=self.reverse)
        return [*d_carry, *d_ys]

    def _sums_later(self, constant: jax.Array, carry: _Arrays) -> bool:
        """The gradient of a bias is a sum over the batch, which would take a launch at every step."""
        has_rows = constant.shape[: len(self.shape) - 1] == self.shape[1:]
        return not has_rows and constant.size <= 4 * sum(each.size for each in carry)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _inexact(arrays: Sequence[Any]) -> _Arrays:
    return [x for x in arrays if _is_inexact(jax.typeof(x))]


def _with_inexact(arrays: _Arrays, replacements: _Arrays) -> _Arrays:
    return merge([_is_inexact(jax.typeof(x)) for x in arrays], replacements, arrays)


def _zero_tangent(x: Any) -> Any:
    return ad.zeros_like_aval(jax.typeof(x).to_tangent_aval())
