"""Fully sharded data parallelism (FSDP, ZeRO-3): each device keeps a slice of every array of the model."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding


@dataclasses.dataclass(frozen=True)
class Shards:
    """Splits each array of a tree along one axis. One too small to split is replicated.

    JAX keeps only equal shards between steps, so that axis ends in zeros up to a multiple of the devices.
    A step works on the arrays without them, which XLA shards in the same way.

    `like` is the tree of unpadded shapes.
    """

    mesh: Mesh

    def shardings(self, like: Any) -> Any:
        return jax.tree.map(lambda x: self._sharding(x.shape), like)

    def padded(self, tree: Any) -> Any:
        """Of NumPy's arrays or JAX's."""

        def pad(x: Any) -> Any:
            if (axis := self._axis(x.shape)) is None or not (extra := -x.shape[axis] % self.mesh.size):
                return x
            widths = [(0, extra * (each == axis)) for each in range(x.ndim)]
            return (np.pad if isinstance(x, np.ndarray) else jax.numpy.pad)(x, widths)

        return jax.tree.map(pad, tree)

    @staticmethod
    def trimmed(tree: Any, like: Any) -> Any:
        return jax.tree.map(
            lambda x, own: x if x.shape == own.shape else x[tuple(map(slice, own.shape))], tree, like
        )

    def gathered(self, tree: Any) -> Any:
        """Inside a step: an all-gather, whose transpose leaves each device its slice of the gradient.

        Left to itself, XLA might move the batch or communicate at every time step.
        """
        sharded = jax.lax.with_sharding_constraint(tree, self.shardings(tree))
        return jax.lax.with_sharding_constraint(sharded, NamedSharding(self.mesh, jax.P()))

    def _sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        axis = self._axis(shape)
        return NamedSharding(self.mesh, jax.P() if axis is None else jax.P(*[None] * axis, "data"))

    def _axis(self, shape: tuple[int, ...]) -> int | None:
        """The one that needs the least padding."""
        devices = self.mesh.size
        axes = [axis for axis, size in enumerate(shape) if size >= devices and 0 not in shape]
        return min(axes, key=lambda axis: -shape[axis] % devices / shape[axis], default=None)
