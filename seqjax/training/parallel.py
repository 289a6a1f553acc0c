"""Data parallelism: each batch is sharded by rows, and the model is replicated or, with FSDP, sharded."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from seqjax.cells.base import Params
from seqjax.memory import tree_bytes
from seqjax.training import splits
from seqjax.training.config import TrainingConfig
from seqjax.training.fsdp import Shards
from seqjax.training.objective import Padded
from seqjax.training.step import Layout, Sums, TrainState


class DataParallel(Layout):
    """Moves arrays between the host and the devices.

    A batch that the devices cannot share equally is padded with repeats of its first rows. Random bits depend
    only on an element's place, counted row by row, so the real rows get the dropout that one device gives.

    Attributes:
      devices: those of all processes.
    """

    def __init__(self, devices: Sequence[Any], config: TrainingConfig, abstract: TrainState) -> None:
        self.devices = devices = sorted(devices, key=lambda device: device.process_index)
        self._is_mine = [device.process_index == jax.process_index() for device in devices]
        self._abstract, self._batch_size, self._single_device = abstract, config.batch_size, len(devices) == 1
        self._mesh = Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,))
        self._replicated, self._sharded = (
            NamedSharding(self._mesh, spec) for spec in (jax.P(), jax.P("data"))
        )
        # A CPU's devices share a pool of threads, which the steps that are queued would starve.
        self.waits_for_each_step = not self._single_device and devices[0].platform == "cpu"
        self._shards = Shards(self._mesh) if config.fsdp and not self._single_device else None
        self._gather = jax.jit(
            lambda params: Shards.trimmed(params, abstract.params), out_shardings=self._replicated
        )
        if not self._single_device:
            shardings = jax.tree.map(lambda _: self._replicated, abstract)
            if self._shards:
                shardings = shardings._replace(**self._shards.shardings(_model(abstract)))
            self.shardings = shardings._replace(carry=jax.tree.map(lambda _: self._sharded, abstract.carry))
            self.sum_shardings = self._replicated, shardings.params

    def padded(self, state: TrainState, sums: Sums | None) -> tuple[TrainState, Any]:
        if not self._shards:
            return state, sums
        return state._replace(**self._shards.padded(_model(state))), self._shards.padded(sums)

    def trimmed(self, state: TrainState, sums: Sums | None) -> tuple[TrainState, Any]:
        model = Shards.trimmed(_model(state), _model(self._abstract))
        return state._replace(**model), sums and (sums[0], Shards.trimmed(sums[1], self._abstract.params))

    def gathered(self, params: Params) -> Params:
        return self._shards.gathered(params) if self._shards else params

    def bytes_on_each_device(self) -> int:
        """Of the state, and of the gradients."""
        state, params = tree_bytes(self._abstract), tree_bytes(self._abstract.params)
        return state // len(self.devices) + params if self._shards else state + params

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """For the steps, which may then ask for the mesh."""
        return contextlib.nullcontext() if self._single_device else jax.set_mesh(self._mesh)

    def shard_batch(self, batch: Any) -> Padded:
        count = splits.count_rows(batch)
        return Padded(self._shard_rows(batch, count), count)

    def _shard_rows(self, split: Any, count: int) -> Any:
        """This process reads only its own of the `count` rows."""
        mine = np.repeat(self._is_mine, -(-count // len(self.devices)))

        def place(x: Any) -> Any:
            if not np.ndim(x):
                return self.replicate(x)
            return jax.make_array_from_process_local_data(self._sharded, x, (len(mine), *x.shape[1:]))

        own = splits.take(split, np.flatnonzero(mine) % count)
        return own if self._single_device else jax.tree.map(place, own)

    def replicate(self, tree: Any) -> Any:
        """Gives every device its own copy."""
        return jax.tree.map(lambda x: self._place(x, self._replicated), tree)

    def shard_state(self, state: TrainState) -> TrainState:
        """From arrays on the host. No device gets more than its share."""
        if self.shardings is None:
            return self.replicate(state)
        carry = self._shard_rows(state.carry, self._batch_size)
        rest = jax.tree.map(self._shard, state._replace(carry=None), self.shardings._replace(carry=None))
        return rest._replace(carry=carry)

    def gather_state(self, state: TrainState) -> TrainState:
        """The reverse of `shard_state`, an array at a time. All processes must call this together."""
        return Shards.trimmed(self.to_host(state), self._abstract)

    def to_host(self, tree: Any) -> Any:
        def fetch(x: jax.Array) -> np.ndarray:
            is_here = x.is_fully_addressable or x.is_fully_replicated
            return np.asarray(x) if is_here else multihost_utils.process_allgather(x, tiled=True)

        return jax.tree.map(fetch, tree)

    def whole_params(self, state: TrainState) -> Params:
        """Replicated. All processes must call this together."""
        return self._gather(state.params) if self._shards else state.params

    def _shard(self, x: Any, sharding: Any) -> jax.Array:
        return self._place(self._shards.padded(np.asarray(x)) if self._shards else x, sharding)

    def _place(self, x: Any, sharding: NamedSharding) -> jax.Array:
        """A copy, since steps donate their state, and a CPU's device would share the host's array."""
        if self._single_device:
            return jax.device_put(np.array(x))
        whole = np.asarray(x)
        return jax.make_array_from_callback(whole.shape, sharding, lambda index: np.array(whole[index]))


def _model(state: TrainState) -> dict[str, Any]:
    return {name: getattr(state, name) for name in ("params", "optimizer", "raw_params")}
