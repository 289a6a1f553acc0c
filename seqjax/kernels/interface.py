"""What every implementation takes and gives: one cell over time-major sequences."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.inputs import Inputs


class Types(NamedTuple):
    """The shapes and types of a tree of arrays, in a form that has a hash."""

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]

    @classmethod
    def of(cls, tree: Any, skipped_axes: int = 0) -> "Types":
        leaves, structure = jax.tree.flatten(tree)
        arrays = (x if isinstance(x, jax.Array) else jax.typeof(x) for x in leaves)
        return cls(structure, tuple((x.shape[skipped_axes:], x.dtype) for x in arrays))

    def tree(self, *leading: int) -> Any:
        return self.structure.unflatten(
            jax.ShapeDtypeStruct((*leading, *shape), t) for shape, t in self.leaves
        )


class Request(NamedTuple):
    """What the choice of an implementation depends on. Its arrays are only shapes and types, time first."""

    cell: Cell
    params: Params
    xs: Inputs
    noise: Any  # `None` without a key
    return_carries: bool

    @property
    def shape(self) -> tuple[Any, ...]:
        """`[T, ..., D]`, of the first input."""
        return jax.tree.leaves(self.xs)[0].shape


class Steps(NamedTuple):
    """Everything that has a time axis, time first."""

    xs: Inputs  # an array, or a dict of arrays, each `[T, ..., D]`
    mask: jax.Array | None = None
    resets: jax.Array | None = None
    keys: jax.Array | None = None  # for layers; no implementation reads them
    noise: Any = None  # the cell's draws, each `[T, ...]`


class Outputs(NamedTuple):
    ys: Any
    carries: Carry | None = None  # after every step, if `return_carries`


@dataclasses.dataclass(frozen=True)
class Options:
    # What a kernel runs in its own place, under the transformations that it has no pass for.
    fallback: "Run"
    reverse: bool = False
    chunk_size: int | None = None
    return_carries: bool = False
    time_axis: int = 0  # in the caller's arrays


Run: TypeAlias = Callable[[Cell, Params, Carry, Steps, Options], tuple[Carry, Outputs]]


def merge(chosen: Sequence[bool], values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with those that are `chosen` replaced in turn by `values`."""
    remaining = iter(values)
    return [next(remaining) if choose else other for choose, other in zip(chosen, others, strict=False)]
