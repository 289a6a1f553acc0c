"""The Mosaic GPU kernel: a whole loop over time, with its weights in shared memory.

A warpgroup holds its lanes of every tile in registers, as `[64, rows]`. So a product has the weights on the
left, where `wgmma` wants 64 rows, and as few as 8 rows of the batch on the right.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from seqjax.kernels.fused.compiler.graph import Node, Ref
from seqjax.kernels.fused.gpu import operations
from seqjax.kernels.fused.gpu.exchange import TILE, Exchange, from_wgmma, load, swizzled
from seqjax.kernels.fused.gpu.placement import SWIZZLE, WGMMA_LANES, Operand, Placement, operands


class Inputs(NamedTuple):
    """In these arrays each tile has `P = 64 * workers` places, and a worker's lanes start each 64."""

    state: Any  # [N, tiles * P]
    streams: list[Any]  # each [T, N, tiles * P]
    scalars: list[Any]  # each [T, N]: the streams of one element
    vectors: list[Any]  # each [P]
    weights: list[Any]  # each [workers, height, depth]: a stack of blocks, transposed


class Outputs(NamedTuple):
    state: Any
    stores: list[Any]  # each [T, N, tiles * P]


def grouped_streams(placement: Placement) -> tuple[list[list[Node]], list[Node]]:
    """The tiles of each array of `Inputs.streams`, and of `Inputs.scalars`. A node's tiles share an array."""
    groups: dict[Node, list[Node]] = {}
    for tile in placement.tiles("stream"):
        if tile.width > 1:
            groups.setdefault(tile.data.node, []).append(tile)
    scalars = [tile for tile in placement.tiles("stream") if tile.width == 1]
    return [sorted(group, key=lambda tile: tile.data.offset) for group in groups.values()], scalars


@jax.enable_x64(False)
def run(inputs: Inputs, placement: Placement, steps: int, reverse: bool, interpret: Any) -> Outputs:
    batch_size, places = inputs.state.shape[0], placement.workers * WGMMA_LANES
    row_blocks = batch_size // placement.rows
    stores = [
        jax.ShapeDtypeStruct((steps, batch_size, len(tiles) * places), np.float32)
        for tiles in placement.loop.stores.values()
    ]
    results = Outputs(jax.ShapeDtypeStruct(inputs.state.shape, np.float32), stores)
    in_global, in_shared = Exchange.types(placement, row_blocks)
    weights = [swizzled((placement.warpgroups, *each.shape[1:]), each.dtype) for each in inputs.weights]
    copied = [plgpu.Barrier(num_arrivals=len(weights), num_barriers=placement.warpgroups)] if weights else []
    scratch = (weights, copied, in_shared)
    structure: Any = jax.tree.structure((inputs, (results, in_global), scratch))

    def seqjax_loop(*refs: Any) -> None:
        given, (found, in_global), (weights, copied, in_shared) = structure.unflatten(refs)
        exchange = Exchange(placement, in_global, in_shared)
        _Worker(placement, given, found, exchange, weights, bool(interpret)).run(steps, reverse, *copied)

    # The last axis is CUDA's x, the only one that may pass 65,535.
    rows: dict[str, Any] = {"grid": (row_blocks,), "grid_names": ("rows",)}
    workers: dict[str, dict[str, Any]] = {
        "block": {"num_threads": placement.workers, "thread_name": "worker"},
        "cluster": {"cluster": (placement.workers,), "cluster_names": ("worker",)},
        "grid": {"grid": (placement.workers, row_blocks), "grid_names": ("worker", "rows")},
    }
    kernel = plgpu.kernel(
        seqjax_loop,
        out_type=jax.tree.leaves((results, in_global)),
        scratch_types=jax.tree.leaves(scratch),
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        interpret=interpret,
        **rows | workers[placement.scope],
    )
    state, *others = kernel(*jax.tree.leaves(inputs))
    return Outputs(state, others[: len(stores)])


class _Worker:
    def __init__(
        self,
        placement: Placement,
        inputs: Inputs,
        outputs: Outputs,
        exchange: Exchange,
        weights: Sequence[Any],
        is_interpreted: bool,
    ) -> None:
        self._placement, self._inputs, self._outputs = placement, inputs, outputs
        self._exchange, self._weights, self._is_interpreted = exchange, weights, is_interpreted
        self._index, self._shape = jax.lax.axis_index("worker"), (WGMMA_LANES, placement.rows)
        self._warpgroup = self._index if placement.scope == "block" else 0
        self._rows = pl.ds(jax.lax.axis_index("rows") * placement.rows, placement.rows)

    def run(self, steps: int, reverse: bool, copied: Any = None) -> None:
        placement, inputs, updates = self._placement, self._inputs, self._placement.loop.updates
        for source, weights in zip(inputs.weights, self._weights, strict=True):
            plgpu.copy_gmem_to_smem(
                source.at[self._index], weights.at[self._warpgroup], copied.at[self._warpgroup]
            )
        fixed = {tile: self._constant(tile.data) for tile in placement.tiles("constant")}
        for tile, vector in zip(placement.tiles("vector"), inputs.vectors, strict=True):
            fixed[tile] = self._broadcast(vector.at[self._lanes(0)], axis=0)
        groups, scalars = grouped_streams(placement)
        carried = [*updates, *itertools.chain(*groups), *scalars]

        def time(turn: Any) -> Any:
            return steps - 1 - turn if reverse else turn

        def step(turn: Any, tiles: list[jax.Array]) -> list[jax.Array]:
            values = fixed | dict(zip(carried, tiles, strict=True))
            ahead = self._step(values, turn, time(turn), time(jnp.minimum(turn + 1, steps - 1)))
            return [plgpu.layout_cast(values[tile], TILE) for tile in updates.values()] + ahead

        tiles = [self._load(inputs.state, index) for index in range(len(updates))]
        tiles += self._load_streams(time(0))
        if self._weights:
            plgpu.barrier_wait(copied.at[self._warpgroup])
        for index, tile in enumerate(jax.lax.fori_loop(0, steps, step, tiles)[: len(updates)]):
            self._store(self._outputs.state, index, tile)

    def _step(self, values: dict[Node, jax.Array], turn: Any, time: Any, next_time: Any) -> list[jax.Array]:
        """Adds every tile to `values`, and gives the next step's streams."""
        placement, ahead = self._placement, None
        unwritten = {
            (array, index): ref.node
            for array, refs in enumerate(placement.loop.stores.values())
            for index, ref in enumerate(refs)
        }

        def read_and_write() -> list[jax.Array]:
            for array, index in [place for place, tile in unwritten.items() if tile in values]:
                value = values[unwritten.pop((array, index))]
                self._store(self._outputs.stores[array].at[time], index, value)
            return self._load_streams(next_time) if ahead is None else ahead

        for number, (stage, new) in enumerate(zip(placement.stages, placement.exchanges, strict=True)):
            self._exchange.gather(number, {each: self._share(each, values) for each in new}, turn)
            if products := [tile for tile in stage if tile.op == "matmul"]:
                results, ahead = self._multiply(products, turn, read_and_write)
                values.update(zip(products, results, strict=True))
            for tile in stage:
                if tile.op in operations.REDUCTIONS:
                    values[tile] = self._exchange.reduce(operands(tile)[0], turn)
                elif tile not in values:
                    values[tile] = operations.IN_MOSAIC[tile.op](*(values[arg.node] for arg in tile.args))
        return read_and_write()

    def _share(self, operand: Operand, values: dict[Node, jax.Array]) -> jax.Array:
        """This worker's lanes of an operand. Those past a tile's width hold junk, which is replaced."""
        combine, _, neutral = operations.REDUCTIONS.get(operand.op, ("add", None, 0))

        def term(ref: Ref) -> jax.Array:
            if ref.size == self._placement.lanes:
                return values[ref.node]
            lanes = plgpu.broadcasted_iota(np.int32, self._shape, 0, layout=TILE)
            is_real = lanes < ref.size - self._index * self._placement.units
            return jnp.where(is_real, values[ref.node], neutral)

        total = functools.reduce(operations.IN_MOSAIC[combine], map(term, operand.tiles))
        if operand.op == "matmul" and operand.dtype == np.float32:
            return operations.to_tf32(total)
        return total.astype(operand.dtype)

    def _multiply(self, tiles: Sequence[Node], turn: Any, meanwhile: Callable[[], Any]) -> Any:
        """The products, and the result of `meanwhile`, which runs while the tensor cores do."""
        placement = self._placement

        def add_terms(totals: Any, stack: tuple[Any, int], weights: Any, chunk: Any) -> None:
            size = SWIZZLE // stack[0].itemsize
            depths = pl.ds(chunk * size, size)
            for tile, total in zip(tiles, totals, strict=True):
                for operand, block in zip(operands(tile), tile.data, strict=True):
                    if placement.stack_of(block) == stack:
                        lanes = pl.ds(placement.stacks[stack].index(block) * placement.units, WGMMA_LANES)
                        left = weights.at[self._warpgroup, lanes, depths]
                        right = self._exchange.gathered(operand, turn).at[:, depths]
                        plgpu.wgmma(total, left, right.T)

        def multiply(*totals: Any) -> Any:
            # Unrolled, every `wgmma` would have a constant descriptor, and the compiler a register for each.
            for stack, weights in zip(placement.stacks, self._weights, strict=True):
                chunks = stack[1] * stack[0].itemsize // SWIZZLE
                pl.loop(0, chunks)(functools.partial(add_terms, totals, stack, weights))
            other = meanwhile()
            if self._is_interpreted:  # Its race detector does not see what `wgmma` reads.
                for operand in dict.fromkeys(each for tile in tiles for each in operands(tile)):
                    load(self._exchange.gathered(operand, turn))
                for weights in self._weights:
                    load(weights.at[self._warpgroup])
            return [from_wgmma(total[...]) for total in totals], other

        return pl.run_scoped(multiply, *(plgpu.ACC(self._shape, np.dtype(np.float32)) for _ in tiles))

    def _lanes(self, tile: int) -> Any:
        return pl.ds((tile * self._placement.workers + self._index) * WGMMA_LANES, WGMMA_LANES)

    def _load(self, array: Any, tile: int) -> jax.Array:
        return load(array.at[self._rows, self._lanes(tile)].T)

    def _store(self, array: Any, tile: int, value: jax.Array) -> None:
        array.at[self._rows, self._lanes(tile)].T[...] = plgpu.layout_cast(value, TILE)

    def _load_streams(self, time: Any) -> list[jax.Array]:
        groups = zip(self._inputs.streams, grouped_streams(self._placement)[0], strict=True)
        wide = [self._load(array.at[time], index) for array, group in groups for index in range(len(group))]
        return wide + [self._broadcast(array.at[time, self._rows], axis=1) for array in self._inputs.scalars]

    def _broadcast(self, array: Any, axis: int) -> jax.Array:
        """A tile that changes only along `axis`."""
        line = load(array, TILE.reduce(1 - axis))
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(line, self._shape, (axis,)), TILE)

    def _constant(self, data: bytes) -> jax.Array:
        return operations.words(jnp.full(self._shape, int(np.frombuffer(data, np.int32)[0]), np.int32))
