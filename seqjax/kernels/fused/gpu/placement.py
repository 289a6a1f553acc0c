"""How a loop's lanes are shared out on a Hopper GPU, and what that takes of shared memory and registers."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from seqjax.kernels.fused.compiler.graph import Node, Ref, Unsupported
from seqjax.kernels.fused.gpu.operations import REDUCTIONS
from seqjax.kernels.fused.gpu.tiles import Block, Loop, Recurrence

# The height of a `wgmma`, and the width in bytes of its operands' swizzled tiles.
WGMMA_LANES, SWIZZLE = 64, 128
_SHARED_MEMORY = 227 * 1024
_REGISTERS = 255
_MULTIPROCESSORS = 132
_MAX_WARPGROUPS, _MAX_CLUSTER = 4, 8
# For addresses, barriers, and the temporaries of functions such as `tanh`.
_RESERVED_REGISTERS = 56


class Operand(NamedTuple):
    """What the warpgroups gather from one another: a product's tile, or a reduction's tiles combined."""

    op: str
    tiles: tuple[Ref, ...]
    dtype: Any


def operands(tile: Node) -> list[Operand]:
    if tile.op == "matmul":
        return [Operand("matmul", (arg,), block_type(tile.data[0])) for arg in tile.args]
    return [Operand(tile.op, tile.args, np.dtype(np.float32))] if tile.op in REDUCTIONS else []


def block_type(block: Block) -> Any:
    return np.dtype(jnp.bfloat16 if block.view.rounded else np.float32)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each of `workers` warpgroups has `units` lanes of every tile, for `rows` rows of the batch."""

    loop: Loop = dataclasses.field(repr=False)
    # What the workers make up. Those of a grid never meet.
    scope: Literal["block", "cluster", "grid"]
    workers: int
    # With 32, half of each `wgmma` is wasted, and twice as many blocks share the weights.
    units: int
    rows: int = 8

    @property
    def lanes(self) -> int:
        return self.workers * self.units

    @property
    def warpgroups(self) -> int:
        """In one block."""
        return self.workers if self.scope == "block" else 1

    @functools.cached_property
    def stages(self) -> list[list[Node]]:
        """The tiles in order. Every stage but the first starts with one exchange, of all its operands."""
        depths: dict[Node, int] = {}
        stages = collections.defaultdict(list)
        for tile in self.loop.order:
            depths[tile] = max((depths[arg.node] for arg in tile.args), default=0) + bool(operands(tile))
            stages[depths[tile]].append(tile)
        return [sorted(stages[depth], key=lambda tile: not operands(tile)) for depth in sorted(stages)]

    @functools.cached_property
    def exchanges(self) -> list[list[Operand]]:
        """For each stage, the operands that no earlier one has gathered."""
        first: dict[Operand, int] = {}
        for index, stage in enumerate(self.stages):
            for tile in stage:
                first |= {each: index for each in operands(tile) if each not in first}
        return [[each for each in first if first[each] == index] for index in range(len(self.stages))]

    @functools.cached_property
    def stacks(self) -> dict[tuple[Any, int], list[Block]]:
        """The blocks of weights, by their type and padded depth."""
        stacks: dict[tuple[Any, int], list[Block]] = collections.defaultdict(list)
        for block in dict.fromkeys(block for tile in self.tiles("matmul") for block in tile.data):
            stacks[self.stack_of(block)].append(block)
        return dict(stacks)

    def stack_of(self, block: Block) -> tuple[Any, int]:
        multiple = SWIZZLE // block_type(block).itemsize
        return block_type(block), math.ceil(len(block.rows) / multiple) * multiple

    def stack_height(self, count: int) -> int:
        """A `wgmma` reads 64 lanes, and so runs on into the next block."""
        return (count - 1) * self.units + WGMMA_LANES

    def tiles(self, op: str) -> list[Node]:
        return [tile for stage in self.stages for tile in stage if tile.op == op]

    @property
    def shared_memory(self) -> int:
        """In bytes, for one block."""
        weights = sum(
            self.stack_height(len(blocks)) * depth * dtype.itemsize
            for (dtype, depth), blocks in self.stacks.items()
        )
        lanes = 2 * self.lanes if self.scope == "block" else self.lanes + WGMMA_LANES
        gathered = sum(each.dtype.itemsize for exchange in self.exchanges for each in exchange)
        return self.warpgroups * weights + gathered * lanes * self.rows + 1024

    @property
    def registers(self) -> int:
        """An estimate, for one thread. A tile takes one for every two rows."""
        order = [tile for stage in self.stages for tile in stage if tile.op not in ("constant", "vector")]
        ends = {arg.node: time for time, tile in enumerate(order) for arg in tile.args}
        ends |= dict.fromkeys(self.loop.updates.values(), len(order))
        changes = np.zeros(len(order) + 1, int)
        for time, tile in enumerate(order):
            changes[time if tile.args else 0] += 1
            changes[ends.get(tile, time)] -= 1
        # The next step's streams are on their way while this one runs.
        live = int(changes.cumsum().max()) + len(self.tiles("stream"))
        return live * self.rows // 2 + 2 * len(self.tiles("vector")) + _RESERVED_REGISTERS

    @property
    def fits(self) -> bool:
        limit = min(_REGISTERS, 512 // self.warpgroups // 8 * 8)
        return self.shared_memory <= _SHARED_MEMORY and self.registers <= limit

    def for_batch(self, batch_size: int) -> "Placement":
        """More rows in a block cost little more time, so they beat waiting for a free multiprocessor."""
        blocks = math.ceil(batch_size / self.rows) * self.workers // self.warpgroups
        wider = dataclasses.replace(self, rows=2 * self.rows)
        is_better = blocks > _MULTIPROCESSORS and self.scope != "grid" and self.units == WGMMA_LANES
        return wider if is_better and wider.fits else self


def place(recurrence: Recurrence) -> Placement:
    """The first that fits of: one block, a cluster, and a cluster with half as many lanes in each block."""
    tried = []
    for placement in _candidates(recurrence):
        if placement.fits:
            return placement
        tried.append(placement)
    best = min(tried, key=lambda each: (max(each.shared_memory, _SHARED_MEMORY), each.registers))
    if best.shared_memory > _SHARED_MEMORY:
        size = math.ceil(best.shared_memory / 1024)
        need = f"{size} KiB of shared memory in a block, which has {_SHARED_MEMORY // 1024}"
    elif best.registers > 2 * _REGISTERS:
        need = f"about {best.registers} registers in a thread, which has {_REGISTERS}"
        need += ". Moving single features, or a matrix state, makes many tiles"
    else:
        return best  # A few spilled registers cost less than the scan's launches would.
    raise Unsupported(f"with its state in {len(best.loop.updates)} tiles, its loop needs {need}")


def _candidates(recurrence: Recurrence) -> Iterator[Placement]:
    workers = math.ceil(recurrence.state_width / WGMMA_LANES)
    loop = recurrence.loop(workers * WGMMA_LANES)
    if not any(map(operands, loop.order)):
        yield Placement(loop, "grid", workers, WGMMA_LANES)
        return
    if workers <= _MAX_WARPGROUPS:
        yield Placement(loop, "block", workers, WGMMA_LANES)
    # Tiles that are wider than the state's, or several side by side, may be shared among more workers.
    for units in (WGMMA_LANES, WGMMA_LANES // 2):
        step = WGMMA_LANES // units
        for count in range(min(max(workers * step, 2), _MAX_CLUSTER), _MAX_CLUSTER + 1, step):
            yield Placement(recurrence.loop(count * units), "cluster", count, units)
