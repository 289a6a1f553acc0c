"""A call that is traced only if it is lowered, so that a branch for another platform costs little."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun, unmapped_aval
from jax.interpreters import ad, batching, mlir

from seqjax.kernels.barriers import in_few_kernels
from seqjax.kernels.interface import merge
from seqjax.kernels.traced_step import jvp_of
from seqjax.kernels.unrolling import with_scans_unrolled

_Function = Callable[..., Sequence[Any]]

_deferred_p = Primitive("seqjax_deferred")


def defer(function: _Function, arguments: Sequence[Any], types: Sequence[Any], unroll: int) -> list[Any]:
    """`function(*arguments)`, whose results have these `types`. Its scans are unrolled when it is lowered.

    `function` has no effects, closes over no tracer, and depends on none of JAX's settings.
    """
    return _deferred_p.bind(*arguments, function=function, types=tuple(types), unroll=unroll)


def _jvp(primals: Any, tangents: Any, *, function: _Function, **_: Any) -> Any:
    """Only a higher derivative comes here, and it gets ordinary scans."""
    return jvp_of(lambda *args: list(function(*args)), primals, tangents)


def _transpose(cotangents: Any, *operands: Any, function: _Function, types: Any, unroll: int) -> list[Any]:
    is_linear = list(map(ad.is_undefined_primal, operands))
    is_known, is_given = [not each for each in is_linear], [not isinstance(c, ad.Zero) for c in cotangents]
    linear = [operand.aval for operand in itertools.compress(operands, is_linear)]
    absent, known_count = [None] * len(operands), sum(is_known)

    def transposed(*arguments: Any) -> Any:
        known = merge(is_known, arguments[:known_count], absent)

        def of_linear(*values: Any) -> list[Any]:
            return list(itertools.compress(function(*merge(is_linear, values, known)), is_given))

        return jax.linear_transpose(of_linear, *map(ad.zeros_like_aval, linear))(
            list(arguments[known_count:])
        )

    arguments = [*itertools.compress(operands, is_known), *itertools.compress(cotangents, is_given)]
    results = defer(transposed, arguments, [aval.to_ct_aval() for aval in linear], unroll)
    return merge(is_linear, results, absent)


def _batch(axis: Any, operands: Any, dims: Any, *, function: _Function, types: Any, unroll: int) -> Any:
    if all(dim is None for dim in dims):
        return defer(function, operands, types, unroll), [None] * len(types)
    mapped = jax.vmap(function, tuple(dims), spmd_axis_name=axis.spmd_name)
    if axis.explicit_mesh_axis is not None:  # The types may have been found without that mesh.
        mesh = next(
            jax.typeof(x).sharding.mesh for x, dim in zip(operands, dims, strict=True) if dim is not None
        )
        types = [aval.update(sharding=aval.sharding.update(mesh=mesh)) for aval in types]
    types = [unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis) for aval in types]
    return defer(mapped, operands, types, unroll), [0] * len(types)


def _run(evaluate_steps: Any, *arguments: Any, function: _Function, types: Any, unroll: int) -> list[Any]:
    with jax.default_matmul_precision(None):  # Each product has its precision already.
        return with_scans_unrolled(function, arguments, unroll, evaluate_steps)


_deferred_p.multiple_results = True
_deferred_p.def_abstract_eval(lambda *_, types, **__: types)
_deferred_p.def_impl(functools.partial(_run, in_few_kernels))
mlir.register_lowering(_deferred_p, mlir.lower_fun(functools.partial(_run, in_few_kernels)))
# A TPU launches no kernels, so barriers and extra blocks could only cost it time.
mlir.register_lowering(_deferred_p, mlir.lower_fun(functools.partial(_run, jaxpr_as_fun)), platform="tpu")
ad.primitive_jvps[_deferred_p] = _jvp
ad.primitive_transposes[_deferred_p] = _transpose
batching.fancy_primitive_batchers[_deferred_p] = _batch
