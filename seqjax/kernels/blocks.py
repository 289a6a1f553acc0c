"""Running a sequence a block of steps at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Carry = TypeVar("Carry")


def scan_in_blocks(
    run: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, xs: Any, size: int, reverse: bool
) -> tuple[Carry, Any]:
    """Computes `run(carry, xs)` by calling `run` on `size` steps at a time, and once more on those left over.

    Time is the first axis of every array in `xs` and in what `run` emits.
    """
    steps = jax.tree.leaves(xs)[0].shape[0]
    if steps <= size:
        return run(carry, xs)
    count, left_over = divmod(steps, size)

    def run_blocks(carry: Carry, xs: Any) -> tuple[Carry, Any]:
        blocks = jax.tree.map(lambda x: x.reshape(count, size, *x.shape[1:]), xs)
        carry, ys = jax.lax.scan(run, carry, blocks, reverse=reverse)
        return carry, jax.tree.map(lambda y: y.reshape(count * size, *y.shape[2:]), ys)

    if not left_over:
        return run_blocks(carry, xs)
    head = jax.tree.map(lambda x: x[:-left_over], xs)
    tail = jax.tree.map(lambda x: x[-left_over:], xs)
    if reverse:
        carry, tail_ys = run(carry, tail)
        carry, head_ys = run_blocks(carry, head)
    else:
        carry, head_ys = run_blocks(carry, head)
        carry, tail_ys = run(carry, tail)
    return carry, jax.tree.map(lambda *ys: jnp.concatenate(ys), head_ys, tail_ys)
