"""A call of the kernel: its arrays, and everything about it that is fixed when it is traced."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell
from seqjax.cells.inputs import leading_shape
from seqjax.kernels.chunks import in_chunks
from seqjax.kernels.fused.compiler.program import CompiledStep
from seqjax.kernels.interface import Options, Run, Steps

Flags = tuple[bool, ...]


class Inputs(NamedTuple):
    """Every array starts with the call's group axes."""

    params: Any
    carry: Any
    xs: Any
    noise: Any
    mask: Any
    resets: Any


class Outputs(NamedTuple):
    carry: Any
    ys: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(abc.ABC):
    structure: Any  # of the inputs
    # Counted after the group axes. The batch axes are those before it, and those between it and the features.
    time_axis: int
    # Leading axes along which the parameters vary too.
    group_axes: int = 0

    def inputs(self, leaves: Any) -> Inputs:
        return jax.tree.unflatten(self.structure, leaves[: self.structure.num_leaves])

    def over_groups(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return functools.reduce(lambda function, _: jax.vmap(function), range(self.group_axes), function)

    def step_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """The shape of a mask."""
        return leading_shape(inputs.xs)

    def row_shape(self, inputs: Inputs) -> tuple[int, ...]:
        shape, axis = self.step_shape(inputs), self.group_axes + self.time_axis
        return shape[:axis] + shape[axis + 1 :]

    @property
    @abc.abstractmethod
    def platform(self) -> str:
        """Where it lowers to the kernel, and not to the scan."""

    @property
    @abc.abstractmethod
    def outputs(self) -> Any:
        """The types of one row's outputs at one step."""

    @abc.abstractmethod
    def by_scan(self, inputs: Inputs) -> Outputs:
        """Its definition, in plain JAX."""

    @abc.abstractmethod
    def saved_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """What the forward pass saves is opaque, but each row's is its own, so rows can be regrouped."""

    @abc.abstractmethod
    def forward(self, *operands: Any, used_outputs: Flags, mesh: Any) -> list[Any]:
        """The primitive of that name. XLA may shard its arrays along the automatic axes of `mesh`."""

    @abc.abstractmethod
    def backward(
        self, *operands: Any, nonzero_tangents: Flags, nonzero_cotangents: Flags, mesh: Any
    ) -> list[Any]:
        """Likewise."""


@dataclasses.dataclass(frozen=True)
class CellCall(Call):
    cell: Cell
    step: CompiledStep = dataclasses.field(repr=False)
    fallback: Run
    reverse: bool
    chunk_size: int | None

    @property
    def outputs(self) -> Any:
        return self.step.outputs

    def by_scan(self, inputs: Inputs) -> Outputs:
        def run(inputs: Inputs) -> Outputs:
            xs, noise, mask, resets = jax.tree.map(lambda x: jnp.moveaxis(x, self.time_axis, 0), inputs[2:])
            scan = functools.partial(self.fallback, self.cell, inputs.params)
            options = Options(self.fallback, self.reverse, self.chunk_size)
            carry, (ys, _) = in_chunks(scan, inputs.carry, Steps(xs, mask, resets, noise=noise), options)
            return Outputs(carry, jax.tree.map(lambda y: jnp.moveaxis(y, 0, self.time_axis), ys))

        return self.over_groups(run)(inputs)


def automatic_devices(mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)
