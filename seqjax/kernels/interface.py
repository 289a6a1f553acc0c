"""What every implementation takes and gives: one cell over time-major sequences."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax

from seqjax.cells.base import Carry, Cell, Params


class Steps(NamedTuple):
    """Everything that has a time axis, time first."""

    xs: jax.Array
    mask: jax.Array | None = None
    resets: jax.Array | None = None
    keys: jax.Array | None = None


class Outputs(NamedTuple):
    ys: jax.Array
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
