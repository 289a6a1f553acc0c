"""Three primitives that let the kernel compose with every JAX transformation.

| Primitive | Operands | Meaning |
| --- | --- | --- |
| forward | inputs | the outputs, then an opaque array saved for the backward pass |
| linear | inputs, saved, tangents | the JVP of the scan |
| backward | inputs, saved, cotangents | the VJP of the scan |

Each is defined by the scan, which ignores the saved array. On a CPU, forward and backward lower to the
kernel. The JVP of forward binds linear, and linear and backward transpose to each other, so `grad` meets only
the kernel. Any higher derivative differentiates the definitions.

`kept` marks the results of forward that are wanted, `moving` the inputs that have tangents, and `observed`
the outputs that have cotangents.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from seqjax.kernels.fused import lowering
from seqjax.kernels.fused.call import Call

_Flags = tuple[bool, ...]

forward_p, linear_p, backward_p = (Primitive(f"seqjax_{name}") for name in ("forward", "linear", "backward"))


def _forward_by_scan(*operands: Any, call: Call, kept: _Flags) -> list[Any]:
    inputs = call.inputs(operands)
    outputs = jax.tree.leaves(call.by_scan(inputs))
    if kept[-1]:
        rows = jnp.zeros_like(outputs[0][..., :1], jnp.uint32)
        outputs.append(jnp.broadcast_to(rows, call.saved_shape(inputs), out_sharding=_sharding(rows)))
    return list(itertools.compress(outputs, kept))


def _sharding(array: Any) -> Any:
    sharding = jax.typeof(array).sharding
    return sharding if any(sharding.spec) else None


def _linear_by_scan(*operands: Any, call: Call, moving: _Flags, observed: _Flags) -> list[Any]:
    function, point = _restricted(operands, call, moving, observed)
    return jax.jvp(function, point, operands[len(moving) + 1 :])[1]


def _backward_by_scan(*operands: Any, call: Call, moving: _Flags, observed: _Flags) -> list[Any]:
    function, point = _restricted(operands, call, moving, observed)
    return list(jax.vjp(function, *point)[1](list(operands[len(moving) + 1 :])))


def _restricted(
    operands: Sequence[Any], call: Call, moving: _Flags, observed: _Flags
) -> tuple[Any, tuple[Any, ...]]:
    """The scan as a function from the moving inputs to the observed outputs, and those inputs."""

    def function(*point: Any) -> list[Any]:
        outputs = call.by_scan(call.inputs(_merge(moving, point, operands)))
        return list(itertools.compress(jax.tree.leaves(outputs), observed))

    return function, tuple(itertools.compress(operands, moving))


def _merge(chosen: Sequence[bool], values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with those that are `chosen` replaced in turn by `values`."""
    remaining = iter(values)
    return [next(remaining) if choose else other for choose, other in zip(chosen, others, strict=False)]


def _result_types(types: Sequence[Any], call: Call) -> list[Any]:
    inputs = call.inputs(types)
    carry, xs, shape = jax.tree.leaves(inputs.carry), inputs.xs, call.step_shape(inputs)
    sharding = xs.sharding.update(spec=jax.P(*xs.sharding.spec[: len(shape)], None))
    ys = xs.update(
        shape=(*shape, call.cell.hidden_size), dtype=carry[0].dtype, sharding=sharding, weak_type=False
    )
    saved = carry[0].update(shape=call.saved_shape(inputs), dtype=jnp.dtype(jnp.uint32))
    return [*carry, ys, saved]


def _forward_types(*types: Any, call: Call, kept: _Flags) -> list[Any]:
    return list(itertools.compress(_result_types(types, call), kept))


def _linear_types(*types: Any, call: Call, moving: _Flags, observed: _Flags) -> list[Any]:
    return list(itertools.compress(_result_types(types, call), observed))


def _backward_types(*types: Any, call: Call, moving: _Flags, observed: _Flags) -> list[Any]:
    return list(itertools.compress(types, moving))


def _forward_jvp(primals: Any, tangents: Any, *, call: Call, kept: _Flags) -> tuple[list[Any], list[Any]]:
    *outputs, saved = forward_p.bind(*primals, call=call, kept=(*kept[:-1], True))
    moving = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    directions = itertools.compress(tangents, moving)
    d_outputs = linear_p.bind(*primals, saved, *directions, call=call, moving=moving, observed=kept[:-1])
    if not kept[-1]:
        return outputs, d_outputs
    return [*outputs, saved], [*d_outputs, ad.Zero(jax.typeof(saved).to_tangent_aval())]


def _jvp_by_scan(definition: Callable[..., Any], primals: Any, tangents: Any, **params: Any) -> Any:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    point, direction = (tuple(itertools.compress(values, moving)) for values in (primals, tangents))
    return jax.jvp(lambda *point: definition(*_merge(moving, point, primals), **params), point, direction)


def _transpose(cotangents: Any, *operands: Any, opposite: Primitive, **params: Any) -> list[Any]:
    """Computes only the results that are asked for, from only the cotangents that are not zero."""
    known, linear = operands[: len(params["moving"]) + 1], operands[len(params["moving"]) + 1 :]
    wanted = [ad.is_undefined_primal(operand) for operand in linear]
    given = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    if not any(given):
        return [None] * len(operands)
    ours, theirs = ("moving", "observed") if opposite is backward_p else ("observed", "moving")
    for name, kept in ((ours, wanted), (theirs, given)):
        params[name] = tuple(_merge(params[name], kept, params[name]))
    results = opposite.bind(*known, *itertools.compress(cotangents, given), **params)
    return [None] * len(known) + _merge(wanted, results, [None] * len(linear))


def _batch(primitive: Primitive, axis: Any, operands: Any, dims: Any, *, call: Call, **params: Any) -> Any:
    """Makes the mapped axis one more batch axis if it can, and otherwise a group axis."""
    weights = len(jax.tree.leaves(call.inputs(operands).params))
    moving_weights = sum(params.get("moving", ())[:weights])
    is_weight = [index < weights for index in range(len(operands))]
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, call=call, **params)
        return results, [None] * len(results)

    def to_front(operand: Any, dim: int | None) -> Any:
        return batching.bdim_at_front(operand, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

    # Each element of the map has weight gradients of its own, even where it shares the weights.
    if moving_weights or any(dim is not None for dim in dims[:weights]) or not axis.size:
        call = dataclasses.replace(call, group_axes=call.group_axes + 1)
        results = primitive.bind(*map(to_front, operands, dims), call=call, **params)
        return results, [0] * len(results)
    operands = [
        operand if shared else jnp.moveaxis(to_front(operand, dim), 0, call.group_axes)
        for operand, dim, shared in zip(operands, dims, is_weight, strict=True)
    ]
    results = primitive.bind(
        *operands, call=dataclasses.replace(call, time_axis=call.time_axis + 1), **params
    )
    return results, [call.group_axes] * len(results)


def _drop_unused_results(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
    """Forward mode never reads what was saved, and a classifier may read only the last carry."""
    eqn = context[-1]  # What comes before it depends on the release of JAX.
    if not any(used):
        return [False] * len(eqn.invars), None
    kept = tuple(_merge(eqn.params["kept"], used, eqn.params["kept"]))
    outvars = list(itertools.compress(eqn.outvars, used))
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=eqn.params | {"kept": kept})


for _primitive, _definition, _types, _kernel in (
    (forward_p, _forward_by_scan, _forward_types, lowering.forward),
    (linear_p, _linear_by_scan, _linear_types, None),
    (backward_p, _backward_by_scan, _backward_types, lowering.backward),
):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_types)
    # `unroll` is always compiled, so this is reached only while debugging, as under `jax.disable_jit`.
    _primitive.def_impl(_definition)
    ad.primitive_jvps[_primitive] = functools.partial(_jvp_by_scan, _definition)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    mlir.register_lowering(_primitive, mlir.lower_fun(_definition))
    if _kernel:
        mlir.register_lowering(_primitive, lowering.rule(_kernel, _definition), platform="cpu")

ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_transposes[linear_p] = functools.partial(_transpose, opposite=backward_p)
ad.primitive_transposes[backward_p] = functools.partial(_transpose, opposite=linear_p)
partial_eval.dce_rules[forward_p] = _drop_unused_results
