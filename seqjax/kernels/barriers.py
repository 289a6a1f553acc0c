"""Guides XLA to make one GPU kernel of all that lies between two matrix products.

Left alone, it computes earlier steps again in each kernel, to save storing their results. A barrier before
each product stops that. XLA then makes a kernel for each shape of result, and further ones to slice, pad or
round a product's operand. So the results get one shape before the barrier, which the product takes as it is.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from seqjax.cells.precision import as_operand
from seqjax.kernels.traced_step import (
    evaluate,
    is_product,
    is_weight_product,
    read,
    split_invariants,
    variables,
)

_Values = dict[Var, Any]

_VIEWS = ("split", "slice")
_MOST_BLOCKS = 8
# What extra blocks may cost a product. By an H100's published rates, either takes a few microseconds.
_MOST_WASTED_FLOPS = 2**30
_MOST_WASTED_WEIGHTS = 2**22
# XLA splits a longer sum than this between cores, in up to 16 parts, and pads each part to 16 bytes.
_LONGEST_WHOLE_SUM = 384
_ALIGNMENT_BYTES = 256


def in_few_kernels(traced: Any) -> Callable[..., list[jax.Array]]:
    """The function of a closed jaxpr, which takes a carry through some steps."""
    return functools.partial(_evaluate, traced)


def _evaluate(traced: Any, *carry: jax.Array) -> list[jax.Array]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *carry], strict=True))
    _, _, carried = split_invariants(jaxpr.eqns, jaxpr.invars)
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    last_read = {var: index for index, atoms in enumerate(readers) for var in variables(atoms)}
    new: dict[Var, JaxprEqn] = {}  # what was computed since the last barrier, and how
    for index, eqn in enumerate(jaxpr.eqns):
        reads_new = any(var in new for var in variables(eqn.invars))
        if is_product(eqn) and any(var in carried for var in variables(eqn.invars)):
            needed = [var for var in new if last_read.get(var, -1) > index]
            if is_weight_product(eqn, carried) and not _is_sharded(eqn):
                parts = _parts(eqn.invars[0], new)
                multiply = _multiply_in_blocks if len(parts) > 1 else _multiply_whole
                values[eqn.outvars[0]] = multiply(eqn, parts, needed, values)
            else:
                _store([*needed, *(var for var in variables(eqn.invars) if var in new)], values)
                evaluate(eqn, [read(values, atom) for atom in eqn.invars], values)
            new = {}
            continue
        evaluate(eqn, [read(values, atom) for atom in eqn.invars], values)
        if reads_new or eqn.primitive.name not in _VIEWS:
            new.update((var, eqn) for var in eqn.outvars if var in carried)
    return [read(values, atom) for atom in jaxpr.outvars]


def _parts(operand: Any, new: dict[Var, JaxprEqn]) -> list[Any]:
    """The arrays that lie side by side in `operand`, if they make a few blocks of one width."""
    if operand in new and new[operand].primitive is primitives.concatenate_p:
        parts, axis = variables(new[operand].invars), new[operand].params["dimension"]
        is_whole = len(parts) == len(new[operand].invars) and axis == operand.aval.ndim - 1
        if is_whole and all(map(_width, parts)) and _width(operand) <= _MOST_BLOCKS * _block_width(parts):
            return parts
    return [operand]


def _multiply_whole(product: Any, parts: list[Any], needed: list[Any], values: _Values) -> jax.Array:
    (operand,), size = parts, _width(parts[0])
    left, matrix = (as_operand(product, x) for x in (values[operand], _matrix(product, values)))
    padding = -size % (_ALIGNMENT_BYTES // left.dtype.itemsize) if size > _LONGEST_WHOLE_SUM else 0
    divisors = [count for count in range(2, _MOST_BLOCKS + 1) if not size % count]
    if padding and divisors:  # Split here, the sum needs no padding.
        left, stored = jax.lax.optimization_barrier((left, [values[var] for var in needed]))
        values.update(zip(needed, stored, strict=True))
        count = next((count for count in divisors if size <= count * _LONGEST_WHOLE_SUM), divisors[-1])
        blocks = jnp.moveaxis(left.reshape(*left.shape[:-1], count, size // count), -2, 0)
        return _sum_of_products(product, blocks, matrix.reshape(count, size // count, matrix.shape[1]))

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)]) if padding else x

    alike = [var for var in needed if var.aval.shape == left.shape and _is_like(var, operand)]
    left, stored = jax.lax.optimization_barrier((padded(left), [padded(values[var]) for var in alike]))
    values.update((var, x[..., :size]) for var, x in zip(alike, stored, strict=True))
    _store([var for var in needed if var not in alike], values)
    dimensions = ((left.ndim - 1,), (0,)), ((), ())
    return _dot(
        product, left, jnp.pad(matrix, [(0, padding), (0, 0)]), dimensions, product.outvars[0].aval.dtype
    )


def _multiply_in_blocks(product: Any, parts: list[Any], needed: list[Any], values: _Values) -> jax.Array:
    """A batch of products, one for each block of the operand, as for the gates' gradients in an LSTM.

    The other values that are `needed` later ride along as further blocks, whose products are dropped.
    """
    operand, result, matrix = product.invars[0], product.outvars[0], _matrix(product, values)
    width = _block_width(parts)
    others = [var for var in needed if var not in (operand, *parts)]
    riders = [var for var in others if _is_like(var, operand) and _width(var) and not _width(var) % width]
    wasted = sum(map(_width, riders)) * matrix.shape[1]
    if wasted > _MOST_WASTED_WEIGHTS or 2 * wasted * math.prod(result.aval.shape[:-1]) > _MOST_WASTED_FLOPS:
        riders = []
    _store([var for var in others if var not in riders], values)

    pieces = [jnp.split(values[var], _width(var) // width, axis=-1) for var in (*parts, *riders)]
    blocks = jnp.stack([block for each in pieces for block in each])
    blocks, left = jax.lax.optimization_barrier((blocks, as_operand(product, blocks)))
    stored = (blocks[index] for index in range(len(blocks)))
    for var, each in zip((*parts, *riders), pieces, strict=True):
        values[var] = jnp.concatenate([next(stored) for _ in each], axis=-1)
    values[operand] = jnp.concatenate([values[var] for var in parts], axis=-1)

    count = len(matrix) // width
    return _sum_of_products(product, left, as_operand(product, matrix).reshape(count, width, matrix.shape[1]))


def _sum_of_products(product: Any, blocks: jax.Array, matrices: jax.Array) -> jax.Array:
    """Of each matrix with its block. Any further blocks are multiplied too, and dropped."""
    count, dtype = len(matrices), product.outvars[0].aval.dtype
    matrices = jnp.pad(matrices, [(0, len(blocks) - count), (0, 0), (0, 0)])
    dimensions = ((blocks.ndim - 1,), (1,)), ((0,), (0,))
    products = _dot(product, blocks, matrices, dimensions, jnp.promote_types(dtype, jnp.float32))
    # Selected, since a dropped block need not be finite. XLA would turn a slice into one of the operand.
    is_kept = jax.lax.broadcasted_iota(jnp.int32, products.shape, 0) < count
    return jnp.where(is_kept, products, 0).sum(axis=0).astype(dtype)


def _store(needed: list[Any], values: _Values) -> None:
    values.update(zip(needed, jax.lax.optimization_barrier([values[var] for var in needed]), strict=True))


def _matrix(product: Any, values: _Values) -> jax.Array:
    (_, (axis,)), _ = product.params["dimension_numbers"]
    return jnp.moveaxis(read(values, product.invars[1]), axis, 0)


def _dot(product: Any, left: jax.Array, right: jax.Array, dimensions: Any, dtype: Any) -> jax.Array:
    return jax.lax.dot_general(left, right, dimensions, product.params["precision"], dtype)


def _is_sharded(product: Any) -> bool:
    """Explicitly, and along more than the batch."""
    operand, matrix, result = (var.aval.sharding.spec for var in (*product.invars, *product.outvars))
    return any((operand[-1], *matrix, result[-1]))


def _width(var: Any) -> int:
    return var.aval.shape[-1]


def _block_width(parts: list[Any]) -> int:
    return math.gcd(*map(_width, parts))


def _is_like(a: Any, b: Any) -> bool:
    """But for their widths."""
    kinds = [(x.ndim, x.shape[:-1], x.dtype, x.weak_type, x.sharding, x.mat) for x in (a.aval, b.aval)]
    return kinds[0] == kinds[1]
