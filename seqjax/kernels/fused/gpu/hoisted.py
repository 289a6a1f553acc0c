"""The nodes outside the loop, which XLA computes for all steps and rows at once.

A node's value is `[T, N, width]`. One that is the same for all steps and rows is `[1, 1, width]`.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.kernels.fused.compiler.graph import Node, Ref, View, ancestors
from seqjax.kernels.fused.gpu.operations import IN_XLA, REDUCTIONS, integers, words


class Values:
    """Computes nodes when they are asked for. `leaves` are named by their `op` and `data`."""

    def __init__(
        self,
        leaves: Mapping[tuple[str, int], jax.Array],
        matrices: Mapping[View, jax.Array],
        shape: tuple[int, int],
    ) -> None:
        self._leaves, self.matrices, self.shape = leaves, matrices, shape
        self.known: dict[Node, jax.Array] = {}

    def __getitem__(self, ref: Ref) -> jax.Array:
        for node in ancestors([ref.node], self.known):
            if node not in self.known:
                self.known[node] = self._compute(node)
        return self._read(ref)

    def at_every_step(self, ref: Ref) -> jax.Array:
        return jnp.broadcast_to(self[ref], (*self.shape, ref.size))

    def matrix_gradients(self, nodes: Iterable[Node]) -> dict[View, jax.Array]:
        """Of every matrix, from its "outer" and "scatter" nodes."""
        sums = {view: jnp.zeros_like(matrix) for view, matrix in self.matrices.items()}
        for node in nodes:
            view, (left, right) = node.data, map(self.at_every_step, node.args)
            if node.op == "scatter":
                term = sums[view].at[integers(left[..., 0])].add(right, mode="drop", **_AS_GIVEN)
            else:
                term = sums[view] + _product(view, left, right, (0, 1), (0, 1))
            sums[view] = term
        return sums

    def _read(self, ref: Ref) -> jax.Array:
        part = self.known[ref.node][..., ref.offset : ref.offset + (1 if ref.scalar else ref.size)]
        return jnp.broadcast_to(part, (*part.shape[:2], ref.size))

    def _compute(self, node: Node) -> jax.Array:
        if node.op == "constant":
            return words(np.frombuffer(node.data, np.int32).reshape(1, 1, -1))
        if not node.args:
            return self._leaves[node.op, node.data]
        args = list(map(self._read, node.args))
        shape = np.broadcast_shapes(*(arg.shape[:2] for arg in args))
        x, *_ = args = [jnp.broadcast_to(arg, (*shape, arg.shape[2])) for arg in args]
        match node.op:
            case "concatenate":
                return jnp.concatenate(args, -1)
            case "gather":
                return x[..., np.concatenate([at + stride * np.arange(n) for at, stride, n in node.data])]
            case "matmul":
                return _product(node.data, x, self.matrices[node.data], (2,), (0,))
            case "lookup":
                rows = self.matrices[node.data].at[integers(x[..., 0])]
                return rows.get(mode="fill", fill_value=math.nan, **_AS_GIVEN)
            case name if name in REDUCTIONS:
                inner, count = node.data
                return REDUCTIONS[name][1](x.reshape(*shape, -1, count, inner), 3).reshape(*shape, -1)
        return IN_XLA[node.op](*args)


_AS_GIVEN: dict[str, Any] = {"wrap_negative_indices": False}


def _product(view: View, a: jax.Array, b: jax.Array, *axes: tuple[int, ...]) -> jax.Array:
    a, b = (x.astype(jnp.bfloat16) if view.rounded else x for x in (a, b))
    return jax.lax.dot_general(a, b, (axes, ((), ())), jax.lax.Precision.DEFAULT, np.float32)  # type: ignore[arg-type]
