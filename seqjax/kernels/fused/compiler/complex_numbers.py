"""Complex numbers as pairs of real arrays, which is how the kernel holds them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.kernels.fused.compiler.graph import Unsupported
from seqjax.kernels.fused.compiler.rows import with_rows
from seqjax.kernels.traced_step import evaluate, live, read, split_invariants

# Those that treat the two parts alike.
_LINEAR = """
    add add_any sub neg reduce_sum cumsum select_n copy name stop_gradient broadcast_in_dim concatenate pad
    reshape rev slice split squeeze stack unstack tile transpose gather
"""


class Pair(NamedTuple):
    real: Any
    imag: Any  # within a step, `None` if it is known to be zero


def split(tree: Any) -> Any:
    return jax.tree.map(lambda x: Pair(x.real, x.imag) if is_complex(x) else x, tree)


def join(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.complex(*x) if _is_pair(x) else x, tree, is_leaf=_is_pair)


def is_complex(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.complex64


def on_pairs(rows: int, fixed_inputs: int, closed: Any, *arguments: Any) -> list[Any]:
    """Evaluates `closed`. What depends only on its first `fixed_inputs`, the parameters, stays complex."""
    jaxpr = closed.jaxpr
    *_, varying = split_invariants(jaxpr.eqns, [*jaxpr.invars[fixed_inputs:], *with_rows(jaxpr, rows)])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    for eqn in live(jaxpr):
        operands = [read(values, atom) for atom in eqn.invars]
        if varying.isdisjoint(eqn.outvars) or not any(
            is_complex(x.aval) for x in (*eqn.invars, *eqn.outvars)
        ):
            evaluate(eqn, operands, values)
        else:
            values.update(zip(eqn.outvars, _apply(eqn, operands), strict=True))
    return [read(values, atom) for atom in jaxpr.outvars]


def _apply(eqn: Any, operands: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, dict(eqn.params)
    if "preferred_element_type" in params:
        # Mixed precision leaves complex products exact.
        params |= {
            "preferred_element_type": jnp.dtype(jnp.float32),
            "precision": (jax.lax.Precision.HIGHEST,) * 2,
        }

    def bind(*arrays: Any) -> Any:
        return eqn.primitive.bind(*arrays, **params)

    if name in _LINEAR.split():
        pairs = [
            _dense(_pair(x)) if is_complex(var.aval) else (x, x)
            for x, var in zip(operands, eqn.invars, strict=True)
        ]
        real, imag = (bind(*parts) for parts in zip(*pairs, strict=True))
        return list(map(Pair, real, imag)) if eqn.primitive.multiple_results else [Pair(real, imag)]
    if name in ("mul", "dot_general"):
        return [_product(bind, *map(_pair, operands))]
    if name == "convert_element_type" and is_complex(eqn.outvars[0].aval):
        return [jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), _pair(operands[0]))]
    if name not in _RULES:
        raise Unsupported(f"its step uses {name} with complex numbers, which the kernel lacks")
    return [_RULES[name](*(_dense(_pair(x)) for x in operands))]


def _product(multiply: Callable[[Any, Any], Any], a: Pair, b: Pair) -> Pair:
    if a.imag is None or b.imag is None:
        real, other = (a, b) if a.imag is None else (b, a)
        return jax.tree.map(lambda x: multiply(real.real, x) if real is a else multiply(x, real.real), other)
    return Pair(
        multiply(a.real, b.real) - multiply(a.imag, b.imag),
        multiply(a.real, b.imag) + multiply(a.imag, b.real),
    )


def _quotient(a: Pair, b: Pair) -> Pair:
    size = jnp.hypot(*b)  # Its square could overflow.
    return jax.tree.map(lambda x: x / size, _product(jnp.multiply, a, Pair(b.real / size, -b.imag / size)))


_RULES: dict[str, Callable[..., Any]] = {
    "complex": lambda a, b: Pair(*jnp.broadcast_arrays(a.real, b.real)),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conj": lambda z: Pair(z.real, -z.imag),
    "div": _quotient,
    "exp": lambda z: Pair(jnp.exp(z.real) * jnp.cos(z.imag), jnp.exp(z.real) * jnp.sin(z.imag)),
}


def _is_pair(x: Any) -> bool:
    return isinstance(x, Pair)


def _pair(x: Any) -> Pair:
    return x if _is_pair(x) else Pair(jnp.real(x), jnp.imag(x) if jnp.iscomplexobj(x) else None)


def _dense(z: Pair) -> Pair:
    return Pair(z.real, jnp.zeros_like(z.real)) if z.imag is None else z
