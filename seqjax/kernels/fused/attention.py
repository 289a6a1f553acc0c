"""The fused kernel's attention. It shares the recurrence's primitives, and so their transformations."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.kernels.fused import library
from seqjax.kernels.fused.call import Call, Flags, Inputs, Outputs, automatic_devices
from seqjax.kernels.fused.lowering import custom_call_p
from seqjax.kernels.fused.primitives import apply


def attend(definition: Callable[..., jax.Array], heads: int, *arrays: jax.Array) -> jax.Array:
    """`definition(q, k, v, reach, heads)`."""
    q, k, v, reach = arrays
    inputs = Inputs(None, None, (q, k, v, reach[..., None].astype(jnp.int32)), None, None, None)
    call = AttentionCall(
        definition, heads, q.shape[-1], structure=jax.tree.structure(inputs), time_axis=q.ndim - 2
    )
    return apply(call, inputs).ys


@dataclasses.dataclass(frozen=True)
class AttentionCall(Call):
    definition: Callable[..., jax.Array]
    heads: int
    features: int

    @property
    def platform(self) -> str:
        return "cpu"

    @property
    def outputs(self) -> Any:
        return jax.ShapeDtypeStruct((self.features,), np.float32)

    def by_scan(self, inputs: Inputs) -> Outputs:
        q, k, v, reach = inputs.xs
        with jax.default_matmul_precision("highest"):
            return Outputs(None, self.definition(q, k, v, reach[..., 0], self.heads))

    def saved_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """It saves nothing."""
        return (*self.row_shape(inputs), 1)

    def forward(self, *operands: Any, used_outputs: Flags, mesh: Any) -> list[Any]:
        nothing = jnp.zeros(self.saved_shape(self.inputs(operands)), jnp.uint32)
        return list(itertools.compress([*self._run(operands, operands[:1], mesh), nothing], used_outputs))

    def backward(
        self, *operands: Any, nonzero_tangents: Flags, nonzero_cotangents: Flags, mesh: Any
    ) -> list[Any]:
        *inputs, _, d_ys = operands
        return list(itertools.compress(self._run((*inputs, d_ys), inputs[:3], mesh), nonzero_tangents))

    def _run(self, operands: Any, like: Any, mesh: Any) -> list[jax.Array]:
        """Each row is a group."""
        rows, steps = math.prod(operands[0].shape[:-2]), operands[0].shape[-2]
        window, gradients = operands[1].shape[-2] - steps, len(like) > 1
        results = custom_call_p.bind(
            *(x.reshape(rows, *x.shape[-2:]) for x in operands),
            target=library.ATTENTION_TARGET,
            results=tuple(((rows, *x.shape[-2:]), x.dtype) for x in like),
            partitioned=automatic_devices(mesh) > 1,
            instructions=library.instruction_set(),
            sizes=(steps, window, self.heads, self.features // self.heads, gradients),
        )
        return [result.reshape(x.shape) for result, x in zip(results, like, strict=True)]
