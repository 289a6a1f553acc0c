"""From a primitive's operands to XLA's custom call, and back.

The kernel wants one axis of groups. On several devices the batch is cut into further groups, and XLA is told
that it may shard that axis. The attributes that tell it are not a stable interface, and appear only here.
"""

import functools
import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from seqjax.kernels.fused import library
from seqjax.kernels.fused.call import Call, Inputs

_Shape = tuple[int, ...]


def rule(by_kernel: Callable[..., list[Any]], by_scan: Callable[..., list[Any]]) -> Any:
    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        module = context.module_context
        # An exported function must run where seqjax is not installed.
        if module.lowering_parameters.for_export or not all(aval.size for aval in context.avals_in):
            return mlir.lower_fun(by_scan)(context, *operands, **params)
        meshes = (aval.sharding.mesh for aval in context.avals_in)
        mesh = max(meshes, key=lambda mesh: not mesh.empty)
        devices = getattr(module.axis_context, "num_devices", 1) if mesh.empty else mesh.size
        devices //= math.prod(mesh.shape[name] for name in mesh.manual_axes)
        function = functools.partial(by_kernel, devices=devices, **params)
        if mesh.explicit_axes:
            shardings = [jax.NamedSharding(mesh, aval.sharding.spec) for aval in context.avals_out]
            function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
        return mlir.lower_fun(function)(context, *operands)

    return lower


def forward(*operands: Any, call: Call, kept: tuple[bool, ...], devices: int) -> list[Any]:
    inputs, (*kept_states, keep_ys, keep_saved) = call.inputs(operands), kept
    groups = _Groups(call, inputs, devices)
    carry, ys, saved = groups.run_kernel(
        inputs,
        [groups.rows(_joined(inputs.carry))],
        [groups.carry_type, groups.ys_type if keep_ys else None, groups.saved_type if keep_saved else None],
        backward=False,
    )
    return [
        *itertools.compress(groups.carry_parts(carry), kept_states),
        *([groups.ungrouped_steps(ys)] if keep_ys else []),
        *([groups.ungrouped_rows(saved)] if keep_saved else []),
    ]


def backward(
    *operands: Any, call: Call, moving: tuple[bool, ...], observed: tuple[bool, ...], devices: int
) -> list[Any]:
    inputs, wanted, (saved, *cotangents) = call.inputs(operands), call.inputs(moving), operands[len(moving) :]
    groups = _Groups(call, inputs, devices)
    states = jax.tree.leaves(inputs.carry)
    d_carry = [
        cotangents.pop(0) if seen else jnp.zeros_like(state)
        for seen, state in zip(observed, states, strict=False)
    ]
    weight_types = [groups.weights(weight) if any(wanted.params) else None for weight in _four(inputs.params)]
    *d_weights, d_carry, d_xs = groups.run_kernel(
        inputs,
        [
            groups.rows(saved),
            groups.rows(_joined(d_carry)),
            groups.steps(cotangents[0] if observed[-1] else None),
        ],
        [*weight_types, groups.carry_type, groups.steps(inputs.xs) if wanted.xs else None],
        backward=True,
    )
    d_params = [groups.summed_weights(d) for d, want in zip(d_weights, wanted.params, strict=False) if want]
    d_states = itertools.compress(groups.carry_parts(d_carry), jax.tree.leaves(wanted.carry))
    return [*d_params, *d_states, *([groups.ungrouped_steps(d_xs)] if wanted.xs else [])]


def _joined(carry: Any) -> jax.Array:
    return jnp.concatenate(jax.tree.leaves(carry), axis=-1)


def _four(params: Any) -> list[Any]:
    return [*params, None][:4]


class _Groups:
    """Reshapes arrays to and from the kernel's layouts. On one device, none of this moves any data."""

    def __init__(self, call: Call, inputs: Inputs, devices: int) -> None:
        self._call, self._step_shape = call, call.step_shape(inputs)
        self._given = self._step_shape[: call.group_axes]
        self._row_shape = jax.tree.leaves(inputs.carry)[0].shape[:-1]
        sizes = call.sizes(inputs)
        # The leading batch axis is the one that is usually sharded.
        self._cuts_outer = sizes.outer > 1
        self._cuts = math.gcd(sizes.outer if self._cuts_outer else sizes.inner, devices)
        name = "outer" if self._cuts_outer else "inner"
        self._sizes = sizes = sizes._replace(**{name: getattr(sizes, name) // self._cuts})
        self._needs = library.needs(call.instructions, sizes)
        self._count, self._partitioned = math.prod(self._given) * self._cuts, devices > 1

        rows = (self._count, sizes.outer * sizes.inner)
        self.carry_type = jax.ShapeDtypeStruct((*rows, self._needs.states * sizes.hidden), jnp.float32)
        self.saved_type = jax.ShapeDtypeStruct((*rows, self._needs.saved_per_row), jnp.uint32)
        self.ys_type = jax.ShapeDtypeStruct((self._count, *sizes[1:4], sizes.hidden), jnp.float32)

    def weights(self, weight: Any) -> Any:
        if weight is None:
            return None
        return jnp.repeat(weight.reshape(-1, *weight.shape[len(self._given) :]), self._cuts, axis=0)

    def summed_weights(self, gradient: jax.Array) -> jax.Array:
        return gradient.reshape(*self._given, self._cuts, *gradient.shape[1:]).sum(len(self._given))

    def rows(self, array: jax.Array) -> jax.Array:
        return array.reshape(self._count, -1, array.shape[-1])

    def ungrouped_rows(self, array: jax.Array) -> jax.Array:
        return array.reshape(*self._row_shape, -1)

    def carry_parts(self, carry: jax.Array) -> list[jax.Array]:
        return jnp.split(self.ungrouped_rows(carry), self._needs.states, axis=-1)

    def steps(self, array: Any) -> Any:
        if array is None:
            return None
        features = array.shape[len(self._step_shape) :]
        if not self._cuts_outer:
            array = array.reshape(-1, self._sizes.steps, self._cuts, self._sizes.inner, *features).swapaxes(
                1, 2
            )
        return array.reshape(self._count, *self._sizes[1:4], *features)

    def ungrouped_steps(self, array: jax.Array) -> jax.Array:
        if not self._cuts_outer:
            array = array.reshape(-1, self._cuts, *array.shape[2:]).swapaxes(1, 2)
        return array.reshape(*self._step_shape, -1)

    def run_kernel(
        self, inputs: Inputs, operands: list[Any], results: list[Any], backward: bool
    ) -> list[Any]:
        """`None` stands for an operand that is absent, or a result that is not wanted."""
        operands = [*map(self.weights, _four(inputs.params)), *map(self.steps, inputs[2:]), *operands]
        workspace = self._needs.backward_workspace if backward else self._needs.forward_workspace
        results = [*results, jax.ShapeDtypeStruct((self._count, workspace), jnp.uint32)]
        nothing = jnp.zeros((self._count, 0), jnp.float32)
        operands, results = ([nothing if x is None else x for x in arrays] for arrays in (operands, results))
        return _custom_call_p.bind(
            *operands,
            results=tuple((result.shape, np.dtype(result.dtype)) for result in results),
            partitioned=self._partitioned,
            instructions=self._call.instructions,
            sizes=self._sizes,
            reverse=self._call.reverse,
            backward=backward,
        )[:-1]


def _result_types(*operands: Any, results: Sequence[tuple[_Shape, Any]], **_: Any) -> list[Any]:
    like = operands[0]
    return [
        like.update(shape=shape, dtype=dtype, sharding=like.sharding.update(spec=jax.P()))
        for shape, dtype in results
    ]


def _emit(
    context: Any, *operands: Any, results: Any, partitioned: bool, sizes: library.Sizes, **attributes: Any
) -> Any:
    extra = {}
    if partitioned:
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": "1"})
        extra["sdy.sharding_rule"] = mlir.ir.Attribute.parse(
            _sharding_rule(context.avals_in, context.avals_out)
        )
    lower = jax.ffi.ffi_lowering(library.TARGET, extra_attributes=extra)
    return lower(context, *operands, sizes=np.array(sizes, np.int64), **attributes)


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any]) -> str:
    """In Shardy's notation: all arrays share their first axis, and no other."""
    names = itertools.chain(string.ascii_lowercase[9:], (f"z_{number}" for number in itertools.count(1)))
    sizes = {"i": operands[0].shape[0]}

    def axes(aval: Any) -> str:
        own = dict(zip(itertools.islice(names, aval.ndim - 1), aval.shape[1:], strict=True))
        sizes.update(own)
        return f"[{', '.join(['i', *own])}]"

    mapping = "->".join(f"({', '.join(map(axes, avals))})" for avals in (operands, results))
    factors = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return f"#sdy.op_sharding_rule<{mapping} {{{factors}}}, custom>"


_custom_call_p = Primitive("seqjax_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(_result_types)
mlir.register_lowering(_custom_call_p, _emit, platform="cpu")
