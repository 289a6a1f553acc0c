"""Applying a model to held-out batches on all the devices of a run.

Each device takes whole batches, and runs what one device would. So no figure depends on their number.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from seqjax.cells.base import Params
from seqjax.training.collectives import all_gather, rank

_Batch = TypeVar("_Batch")
# Results are handed on, and exchanged between processes, after this many batches on each device.
_BATCHES_A_ROUND = 8


@dataclasses.dataclass(frozen=True)
class _Scope:
    mesh: Mesh | None = None  # of this process's devices, if it has several
    processes: int = 1
    compiler_options: tuple[tuple[str, Any], ...] = ()

    @property
    def local_devices(self) -> int:
        return self.mesh.size if self.mesh else 1


_scope = contextvars.ContextVar("evaluation", default=_Scope())  # noqa: B039


@contextlib.contextmanager
def on_devices(devices: Sequence[Any], params: Params, options: Mapping[str, Any]) -> Iterator[Params]:
    """Has `map_batches` use `devices` and these compiler options, and yields `params` on the local ones.

    `params` are on one device, or replicated. The processes of `devices` must all make the same calls.
    """
    local = [device for device in devices if device.process_index == jax.process_index()]
    mesh = Mesh(np.array(local), ("batches",), axis_types=(AxisType.Auto,)) if local[1:] else None

    def place(x: jax.Array) -> jax.Array:
        copies = {shard.device: shard.data for shard in x.addressable_shards}
        if mesh is None:
            return x if x.is_fully_addressable else copies[local[0]]
        arrays = [copies[each] if each in copies else jax.device_put(x, each) for each in local]
        return jax.make_array_from_single_device_arrays(x.shape, NamedSharding(mesh, jax.P()), arrays)

    token = _scope.set(_Scope(mesh, len(devices) // len(local), tuple(options.items())))
    try:
        yield jax.tree.map(place, params)
    finally:
        _scope.reset(token)


def device_count() -> int:
    """The batches that `map_batches` runs at once."""
    return _scope.get().local_devices * _scope.get().processes


def map_batches(
    function: Callable[..., Any],
    model: Any,
    params: Params,
    batches: Iterable[_Batch],
    inputs: Callable[[_Batch], tuple[Any, ...]],
) -> Iterator[tuple[_Batch, Any]]:
    """Each batch in order, with `function(model, params, *inputs(batch))` as NumPy arrays.

    `function` is jitted, with `model` and any Python integers among the inputs static. A batch should be
    cheap to list, such as its rows' numbers, since only the process that runs it calls `inputs`.
    """
    scope, batches = _scope.get(), iter(batches)
    while part := list(itertools.islice(batches, device_count() * _BATCHES_A_ROUND)):
        own = part if scope.processes == 1 else part[rank() :: scope.processes]
        results = list(_run(scope, function, model, params, map(inputs, own)))
        shares = [results] if scope.processes == 1 else all_gather(results)
        for index, batch in enumerate(part):
            yield batch, shares[index % scope.processes][index // scope.processes]


def _run(
    scope: _Scope, function: Callable[..., Any], model: Any, params: Params, inputs: Iterable[tuple[Any, ...]]
) -> Iterator[Any]:
    """Neighbours of one shape run together. Devices that are left over repeat one."""
    if scope.mesh is None and not scope.compiler_options:
        yield from (jax.device_get(function(model, params, *each)) for each in inputs)
        return
    for (tree, static, _), alike in itertools.groupby(inputs, _signature):
        program = _program(function, scope.mesh, scope.compiler_options)
        while group := list(itertools.islice(alike, scope.local_devices)):
            leaves = map(jax.tree.leaves, itertools.islice(itertools.cycle(group), scope.local_devices))
            stacked = [
                np.stack(each) if value is None else None
                for value, *each in zip(static, *leaves, strict=True)
            ]
            found = jax.device_get(program(model, tree, static, params, stacked))
            yield from (jax.tree.map(lambda x, i=index: x[i], found) for index in range(len(group)))


def _signature(inputs: tuple[Any, ...]) -> tuple[Any, tuple[int | None, ...], list[tuple[int, ...]]]:
    leaves, tree = jax.tree.flatten(inputs)
    return tree, tuple(x if isinstance(x, int) else None for x in leaves), list(map(np.shape, leaves))


@functools.lru_cache(64)
def _program(function: Callable[..., Any], mesh: Mesh | None, options: tuple[tuple[str, Any], ...]) -> Any:
    def evaluate(model: Any, tree: Any, static: tuple[int | None, ...], params: Params, stacked: Any) -> Any:
        def one(params: Params, stacked: Any) -> Any:
            leaves = [value if x is None else x[0] for value, x in zip(static, stacked, strict=True)]
            return jax.tree.map(lambda x: x[None], function(model, params, *tree.unflatten(leaves)))

        if mesh is None:
            return one(params, stacked)
        specs: Any = {"in_specs": (jax.P(), jax.P("batches")), "out_specs": jax.P("batches")}
        return jax.shard_map(one, mesh=mesh, check_vma=False, **specs)(params, stacked)

    return jax.jit(evaluate, static_argnums=(0, 1, 2), compiler_options=dict(options))
