"""The forward and backward primitives on a GPU: what XLA can do for all steps at once, around one kernel."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.kernels.fused.call import CellCall, Flags
from seqjax.kernels.fused.compiler import weights
from seqjax.kernels.fused.compiler.graph import Node, View
from seqjax.kernels.fused.compiler.program import as_words, from_words
from seqjax.kernels.fused.gpu.hoisted import Values
from seqjax.kernels.fused.gpu.launch import run_loop
from seqjax.kernels.fused.gpu.program import GpuStep, Pass
from seqjax.kernels.interface import merge


class Group:
    """A call without its group axes. Here sequences are `[T, N, width]`, and states `[N, width]`."""

    def __init__(
        self, call: CellCall, program: GpuStep, operands: Sequence[Any], mesh: Any, interpret: Any
    ) -> None:
        self._call, self._program, self._operands = call, program, operands
        self._run_loop = functools.partial(run_loop, mesh=mesh, interpret=interpret)
        self._inputs = inputs = call.inputs(operands)
        self._rows = self._call.row_shape(inputs)
        self._shape = call.step_shape(inputs)[call.time_axis], math.prod(self._rows)
        self._carry, self._sequences = jax.tree.leaves(inputs.carry), jax.tree.leaves(inputs[2:])

    def forward(self, used_outputs: Flags) -> list[Any]:
        call, used = self._call, used_outputs[len(self._carry) : -1]
        forward = self._program.forward(used, saves=used_outputs[-1])
        values = self._values(*self._invariants(forward, self._inputs.params))
        results = self._loop(forward, self._carry, values, call.reverse)
        for (store,), y in zip(forward.roots.outputs, jax.tree.leaves(call.step.outputs), strict=True):
            is_used = used_outputs[len(results)]
            results.append(self._to_caller(values, store, y.shape, y.dtype) if is_used else None)
        if used_outputs[-1]:
            states = [values[node.whole].swapaxes(0, 1).reshape(*self._rows, -1) for node in forward.state]
            results.append(jax.lax.bitcast_convert_type(jnp.concatenate(states, -1), np.uint32))
        return list(itertools.compress(results, used_outputs))

    def backward(self, nonzero_tangents: Flags, nonzero_cotangents: Flags) -> list[Any]:
        residuals, *given = self._operands[len(nonzero_tangents) :]
        params, structure = jax.tree.flatten(self._inputs.params)
        count, chosen = len(self._carry), nonzero_tangents[: len(params)]
        backward = self._program.backward(
            nonzero_cotangents[:count],
            nonzero_cotangents[count:],
            any(chosen),
            nonzero_tangents[len(params) + count :],
        )

        def invariants(*free: Any) -> Any:
            return self._invariants(backward, jax.tree.unflatten(structure, merge(chosen, free, params)))

        (vectors, matrices), pull = jax.vjp(invariants, *itertools.compress(params, chosen))
        absent = [*map(jnp.zeros_like, self._carry), *[None] * len(nonzero_cotangents)]
        cotangents, leaves = merge(nonzero_cotangents, given, absent), self._saved_states(residuals)
        for index, d_y in enumerate(cotangents[count:]):
            if d_y is not None:
                leaves["d_output", index] = self._from_caller(d_y)
        values = self._values(vectors, matrices, leaves)
        results = self._loop(backward, cotangents[:count], values, not self._call.reverse)
        roots, rank = backward.roots, 1 + len(self._rows)
        results += [
            self._to_caller(values, nodes[0], x.shape[rank:], x.dtype) if nodes else None
            for nodes, x in zip(roots.d_inputs, self._sequences, strict=True)
        ]
        d_vectors = [
            sum((values.at_every_step(*node.args).sum((0, 1)) for node in nodes), jnp.zeros_like(vector))
            for nodes, vector in zip(roots.d_vectors, vectors, strict=True)
        ]
        d_params = pull((d_vectors, values.matrix_gradients(itertools.chain(*roots.d_matrices))))
        return [*d_params, *itertools.compress(results, nonzero_tangents[len(params) :])]

    def _invariants(self, which: Pass, params: Any) -> tuple[list[jax.Array], dict[View, jax.Array]]:
        """The graph's vectors and matrices. Rounding is left to the products, or it would reach gradients."""
        sources, vectors = self._program.traced.invariants(params)
        matrices = {}
        for view in which.views:
            flat = weights.read(as_words(sources[view.array]).ravel(), view._replace(rounded=False), 0)
            matrices[view] = flat.reshape(view.rows, view.columns)
        return [as_words(vector).ravel() for vector in vectors], matrices

    def _values(self, vectors: list[jax.Array], matrices: Any, others: Any = ()) -> Values:
        leaves = {("vector", index): vector[None, None] for index, vector in enumerate(vectors)}
        leaves |= {("input", index): self._from_caller(x) for index, x in enumerate(self._sequences)}
        return Values(leaves | dict(others), matrices, self._shape)

    def _loop(self, which: Pass, carry: Sequence[Any], values: Values, reverse: bool) -> list[Any]:
        """The final carry, or its gradient."""
        state = {node: as_words(carry[node.data]).reshape(self._shape[1], -1) for node in which.state}
        final = self._run_loop(which.placement, state, values, reverse)
        found = {node.data: words for node, words in final.items()}
        return [
            from_words(found[index], x.dtype).reshape(x.shape) if index in found else None
            for index, x in enumerate(self._carry)
        ]

    def _saved_states(self, residuals: jax.Array) -> dict[tuple[str, int], jax.Array]:
        steps, rows = self._shape
        ends = itertools.accumulate(steps * (leaf.size // rows) for leaf in self._carry[:-1])
        arrays = jnp.split(jax.lax.bitcast_convert_type(residuals, np.float32), list(ends), -1)
        return {("state", index): x.reshape(rows, steps, -1).swapaxes(0, 1) for index, x in enumerate(arrays)}

    def _from_caller(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(as_words(x), self._call.time_axis, 0).reshape(*self._shape, -1)

    def _to_caller(self, values: Values, store: Node, features: tuple[int, ...], dtype: Any) -> jax.Array:
        x = from_words(values.at_every_step(*store.args), dtype).reshape(
            self._shape[0], *self._rows, *features
        )
        return jnp.moveaxis(x, 0, self._call.time_axis)
