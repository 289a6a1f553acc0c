"""From a primitive's operands to XLA's custom call, and back.

The kernel takes one axis of groups. On several devices the batch is split into further groups, and XLA may
shard that axis. The attributes that allow this are not a stable interface, and appear only here.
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
from jax.interpreters.mlir import ir, ir_attribute

from seqjax.kernels.fused import library
from seqjax.kernels.fused.call import Call, Inputs

_Shape = tuple[int, ...]


def rule(kernel: Callable[..., list[Any]], fallback: Callable[..., list[Any]]) -> Any:
    def lower(context: Any, *operands: Any, **params: Any) -> Any:
        module = context.module_context
        # An exported function must run where seqjax is not installed.
        if module.lowering_parameters.for_export or not all(aval.size for aval in context.avals_in):
            return mlir.lower_fun(fallback)(context, *operands, **params)
        meshes = (aval.sharding.mesh for aval in context.avals_in)
        mesh = max(meshes, key=lambda mesh: not mesh.empty)
        devices = getattr(module.axis_context, "num_devices", 1) if mesh.empty else mesh.size
        devices //= math.prod(mesh.shape[name] for name in mesh.manual_axes)
        function = functools.partial(kernel, devices=devices, **params)
        if mesh.explicit_axes:
            shardings = [jax.NamedSharding(mesh, aval.sharding.spec) for aval in context.avals_out]
            function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
        return mlir.lower_fun(function)(context, *operands)

    return lower


def forward(*operands: Any, call: Call, used_outputs: tuple[bool, ...], devices: int) -> list[Any]:
    inputs, (*used_states, ys_used, residuals_used) = call.inputs(operands), used_outputs
    groups = _Groups(call, inputs, devices)
    carry, ys, residuals = groups.run_kernel(
        inputs,
        [groups.rows(_concatenate_carry(inputs.carry))],
        [
            groups.carry_type,
            groups.ys_type if ys_used else None,
            groups.residuals_type if residuals_used else None,
        ],
        backward=False,
    )
    return [
        *itertools.compress(groups.split_carry(carry), used_states),
        *([groups.ungrouped_steps(ys)] if ys_used else []),
        *([groups.ungrouped_rows(residuals)] if residuals_used else []),
    ]


def backward(
    *operands: Any,
    call: Call,
    nonzero_tangents: tuple[bool, ...],
    nonzero_cotangents: tuple[bool, ...],
    devices: int,
) -> list[Any]:
    inputs, needs_grad = call.inputs(operands), call.inputs(nonzero_tangents)
    residuals, *cotangents = operands[len(nonzero_tangents) :]
    groups = _Groups(call, inputs, devices)
    states = jax.tree.leaves(inputs.carry)
    d_carry = [
        cotangents.pop(0) if nonzero else jnp.zeros_like(state)
        for nonzero, state in zip(nonzero_cotangents, states, strict=False)
    ]
    weight_types = [
        groups.weights(weight) if any(needs_grad.params) else None
        for weight in _weight_operands(inputs.params)
    ]
    *d_weights, d_carry, d_xs = groups.run_kernel(
        inputs,
        [
            groups.rows(residuals),
            groups.rows(_concatenate_carry(d_carry)),
            groups.steps(cotangents[0] if nonzero_cotangents[-1] else None),
        ],
        [*weight_types, groups.carry_type, groups.steps(inputs.xs) if needs_grad.xs else None],
        backward=True,
    )
    d_params = [
        groups.summed_weights(d) for d, used in zip(d_weights, needs_grad.params, strict=False) if used
    ]
    d_states = itertools.compress(groups.split_carry(d_carry), jax.tree.leaves(needs_grad.carry))
    return [*d_params, *d_states, *([groups.ungrouped_steps(d_xs)] if needs_grad.xs else [])]


def _concatenate_carry(carry: Any) -> jax.Array:
    return jnp.concatenate(jax.tree.leaves(carry), axis=-1)


def _weight_operands(params: Any) -> list[Any]:
    """The kernel's four weights, with `None` for a cell that has no hidden bias."""
    return [*params, None][:4]


class _Groups:
    """Reshapes arrays to and from the kernel's layouts. On one device, none of this moves any data."""

    def __init__(self, call: Call, inputs: Inputs, devices: int) -> None:
        self._call, self._step_shape = call, call.step_shape(inputs)
        self._group_shape = self._step_shape[: call.group_axes]
        self._row_shape = jax.tree.leaves(inputs.carry)[0].shape[:-1]
        sizes = call.sizes(inputs)
        # The leading batch axis is the one that is usually sharded.
        self._shards_outer = sizes.outer > 1
        self._shards = math.gcd(sizes.outer if self._shards_outer else sizes.inner, devices)
        name = "outer" if self._shards_outer else "inner"
        self._sizes = sizes = sizes._replace(**{name: getattr(sizes, name) // self._shards})
        self._buffer_sizes = library.buffer_sizes(call.instructions, sizes)
        self._count, self._partitioned = math.prod(self._group_shape) * self._shards, devices > 1

        rows = (self._count, sizes.outer * sizes.inner)
        self.carry_type = jax.ShapeDtypeStruct((*rows, self._buffer_sizes.states * sizes.hidden), jnp.float32)
        self.residuals_type = jax.ShapeDtypeStruct((*rows, self._buffer_sizes.residuals_per_row), jnp.uint32)
        self.ys_type = jax.ShapeDtypeStruct((self._count, *sizes[1:4], sizes.hidden), jnp.float32)

    def weights(self, weight: Any) -> Any:
        if weight is None:
            return None
        return jnp.repeat(weight.reshape(-1, *weight.shape[len(self._group_shape) :]), self._shards, axis=0)

    def summed_weights(self, gradient: jax.Array) -> jax.Array:
        by_shard = gradient.reshape(*self._group_shape, self._shards, *gradient.shape[1:])
        return by_shard.sum(len(self._group_shape))

    def rows(self, array: jax.Array) -> jax.Array:
        return array.reshape(self._count, -1, array.shape[-1])

    def ungrouped_rows(self, array: jax.Array) -> jax.Array:
        return array.reshape(*self._row_shape, -1)

    def split_carry(self, carry: jax.Array) -> list[jax.Array]:
        return jnp.split(self.ungrouped_rows(carry), self._buffer_sizes.states, axis=-1)

    def steps(self, array: Any) -> Any:
        if array is None:
            return None
        features = array.shape[len(self._step_shape) :]
        if not self._shards_outer:
            array = array.reshape(-1, self._sizes.steps, self._shards, self._sizes.inner, *features)
            array = array.swapaxes(1, 2)
        return array.reshape(self._count, *self._sizes[1:4], *features)

    def ungrouped_steps(self, array: jax.Array) -> jax.Array:
        if not self._shards_outer:
            array = array.reshape(-1, self._shards, *array.shape[2:]).swapaxes(1, 2)
        return array.reshape(*self._step_shape, -1)

    def run_kernel(
        self, inputs: Inputs, operands: list[Any], results: list[Any], backward: bool
    ) -> list[Any]:
        """`None` stands for an operand that is absent, or a result that is unused."""
        operands = [
            *map(self.weights, _weight_operands(inputs.params)),
            *map(self.steps, inputs[2:]),
            *operands,
        ]
        workspace = (
            self._buffer_sizes.backward_workspace if backward else self._buffer_sizes.forward_workspace
        )
        results = [*results, jax.ShapeDtypeStruct((self._count, workspace), jnp.uint32)]
        placeholder = jnp.zeros((self._count, 0), jnp.float32)
        operands, results = (
            [placeholder if x is None else x for x in arrays] for arrays in (operands, results)
        )
        return _custom_call_p.bind(
            *operands,
            results=tuple((result.shape, np.dtype(result.dtype)) for result in results),
            partitioned=self._partitioned,
            instructions=self._call.instructions,
            sizes=self._sizes,
            reverse=self._call.reverse,
            backward=backward,
        )[:-1]


def _abstract_eval(*operands: Any, results: Sequence[tuple[_Shape, Any]], **_: Any) -> list[Any]:
    like = operands[0]
    return [
        like.update(shape=shape, dtype=dtype, sharding=like.sharding.update(spec=jax.P()))
        for shape, dtype in results
    ]


def _lower_custom_call(
    context: Any, *operands: Any, results: Any, partitioned: bool, sizes: library.Sizes, **attributes: Any
) -> Any:
    extra = {}
    if partitioned:
        extra["mhlo.frontend_attributes"] = ir_attribute({"num_batch_dims": "1"})
        extra["sdy.sharding_rule"] = ir.Attribute.parse(_sharding_rule(context.avals_in, context.avals_out))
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
_custom_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_custom_call_p, _lower_custom_call, platform="cpu")
