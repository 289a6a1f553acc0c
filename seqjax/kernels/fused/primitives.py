"""Three primitives that let the kernel compose with every JAX transformation.

| Primitive | Operands | Meaning |
| --- | --- | --- |
| forward | inputs | the outputs, then an opaque array of residuals for the backward pass |
| linear | inputs, residuals, tangents | the JVP of the scan |
| backward | inputs, residuals, cotangents | the VJP of the scan |

Each is defined by the scan, which ignores the residuals. On a call's platform, forward and backward lower
to its kernel. The JVP of forward binds linear, and linear and backward transpose to each other, so
`grad` runs only the kernel. Any higher derivative differentiates the definitions.

`used_outputs` has a flag for each result of forward, `nonzero_tangents` for each input, and
`nonzero_cotangents` for each output.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from seqjax.kernels.fused.adapted import NO_MESH
from seqjax.kernels.fused.call import Call, Flags, Inputs, Outputs
from seqjax.kernels.interface import merge
from seqjax.kernels.traced_step import is_nonzero, jvp_of

forward_p, linear_p, backward_p = (Primitive(f"seqjax_{name}") for name in ("forward", "linear", "backward"))


def apply(call: Call, inputs: Inputs) -> Outputs:
    leaves = jax.tree.leaves(inputs)
    # Inside `shard_map`, the gradient of an array that all devices share is summed by the transpose of this.
    varying = frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in leaves))
    leaves = [
        jax.lax.pcast(leaf, tuple(varying - jax.typeof(leaf).mat.varying), to="varying") for leaf in leaves
    ]
    results: Any = jax.tree.structure(Outputs(inputs.carry, call.outputs))
    used_outputs = (True,) * results.num_leaves + (False,)
    return results.unflatten(forward_p.bind(*leaves, call=call, used_outputs=used_outputs))


def _forward_by_scan(*operands: Any, call: Call, used_outputs: Flags) -> list[Any]:
    inputs = call.inputs(operands)
    outputs = jax.tree.leaves(call.by_scan(inputs))
    if used_outputs[-1]:
        rows = jnp.zeros_like(jax.tree.leaves(inputs.xs)[0], jnp.uint32)
        rows = rows.sum((call.group_axes + call.time_axis, -1), jnp.uint32)[..., None]
        outputs.append(jnp.broadcast_to(rows, call.saved_shape(inputs), out_sharding=_sharding(rows)))
    return list(itertools.compress(outputs, used_outputs))


def _sharding(array: Any) -> Any:
    sharding = jax.typeof(array).sharding
    return sharding if any(sharding.spec) else None


def _linear_by_scan(
    *operands: Any, call: Call, nonzero_tangents: Flags, nonzero_cotangents: Flags
) -> list[Any]:
    function, primals = _partial_scan(operands, call, nonzero_tangents, nonzero_cotangents)
    return jax.jvp(function, primals, operands[len(nonzero_tangents) + 1 :])[1]


def _backward_by_scan(
    *operands: Any, call: Call, nonzero_tangents: Flags, nonzero_cotangents: Flags
) -> list[Any]:
    function, primals = _partial_scan(operands, call, nonzero_tangents, nonzero_cotangents)
    return list(jax.vjp(function, *primals)[1](list(operands[len(nonzero_tangents) + 1 :])))


def _partial_scan(
    operands: Sequence[Any], call: Call, nonzero_tangents: Flags, nonzero_cotangents: Flags
) -> tuple[Any, tuple[Any, ...]]:
    """The scan from the inputs with tangents to the outputs with cotangents, and those inputs."""

    def function(*primals: Any) -> list[Any]:
        outputs = call.by_scan(call.inputs(merge(nonzero_tangents, primals, operands)))
        return list(itertools.compress(jax.tree.leaves(outputs), nonzero_cotangents))

    return function, tuple(itertools.compress(operands, nonzero_tangents))


def _result_avals(avals: Sequence[Any], call: Call) -> list[Any]:
    inputs = call.inputs(avals)
    xs, steps = jax.tree.leaves(inputs.xs)[0], call.step_shape(inputs)
    axes, time_axis = tuple(xs.sharding.spec)[: len(steps)], call.group_axes + call.time_axis

    def like_xs(shape: tuple[int, ...], dtype: Any, axes: tuple[Any, ...]) -> Any:
        sharding = xs.sharding.update(spec=jax.P(*axes, *[None] * (len(shape) - len(axes))))
        return xs.update(shape=shape, dtype=jnp.dtype(dtype), sharding=sharding, weak_type=False)

    ys = [like_xs((*steps, *y.shape), y.dtype, axes) for y in jax.tree.leaves(call.outputs)]
    residuals = like_xs(call.saved_shape(inputs), jnp.uint32, axes[:time_axis] + axes[time_axis + 1 :])
    return [*jax.tree.leaves(inputs.carry), *ys, residuals]


def _forward_abstract_eval(*avals: Any, call: Call, used_outputs: Flags) -> list[Any]:
    return list(itertools.compress(_result_avals(avals, call), used_outputs))


def _linear_abstract_eval(
    *avals: Any, call: Call, nonzero_tangents: Flags, nonzero_cotangents: Flags
) -> list[Any]:
    return list(itertools.compress(_result_avals(avals, call), nonzero_cotangents))


def _backward_abstract_eval(
    *avals: Any, call: Call, nonzero_tangents: Flags, nonzero_cotangents: Flags
) -> list[Any]:
    return list(itertools.compress(avals, nonzero_tangents))


def _forward_jvp(
    primals: Any, tangents: Any, *, call: Call, used_outputs: Flags
) -> tuple[list[Any], list[Any]]:
    *outputs, residuals = forward_p.bind(*primals, call=call, used_outputs=(*used_outputs[:-1], True))
    nonzero_tangents = tuple(map(is_nonzero, tangents))
    floats = [jnp.issubdtype(output.dtype, jnp.floating) for output in outputs]
    d_outputs = linear_p.bind(
        *primals,
        residuals,
        *itertools.compress(tangents, nonzero_tangents),
        call=call,
        nonzero_tangents=nonzero_tangents,
        nonzero_cotangents=tuple(merge(used_outputs[:-1], floats, used_outputs[:-1])),
    )
    outputs += [residuals] * used_outputs[-1]
    zeros = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    return outputs, merge([*floats, False], d_outputs, zeros)


def _transpose(cotangents: Any, *operands: Any, transposed: Primitive, **params: Any) -> list[Any]:
    """Computes only the results that are asked for, from only the cotangents that are not zero."""
    known_count = len(params["nonzero_tangents"]) + 1
    known, linear = operands[:known_count], operands[known_count:]
    undefined = [ad.is_undefined_primal(operand) for operand in linear]
    nonzero = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    if not any(nonzero):
        return [None] * len(operands)
    masks = (undefined, nonzero) if transposed is backward_p else (nonzero, undefined)
    for name, mask in zip(("nonzero_tangents", "nonzero_cotangents"), masks, strict=True):
        params[name] = tuple(merge(params[name], mask, params[name]))
    results = transposed.bind(*known, *itertools.compress(cotangents, nonzero), **params)
    return [None] * len(known) + merge(undefined, results, [None] * len(linear))


def _batch(primitive: Primitive, axis: Any, operands: Any, dims: Any, *, call: Call, **params: Any) -> Any:
    """Makes the mapped axis one more batch axis if it can, and otherwise a group axis."""
    weights = len(jax.tree.leaves(call.inputs(operands).params))
    has_weight_tangents = any(params.get("nonzero_tangents", ())[:weights])
    is_weight = [index < weights for index in range(len(operands))]
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, call=call, **params)
        return results, [None] * len(results)

    def to_front(operand: Any, dim: int | None) -> Any:
        return batching.bdim_at_front(operand, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)

    # Each element of the map has weight gradients of its own, even where it shares the weights.
    if has_weight_tangents or any(dim is not None for dim in dims[:weights]) or not axis.size:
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


def _forward_dce(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
    """Forward mode never reads the residuals, and a classifier may read only the last carry."""
    eqn = context[-1]  # What comes before it depends on the release of JAX.
    if not any(used):
        return [False] * len(eqn.invars), None
    used_outputs = tuple(merge(eqn.params["used_outputs"], used, eqn.params["used_outputs"]))
    outvars = list(itertools.compress(eqn.outvars, used))
    params = eqn.params | {"used_outputs": used_outputs}
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=params)


def _lower(
    platform: str, kernel: str, definition: Any, context: Any, *operands: Any, call: Call, **flags: Any
) -> Any:
    module = context.module_context
    # An exported function must run where seqjax is not installed.
    is_exported = module.lowering_parameters.for_export
    if platform != call.platform or is_exported or not all(aval.size for aval in context.avals_in):
        return mlir.lower_fun(definition)(context, *operands, call=call, **flags)
    function = functools.partial(getattr(call, kernel), mesh=_mesh(context), **flags)
    # The step was traced outside any mesh. XLA still knows how the operands are sharded.
    plain = {name: list(map(_without_mesh, getattr(context, name))) for name in ("avals_in", "avals_out")}
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return mlir.lower_fun(function)(context.replace(**plain), *operands)


def _mesh(context: Any) -> Any:
    """The program's devices. Any axis that is not manual counts as automatic."""
    mesh = max((aval.sharding.mesh for aval in context.avals_in), key=lambda mesh: not mesh.empty)
    if mesh.empty:
        devices = getattr(context.module_context.axis_context, "num_devices", 1)
        return jax.sharding.AbstractMesh((devices,), ("rows",), (jax.sharding.AxisType.Auto,))
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto))


def _without_mesh(aval: Any) -> Any:
    return jax.typeof(jax.ShapeDtypeStruct(aval.shape, aval.dtype))


for _primitive, _definition, _abstract_eval, _kernel in (
    (forward_p, _forward_by_scan, _forward_abstract_eval, "forward"),
    (linear_p, _linear_by_scan, _linear_abstract_eval, None),
    (backward_p, _backward_by_scan, _backward_abstract_eval, "backward"),
):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_abstract_eval)
    # `unroll` is always compiled, so this is reached only while debugging, as under `jax.disable_jit`.
    _primitive.def_impl(_definition)
    ad.primitive_jvps[_primitive] = functools.partial(jvp_of, _definition)
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    mlir.register_lowering(_primitive, mlir.lower_fun(_definition))
    if _kernel:
        for _platform in ("cpu", "cuda"):
            _rule = functools.partial(_lower, _platform, _kernel, _definition)
            mlir.register_lowering(_primitive, _rule, platform=_platform)

ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_transposes[linear_p] = functools.partial(_transpose, transposed=backward_p)
ad.primitive_transposes[backward_p] = functools.partial(_transpose, transposed=linear_p)
partial_eval.dce_rules[forward_p] = _forward_dce
