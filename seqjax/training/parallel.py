"""Data parallelism: parameters are replicated, and each batch is sharded by rows."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from seqjax.training.step import TrainState


class DataParallel:
    """Moves arrays between the host and the devices. With one device it moves nothing.

    A batch that the devices cannot share equally is padded with repeats of its first rows. Random bits depend
    only on an element's place, counted row by row, so the real rows get the dropout that one device gives.

    Attributes:
      rows: the rows of each batch that this process reads.
      shardings: of the training state; `None` on one device.
    """

    def __init__(self, devices: Sequence[Any], batch_size: int) -> None:
        devices = sorted(devices, key=lambda device: device.process_index)
        rows_per_device = -(-batch_size // len(devices))
        mine = np.repeat([device.process_index == jax.process_index() for device in devices], rows_per_device)
        self.rows = np.flatnonzero(mine) % batch_size
        self._batch_size, self._padded_size, self._single_device = batch_size, len(mine), len(devices) == 1
        self._mesh = Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,))
        self._replicated, self._sharded = (
            NamedSharding(self._mesh, spec) for spec in (jax.P(), jax.P("data"))
        )
        every = TrainState(*[self._replicated] * len(TrainState._fields))
        # A CPU's devices share a pool of threads, which the steps that are queued would starve.
        self.waits_for_each_step = not self._single_device and devices[0].platform == "cpu"
        self.shardings = None if self._single_device else every._replace(carry=self._sharded)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """For the steps, which may then ask for the mesh."""
        return contextlib.nullcontext() if self._single_device else jax.set_mesh(self._mesh)

    def shard_rows(self, tree: Any) -> Any:
        """From arrays that hold this process's `rows`, and scalars."""

        def place(x: Any) -> Any:
            if not np.ndim(x):
                return self.replicate(x)
            return jax.make_array_from_process_local_data(self._sharded, x, (self._padded_size, *x.shape[1:]))

        return tree if self._single_device else jax.tree.map(place, tree)

    def replicate(self, tree: Any) -> Any:
        """Gives every device its own copy."""

        def place(x: Any) -> jax.Array:
            return jax.make_array_from_callback(np.shape(x), self._replicated, lambda _: np.array(x))

        return tree if self._single_device else jax.tree.map(place, tree)

    def unreplicate(self, tree: Any) -> Any:
        """The reverse of `replicate`."""
        return tree if self._single_device else jax.tree.map(lambda x: x.addressable_data(0), tree)

    def shard_state(self, state: TrainState) -> TrainState:
        if self._single_device:
            return state
        carry = self.shard_rows(jax.tree.map(lambda x: np.asarray(x)[self.rows], state.carry))
        return self.replicate(state._replace(carry=None))._replace(carry=carry)

    def gather_state(self, state: TrainState) -> TrainState:
        """The state as one device would hold it. All processes must call this together."""
        if self._single_device:
            return state
        state = self.unreplicate(
            state._replace(carry=jax.jit(_same, out_shardings=self._replicated)(state.carry))
        )
        return state._replace(carry=jax.tree.map(lambda x: np.asarray(x)[: self._batch_size], state.carry))


def _same(tree: Any) -> Any:
    return tree
