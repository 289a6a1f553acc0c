"""From a primitive's operands to XLA's custom call, and back.

The kernel takes one axis of groups. On several devices the batch is split into further groups, and XLA may
shard that axis. The attributes that allow this are not a stable interface, and appear only here.
"""

import dataclasses
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.interpreters.mlir import ir, ir_attribute

from seqjax.kernels.fused import library
from seqjax.kernels.fused.call import CellCall, Flags, Inputs, automatic_devices
from seqjax.kernels.fused.compiler.encoding import RECORD, Buffer, Program
from seqjax.kernels.fused.compiler.program import as_words, from_words
from seqjax.kernels.interface import merge

_Shape = tuple[int, ...]
_SHARED = ("vectors", "matrix", "d_vectors", "d_matrix")
_FLAGS = ("mask", "resets")
_SEQUENCES = ("input", "output", "d_input", "d_output", *_FLAGS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuCall(CellCall):
    instructions: str

    @property
    def platform(self) -> str:
        return "cpu"

    def sizes(self, inputs: Inputs) -> library.Sizes:
        shape = self.step_shape(inputs)[self.group_axes :]
        steps = shape[self.time_axis]
        chunk = self.chunk_size if self.chunk_size and self.chunk_size < steps else 0
        floats = math.ceil(steps / chunk) * self.step.state_width if chunk else steps * self.step.record_width
        return library.Sizes(
            outer=math.prod(shape[: self.time_axis]),
            steps=steps,
            inner=math.prod(shape[self.time_axis + 1 :]),
            reverse=self.reverse,
            chunk=chunk,
            # The kernel may read one vector further. An odd number of cache lines avoids cache set conflicts.
            residuals=math.ceil(floats / 16 + 1) * 16 | 16,
        )

    def saved_shape(self, inputs: Inputs) -> tuple[int, ...]:
        return (*self.row_shape(inputs), self.sizes(inputs).residuals)

    def forward(self, *operands: Any, used_outputs: Flags, mesh: Any) -> list[Any]:
        return _forward(operands, self, used_outputs, automatic_devices(mesh))

    def backward(
        self, *operands: Any, nonzero_tangents: Flags, nonzero_cotangents: Flags, mesh: Any
    ) -> list[Any]:
        return _backward(operands, self, nonzero_tangents, nonzero_cotangents, automatic_devices(mesh))


def _forward(operands: Sequence[Any], call: CpuCall, used_outputs: Flags, devices: int) -> list[Any]:
    inputs = call.inputs(operands)
    groups, carry = _Groups(call, inputs, devices), jax.tree.leaves(inputs.carry)
    program = call.step.forward(
        _flags(inputs), used_outputs[len(carry) : -1], used_outputs[-1], groups.has_chunks
    )
    results = groups.run_kernel(
        program, _from_params(call, inputs, inputs.params) | _numbered("state", carry)
    )
    ys = [
        jax.ShapeDtypeStruct((*call.step_shape(inputs), *y.shape), y.dtype)
        for y in jax.tree.leaves(call.step.outputs)
    ]
    residuals = jax.ShapeDtypeStruct(call.saved_shape(inputs), jnp.uint32)
    types = _numbered("next", carry) | _numbered("output", ys) | {RECORD: residuals}
    return [_like(types[name], results[name]) for name in itertools.compress(types, used_outputs)]


def _backward(
    operands: Sequence[Any], call: CpuCall, nonzero_tangents: Flags, nonzero_cotangents: Flags, devices: int
) -> list[Any]:
    inputs, needs_grad = call.inputs(operands), call.inputs(nonzero_tangents)
    groups, carry = _Groups(call, inputs, devices), jax.tree.leaves(inputs.carry)
    residuals, *cotangents = operands[len(nonzero_tangents) :]
    zeros = _numbered("state", [jnp.zeros(leaf.shape, jnp.float32) for leaf in carry])
    names = [*zeros, *_numbered("d_output", jax.tree.leaves(call.step.outputs))]
    given = dict(zip(itertools.compress(names, nonzero_cotangents), cotangents, strict=True))
    weights, structure = jax.tree.flatten(inputs.params)
    chosen = nonzero_tangents[: len(weights)]
    program = call.step.backward(
        _flags(inputs),
        nonzero_cotangents[: len(carry)],
        nonzero_cotangents[len(carry) :],
        any(chosen),
        jax.tree.leaves((needs_grad.xs, needs_grad.noise)),
        groups.has_chunks,
    )
    arrays, pull = jax.vjp(
        lambda *free: _from_params(call, inputs, jax.tree.unflatten(structure, merge(chosen, free, weights))),
        *itertools.compress(weights, chosen),
    )
    results = groups.run_kernel(program, arrays | zeros | given | {RECORD: residuals})

    def gradient(name: Buffer) -> jax.Array:
        if (found := results.get((f"d_{name[0]}", name[1]))) is None:
            return jnp.zeros_like(arrays[name])
        return _like(arrays[name], found)

    types = _numbered("next", carry) | _numbered("d_input", jax.tree.leaves((inputs.xs, inputs.noise)))
    wanted = itertools.compress(types, nonzero_tangents[len(weights) :])
    return [*pull({name: gradient(name) for name in arrays}), *(_like(types[n], results[n]) for n in wanted)]


def _from_params(call: CellCall, inputs: Inputs, params: Any) -> dict[Buffer, jax.Array]:
    def arrays(params: Any) -> dict[Buffer, jax.Array]:
        rows = call.row_shape(inputs)[call.group_axes :]
        initial = [] if inputs.resets is None else jax.tree.leaves(call.cell.initial_carry(params, rows))
        return call.step.invariants(params) | _numbered("initial", list(map(as_words, initial)))

    # The second array gives the map its size, even if there are no parameters.
    return call.over_groups(lambda pair: arrays(pair[0]))((params, jax.tree.leaves(inputs.carry)[0]))


def _flags(inputs: Inputs) -> list[str]:
    return [name for name in ("mask", "resets") if getattr(inputs, name) is not None]


def _numbered(name: str, arrays: Sequence[Any]) -> dict[Buffer, Any]:
    return {(name, index): array for index, array in enumerate(arrays)}


def _like(like: Any, words: jax.Array) -> jax.Array:
    return (words if words.dtype == like.dtype else from_words(words, like.dtype)).reshape(like.shape)


class _Groups:
    """Reshapes arrays to and from the kernel's layouts. On one device, none of this moves any data."""

    def __init__(self, call: CpuCall, inputs: Inputs, devices: int) -> None:
        self._call, self._inputs, sizes = call, inputs, call.sizes(inputs)
        # The leading batch axis is the one that is usually sharded.
        self._shards_outer = sizes.outer > 1
        self._shards = math.gcd(sizes.outer if self._shards_outer else sizes.inner, devices)
        name = "outer" if self._shards_outer else "inner"
        self._sizes = sizes._replace(**{name: getattr(sizes, name) // self._shards})
        self._count = math.prod(call.step_shape(inputs)[: call.group_axes]) * self._shards
        self._partitioned, self.has_chunks = devices > 1, bool(sizes.chunk)

    def run_kernel(self, program: Program, arrays: dict[Buffer, jax.Array]) -> dict[Buffer, jax.Array]:
        inputs, instructions = self._inputs, self._call.instructions
        arrays = arrays | _numbered("input", jax.tree.leaves((inputs.xs, inputs.noise)))
        arrays |= {("mask", 0): inputs.mask, ("resets", 0): inputs.resets}
        results = [
            (self._shape(*each), np.dtype(np.uint32 if each[0] == RECORD else np.float32))
            for each in program.results.items()
        ]
        workspace = (self._count, library.workspace(instructions, self._sizes, program.words))
        *found, _ = custom_call_p.bind(
            *(self._grouped(name, width, arrays[name]) for name, width in program.operands.items()),
            target=library.TARGET,
            results=(*results, (workspace, np.dtype(np.uint32))),
            partitioned=self._partitioned,
            instructions=instructions,
            sizes=self._sizes,
            program=program.words,
        )
        return {name: self._ungrouped(name, each) for name, each in zip(program.results, found, strict=True)}

    def _shape(self, name: Buffer, width: int) -> _Shape:
        sizes = self._sizes
        if name[0] in _SHARED:
            return self._count, width
        if name[0] in _SEQUENCES:
            return self._count, *sizes[:3], *([] if name[0] in _FLAGS else [width])
        return self._count, sizes.outer * sizes.inner, sizes.residuals if name == RECORD else width

    def _grouped(self, name: Buffer, width: int, array: jax.Array) -> jax.Array:
        array = array if name == RECORD or name[0] in _FLAGS else as_words(array)
        if name[0] in _SHARED:
            return jnp.repeat(array.reshape(-1, width), self._shards, axis=0)
        if name[0] in _SEQUENCES and not self._shards_outer:
            array = array.reshape(-1, self._sizes.steps, self._shards, self._sizes.inner, width).swapaxes(
                1, 2
            )
        return array.reshape(self._shape(name, width))

    def _ungrouped(self, name: Buffer, array: jax.Array) -> jax.Array:
        """Its elements in the caller's order."""
        by_shard = array.reshape(-1, self._shards, *array.shape[1:])
        if name[0] in _SHARED:
            return by_shard.sum(1)
        return by_shard[:, :, 0].swapaxes(1, 2) if name[0] in _SEQUENCES and not self._shards_outer else array


def _abstract_eval(*operands: Any, results: Sequence[tuple[_Shape, Any]], **_: Any) -> list[Any]:
    return [jax.typeof(jax.ShapeDtypeStruct(*result)) for result in results]


def _lower_custom_call(
    context: Any,
    *operands: Any,
    target: str,
    results: Any,
    partitioned: bool,
    instructions: str,
    **numbers: Any,
) -> Any:
    extra = {}
    if partitioned:
        extra["mhlo.frontend_attributes"] = ir_attribute({"num_batch_dims": "1"})
        extra["sdy.sharding_rule"] = ir.Attribute.parse(_sharding_rule(context.avals_in, context.avals_out))
    lower = jax.ffi.ffi_lowering(target, extra_attributes=extra)
    attributes = {name: np.array(each, np.int64) for name, each in numbers.items()}
    return lower(context, *operands, instructions=instructions, **attributes)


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


custom_call_p = Primitive("seqjax_custom_call")
custom_call_p.multiple_results = True
custom_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(custom_call_p, _lower_custom_call, platform="cpu")
