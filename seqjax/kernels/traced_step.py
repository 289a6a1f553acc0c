"""A step as a jaxpr, with its weight products found and a tap on each.

A tap is an extra input that is always zero. Its tangent is added to that of the value it taps, which lets
a scan compute that tangent for all steps at once, outside the loop.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives
from jax.interpreters import ad

from seqjax.kernels.interface import merge

_Arrays = list[jax.Array]


class Results(NamedTuple):
    carry: _Arrays
    ys: _Arrays
    operands: _Arrays  # the left one of each product
    costly: _Arrays  # what products and reductions give


class TracedStep:
    """`step(carry, projected, flags)`, split into what is the same at every step and what is not."""

    def __init__(self, jaxpr: Jaxpr, carry_count: int, projected_count: int) -> None:
        self._jaxpr, self._carry_count = jaxpr, carry_count
        self._before, self._inside, varying = split_invariants(jaxpr.eqns, jaxpr.invars)
        self.products = [eqn for eqn in self._inside if is_weight_product(eqn, varying)]
        self._product_index = {eqn.outvars[0]: index for index, eqn in enumerate(self.products)}

        reads = [atom for eqn in self._inside for atom in eqn.invars[: 1 if self._is_product(eqn) else None]]
        uses = collections.Counter(variables([*reads, *jaxpr.outvars]))
        self._constants = [var for var in uses if var not in varying]

        self.projected = jaxpr.invars[carry_count : carry_count + projected_count]
        self.tap_of = {var: var for var in self._product_index}
        sums = {}
        # In `projected + h @ W` one tap serves both terms, and their gradient is stored once.
        for eqn in self._inside:
            terms = [var for var in variables(eqn.invars) if uses[var] == 1]
            if eqn.primitive is primitives.add_p and len(terms) == 2 and terms[0].aval == terms[1].aval:
                for projected, product in (terms, terms[::-1]):
                    if projected in self.projected and product in self.tap_of:
                        self.tap_of[product], sums[product] = projected, eqn.outvars[0]
        reduced = [eqn.outvars[0] for eqn in self._inside if is_reduction(eqn)]
        self._costly = [*(sums.get(var, var) for var in self._product_index), *reduced]
        candidates = dict.fromkeys([*self.projected, *self.tap_of.values()])
        self.tapped = [var for var in candidates if jnp.issubdtype(_type(var).dtype, jnp.inexact)]

    def invariants(self, closed_over: Sequence[Any]) -> tuple[_Arrays, _Arrays]:
        """Computes each product's weights, and the other values that steps share."""
        values = dict(zip(self._jaxpr.constvars, closed_over, strict=True))
        for eqn in self._before:
            evaluate(eqn, [read(values, atom) for atom in eqn.invars], values)
        weights = [read(values, eqn.invars[1]) for eqn in self.products]
        return weights, [values[var] for var in self._constants]

    def zero_taps(self, steps: int) -> _Arrays:
        """Inputs that are never read; their tangents are added to those of the products."""
        zeros = [ad.zeros_like_aval(var.aval) for var in self.tapped]
        return [jax.lax.broadcast(zero, (steps,)) for zero in zeros]

    def tangents_of_taps(
        self, d_projected: _Arrays, operands: _Arrays, d_weights: _Arrays, over_rows: Any
    ) -> _Arrays:
        """For all steps at once. `over_rows(function, x)` is `function(x)`, perhaps with fewer axes."""
        tangent_of = dict(zip(self.projected, d_projected, strict=True))
        for product, operand, d_weight in zip(self.products, operands, d_weights, strict=True):
            tangent = over_rows(functools.partial(_multiply, product, weight=d_weight), operand)
            var = self.tap_of[product.outvars[0]]
            tangent_of[var] = tangent_of[var] + tangent if var in tangent_of else tangent
        return [tangent_of[var] for var in self.tapped]

    def __call__(
        self,
        weights: _Arrays,
        constants: _Arrays,
        carry: _Arrays,
        projected: _Arrays,
        flags: _Arrays,
        taps: _Arrays | None,
        costly: _Arrays | None = None,
    ) -> Results:
        """One step. If its `costly` values are known already, only their tangents are computed."""
        values = dict(zip(self._constants, constants, strict=True))
        values.update(zip(self._jaxpr.invars, [*carry, *projected, *flags], strict=True))
        tap_on = {} if taps is None else dict(zip(self.tapped, taps, strict=True))
        known = {} if costly is None else dict(zip(self._costly, costly, strict=True))
        values.update({var: _tap(values[var], tap_on[var]) for var in self.projected if var in tap_on})
        operands = []
        for eqn in self._inside:
            if self._is_product(eqn):
                operands.append(read(values, eqn.invars[0]))
                evaluate(eqn, [operands[-1], weights[self._product_index[eqn.outvars[0]]]], values)
            else:
                evaluate(eqn, [read(values, atom) for atom in eqn.invars], values)
            for var in eqn.outvars:
                if var in known:
                    values[var] = _known(known[var], values[var])
                if var in tap_on:
                    values[var] = _tap(values[var], tap_on[var])
        outputs, count = [read(values, atom) for atom in self._jaxpr.outvars], self._carry_count
        return Results(outputs[:count], outputs[count:], operands, [values[var] for var in self._costly])

    def _is_product(self, eqn: JaxprEqn) -> bool:
        return bool(eqn.outvars) and eqn.outvars[0] in self._product_index


def split_invariants(
    eqns: Sequence[JaxprEqn], changing: Sequence[Var]
) -> tuple[list[JaxprEqn], list[JaxprEqn], set[Var]]:
    """The equations that touch nothing that is `changing`, the others, and all variables that change."""
    before, inside, varying = [], [], set(changing)
    for eqn in eqns:
        changes = varying.intersection(variables([*eqn.invars, *eqn.outvars]))
        if changes or eqn.effects or _has_custom_vjp(eqn):
            varying.update(eqn.outvars)
            inside.append(eqn)
        else:
            before.append(eqn)
    return before, inside, varying


def _has_custom_vjp(eqn: JaxprEqn) -> bool:
    """Its rule may be nonlinear, as clipping is, so it has to see each step's gradient and not their sum."""
    called = (getattr(value, "jaxpr", value) for value in eqn.params.values())
    inner = (each for jaxpr in called if isinstance(jaxpr, Jaxpr) for each in jaxpr.eqns)
    return eqn.primitive.name == "custom_vjp_call" or any(map(_has_custom_vjp, inner))


def live(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that a result needs, or that have effects."""
    return needed_for(jaxpr.outvars, jaxpr.eqns)


def needed_for(results: Sequence[Var | Literal], among: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    needed, eqns = set(variables(results)), []
    for eqn in reversed(among):
        if eqn.effects or needed.intersection(eqn.outvars):
            needed.update(variables(eqn.invars))
            eqns.append(eqn)
    return eqns[::-1]


def inlined(traced: Any, calls: Collection[str], is_sought: Callable[[JaxprEqn], bool]) -> Any:
    """A closed jaxpr again, with those of these kinds of call opened that hold an equation that is sought."""

    def holds(eqn: JaxprEqn) -> bool:
        inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
        return eqn.primitive.name in calls and any(is_sought(each) or holds(each) for each in inner)

    def run(called: Any, *inputs: Any) -> list[Any]:
        jaxpr, constants = getattr(called, "jaxpr", called), getattr(called, "consts", ())
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        for eqn in jaxpr.eqns:
            operands = [read(values, atom) for atom in eqn.invars]
            if holds(eqn):
                inner = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
                values.update(zip(eqn.outvars, run(inner, *operands), strict=True))
            else:
                evaluate(eqn, operands, values)
        return [read(values, atom) for atom in jaxpr.outvars]

    if not any(map(holds, traced.jaxpr.eqns)):
        return traced
    return jax.make_jaxpr(lambda *inputs: run(traced, *inputs))(*traced.in_avals)


def is_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive is primitives.dot_general_p


def is_reduction(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (primitives.reduce_sum_p, primitives.reduce_max_p, primitives.reduce_min_p)


def is_weight_product(eqn: JaxprEqn, varying: set[Var]) -> bool:
    """Whether `eqn` multiplies the last axis of a changing array by a matrix that does not change."""
    if not is_product(eqn) or len(variables(eqn.invars)) != 2:
        return False
    (left, right), ((left_axes, _), (batch_axes, _)) = variables(eqn.invars), eqn.params["dimension_numbers"]
    left_type, right_type = _type(left), _type(right)
    return (
        right not in varying
        and right_type.ndim == 2
        and jnp.issubdtype(right_type.dtype, jnp.floating)
        and tuple(left_axes) == (left_type.ndim - 1,)
        and not batch_axes
    )


def _multiply(product: JaxprEqn, operand: jax.Array, weight: jax.Array) -> jax.Array:
    """What `product` computes, for an operand with any leading axes."""
    (_, weight_axes), no_batch = product.params["dimension_numbers"]
    return jax.lax.dot_general(
        operand,
        weight,
        (((operand.ndim - 1,), weight_axes), no_batch),
        precision=product.params["precision"],
        preferred_element_type=product.params["preferred_element_type"],
    )


def is_nonzero(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and jax.typeof(tangent).dtype != jax.dtypes.float0


def jvp_of(definition: Callable[..., Any], primals: Any, tangents: Any, **params: Any) -> Any:
    """The JVP rule of a primitive that computes `definition`."""
    nonzero_tangents = list(map(is_nonzero, tangents))
    args, d_args = (tuple(itertools.compress(values, nonzero_tangents)) for values in (primals, tangents))
    return jax.jvp(lambda *args: definition(*merge(nonzero_tangents, args, primals), **params), args, d_args)


@jax.custom_jvp
def _tap(value: jax.Array, tap: jax.Array) -> jax.Array:
    """`value + tap` for a `tap` known to be zero, which therefore is never stored."""
    return value


_tap.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


@jax.custom_jvp
def _known(known: jax.Array, computed: jax.Array) -> jax.Array:
    """`computed`, whose value is known, so that it is needed only for its tangent."""
    return known


_known.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _type(var: Var) -> Any:
    return var.aval


def variables(atoms: Sequence[Var | Literal]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def read(values: dict[Var, Any], atom: Var | Literal) -> Any:
    return atom.val if isinstance(atom, Literal) else values[atom]


def evaluate(eqn: JaxprEqn, inputs: list[Any], values: dict[Var, Any]) -> None:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
