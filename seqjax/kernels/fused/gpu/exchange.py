"""An all-gather among the kernel's workers: each gives its lanes of an operand, and gets all of them.

The workers of a block write to one buffer in shared memory, and meet at a barrier. Those of a cluster go
through global memory, which in effect is the L2 cache, since Mosaic's interpreter cannot check stores to
another block's shared memory. They use TMA both ways: a cluster barrier does not order ordinary stores.

Even and odd steps use different buffers. So a worker that writes to one again has passed a barrier that all
others reached only after they had read it.
"""

from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from seqjax.kernels.fused.gpu.operations import REDUCTIONS
from seqjax.kernels.fused.gpu.placement import SWIZZLE, WGMMA_LANES, Operand, Placement

# A thread has pairs of adjacent lanes, as arrays in memory do.
TILE = plgpu.Layout.WGMMA_TRANSPOSED
# Every warp has the whole array. A reduction across warps would use scratch memory that all warpgroups share.
_IN_EVERY_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 8), (2,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-3, -2), vector_dim=-1
)


def load(array: Any, layout: Any = TILE) -> jax.Array:
    return plgpu.load(array, layout=layout, optimized=False)  # type: ignore[call-arg]


def from_wgmma(tile: jax.Array) -> jax.Array:
    return plgpu.layout_cast(plgpu.layout_cast(tile, plgpu.Layout.WGMMA), TILE)


def swizzled(shape: tuple[int, ...], dtype: Any, swizzle: int = SWIZZLE) -> Any:
    transforms = plgpu.TilingTransform((8, swizzle // dtype.itemsize)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


class Exchange:
    """A product's operand is `[rows, lanes]` in memory, and a reduction's `[lanes, rows]`."""

    @staticmethod
    def types(placement: Placement, row_blocks: int) -> tuple[Any, Any]:
        """What it needs in global memory, and in shared memory."""

        def shape(operand: Operand, lanes: int) -> tuple[int, int]:
            return (placement.rows, lanes) if operand.op == "matmul" else (lanes, placement.rows)

        def buffer(operand: Operand, leading: tuple[int, ...], lanes: int, swizzle: int = SWIZZLE) -> Any:
            like = (*leading, *shape(operand, lanes)), operand.dtype
            return swizzled(*like, swizzle) if operand.op == "matmul" else plgpu.SMEM(*like)

        operands = [each for exchange in placement.exchanges for each in exchange]
        if placement.scope != "cluster":
            barriers = [plgpu.Barrier(num_arrivals=placement.workers)] if operands else []
            return [], ([buffer(each, (2,), placement.lanes) for each in operands], [], barriers, [])
        in_global = [
            jax.ShapeDtypeStruct((row_blocks, 2, *shape(each, placement.lanes)), each.dtype)
            for each in operands
        ]
        return in_global, (
            [buffer(each, (), placement.lanes) for each in operands],
            [
                buffer(each, (), WGMMA_LANES, min(SWIZZLE, placement.units * each.dtype.itemsize))
                for each in operands
            ],
            [plgpu.ClusterBarrier(collective_axes=("worker",))],
            [plgpu.Barrier(num_arrivals=len(each)) if each else None for each in placement.exchanges],
        )

    def __init__(self, placement: Placement, in_global: Any, in_shared: Any) -> None:
        self._placement, operands = placement, [each for exchange in placement.exchanges for each in exchange]
        self._global, self._gathered, self._own = (
            dict(zip(operands, buffers, strict=False)) for buffers in (in_global, *in_shared[:2])
        )
        self._meeting, self._loaded = in_shared[2:]

    def gather(self, stage: int, shares: Mapping[Operand, jax.Array], turn: Any) -> None:
        if not shares:
            return
        units, is_cluster = self._placement.units, self._placement.scope == "cluster"
        mine = pl.ds(jax.lax.axis_index("worker") * units, units)
        for operand, tile in shares.items():
            target = self._own[operand] if is_cluster else _lanes(operand, self.gathered(operand, turn), mine)
            tile = plgpu.layout_cast(tile, TILE)
            if operand.op == "matmul":
                target.T[...] = tile
            else:
                target[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA)
        plgpu.commit_smem()
        if not is_cluster:
            self._meet()
            return
        whole = {each: self._global[each].at[jax.lax.axis_index("rows"), turn & 1] for each in shares}
        for operand, array in whole.items():
            own = _lanes(operand, self._own[operand], pl.ds(0, units))
            plgpu.copy_smem_to_gmem(own, _lanes(operand, array, mine))
        plgpu.wait_smem_to_gmem(0)
        self._meet()
        for operand, array in whole.items():
            plgpu.copy_gmem_to_smem(array, self._gathered[operand], self._loaded[stage])
        plgpu.barrier_wait(self._loaded[stage])

    def gathered(self, operand: Operand, turn: Any) -> Any:
        buffer = self._gathered[operand]
        return buffer if self._placement.scope == "cluster" else buffer.at[turn & 1]

    def reduce(self, operand: Operand, turn: Any) -> jax.Array:
        """A tile that has the result in every lane."""
        lanes = load(self.gathered(operand, turn), _IN_EVERY_WARP)
        result = REDUCTIONS[operand.op][1](lanes, 0)
        return from_wgmma(jax.lax.broadcast_in_dim(result, (WGMMA_LANES, self._placement.rows), (1,)))

    def _meet(self) -> None:
        plgpu.barrier_arrive(*self._meeting)
        plgpu.barrier_wait(*self._meeting)


def _lanes(operand: Operand, buffer: Any, lanes: Any) -> Any:
    return buffer.at[:, lanes] if operand.op == "matmul" else buffer.at[lanes]
