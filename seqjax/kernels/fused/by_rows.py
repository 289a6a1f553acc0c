"""The C++ kernels that take each row by itself: attention, and the chunkwise form of a matrix state.

They share the recurrence's primitives, and so their transformations.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.kernels.fused import library
from seqjax.kernels.fused.call import Call, Flags, Inputs, Outputs, automatic_devices
from seqjax.kernels.fused.lowering import custom_call_p
from seqjax.kernels.fused.primitives import apply
from seqjax.kernels.interface import merge


def run(
    name: str,
    sizes: Sequence[int],
    definition: Callable[..., Any],
    features: int,
    carry: Any,
    xs: Any,
    *flags: Any,
) -> Outputs:
    """`definition(carry, xs, *flags)`, which gives a carry and outputs `[..., T, features]`.

    The first array of `xs` is `[..., T, D]`, and `flags` are a mask and resets.
    `sizes` are as in csrc/problem.h.
    """
    inputs = Inputs(None, carry, xs, None, *flags)
    structure, time_axis = jax.tree.structure(inputs), jax.tree.leaves(xs)[0].ndim - 2
    return apply(
        _RowCall(name, tuple(sizes), definition, features, structure=structure, time_axis=time_axis), inputs
    )


@dataclasses.dataclass(frozen=True)
class _RowCall(Call):
    name: str
    sizes: tuple[int, ...]
    definition: Callable[..., Any]
    features: int

    @property
    def platform(self) -> str:
        return "cpu"

    @property
    def outputs(self) -> Any:
        return jax.ShapeDtypeStruct((self.features,), np.float32)

    def by_scan(self, inputs: Inputs) -> Outputs:
        def run(inputs: Inputs) -> Outputs:
            return Outputs(*self.definition(inputs.carry, inputs.xs, inputs.mask, inputs.resets))

        with jax.default_matmul_precision("highest"):
            return self.over_groups(run)(inputs)

    def saved_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """It saves nothing."""
        return (*self.row_shape(inputs), 1)

    def forward(self, *operands: Any, used_outputs: Flags, mesh: Any) -> list[Any]:
        inputs = self.inputs(operands)
        results = self._run(inputs, operands, self._results(inputs), False, mesh)
        nothing = jnp.zeros(self.saved_shape(inputs), jnp.uint32)
        return list(itertools.compress([*results, nothing], used_outputs))

    def backward(
        self, *operands: Any, nonzero_tangents: Flags, nonzero_cotangents: Flags, mesh: Any
    ) -> list[Any]:
        inputs, leaves = self.inputs(operands), operands[: len(nonzero_tangents)]
        zeros = [jnp.zeros(x.shape, x.dtype) for x in self._results(inputs)]
        cotangents = merge(nonzero_cotangents, operands[len(leaves) + 1 :], zeros)
        # The floats come first.
        gradients = self._run(
            inputs, [*leaves, *cotangents], [x for x in leaves if x.dtype == np.float32], True, mesh
        )
        return list(itertools.compress(gradients, nonzero_tangents))

    def _results(self, inputs: Inputs) -> list[Any]:
        ys = jax.ShapeDtypeStruct((*self.step_shape(inputs), self.features), np.float32)
        return [*jax.tree.leaves(inputs.carry), ys]

    def _run(self, inputs: Inputs, operands: Any, like: Any, gradients: bool, mesh: Any) -> list[jax.Array]:
        rows = math.prod(self.row_shape(inputs))
        results = custom_call_p.bind(
            *(x.reshape(rows, -1) for x in operands),
            target=f"seqjax_{self.name}",
            results=tuple(((rows, x.size // rows), x.dtype) for x in like),
            partitioned=automatic_devices(mesh) > 1,
            instructions=library.instruction_set(),
            sizes=(*self.sizes, gradients),
        )
        return [result.reshape(x.shape) for result, x in zip(results, like, strict=True)]
