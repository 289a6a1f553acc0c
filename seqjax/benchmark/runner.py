"""A runner: one library's version of a case, ready to be timed."""

import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from seqjax import plan
from seqjax.benchmark.cases import Case
from seqjax.errors import UsageError, is_out_of_memory
from seqjax.memory import check_program
from seqjax.plan import Plan

CHECKED_STEPS = 3


class Unavailable(Exception):
    """The library cannot run the case here. The message is the row's note."""


@dataclasses.dataclass(frozen=True)
class Runner:
    call: Callable[[], object]  # runs once, and waits for the result
    results: dict[str, np.ndarray]  # to compare with the other runners'
    compile_seconds: float | None
    memory_bytes: int | None  # at the peak, inputs and outputs aside
    implementation: str | None = None
    note: str | None = None


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row before it is timed."""

    row: dict[str, Any]  # its cell, pass, shape, dtype, method and note
    runner: Runner | None  # if it can run
    work: dict[str, float]  # what one call does, by the name of the rate


def describe_failure(error: Exception, is_peer: bool = False) -> str:
    """The note of a row that cannot run. An unforeseen error is raised again, unless it is a peer's."""
    if isinstance(error, Unavailable | UsageError):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory"
    if not is_peer:
        raise error
    return f"failed: {type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"


def layer_results(case: Case, ys: Any, d_xs: Any = None, d_params: Any = None) -> dict[str, np.ndarray]:
    """What must agree between libraries. They lay weights out differently, so those count by their norm."""
    # Flax leaves whatever it computed at padded steps.
    results = {"outputs": np.where(case.sequences().d_ys != 0, np.asarray(ys, np.float32), 0)}
    if d_xs is not None:
        matrices = [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(d_params) if leaf.ndim > 1]
        results["input gradients"] = np.asarray(d_xs, np.float32)
        results["weight gradients"] = np.sqrt(sum(np.sum(matrix**2) for matrix in matrices))
    return results


def step_results(losses: list[float]) -> dict[str, np.ndarray]:
    """The same batch is repeated, so the fall in its loss shows the gradients and the optimiser."""
    return {"losses": np.array(losses), "updates": np.diff(losses)}


@dataclasses.dataclass(frozen=True)
class Program:
    """A case in JAX, before it is compiled."""

    function: Any  # jitted
    arguments: tuple[Any, ...]  # arrays, or their shapes and types
    # From the compiled function to a runner's `call` and `results`.
    start: Callable[[Any], tuple[Callable[[], object], dict[str, np.ndarray]]]
    plans: Sequence[Plan] = ()

    def runner(self) -> Runner:
        jax.clear_caches()  # So that no compile time depends on what was compiled before.
        start = time.perf_counter()
        compiled = self.function.lower(*self.arguments).compile()
        seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
        try:
            check_program(compiled, "it", "the sizes")
        except UsageError as error:
            raise Unavailable(f"out of memory: {error}") from error
        return Runner(
            *self.start(compiled),
            seconds,
            None if memory is None else memory.temp_size_in_bytes,
            plan.describe(self.plans) or None,
            "; ".join(plan.notes(self.plans)) or None,
        )


def jax_layers(
    case: Case,
    apply: Callable[[Any, Any, Any, Any], jax.Array],
    params: Any,
    matrices: Callable[[Any], Any] = lambda p: p,
) -> Program:
    """The case's pass through `apply(params, xs, lengths, resets) -> ys`."""

    def run(params: Any, xs: Any, d_ys: Any, lengths: Any, resets: Any) -> tuple[Any, ...]:
        if case.kind == "forward":
            return (apply(params, xs, lengths, resets),)
        ys, pullback = jax.vjp(lambda xs, params: apply(params, xs, lengths, resets), xs, params)
        return ys, *pullback(d_ys.astype(ys.dtype))

    def start(compiled: Any) -> Any:
        arguments = jax.device_put((params, *case.sequences()))
        ys, *grads = compiled(*arguments)
        results = layer_results(case, ys, grads[0], matrices(grads[1])) if grads else layer_results(case, ys)
        return lambda: jax.block_until_ready(compiled(*arguments)), results

    return Program(jax.jit(run), (params, *case.sequence_types()), start)


def jax_steps(step: Any, state: Any, arguments: tuple[Any, ...], total_loss: Callable[[Any], Any]) -> Program:
    """For a jitted `step(state, *arguments) -> state`, whose state sums its losses."""

    def start(compiled: Any) -> Any:
        def call() -> Any:
            nonlocal state
            state = jax.block_until_ready(compiled(state, *arguments))
            return state

        totals = [float(total_loss(call())) for _ in range(CHECKED_STEPS)]
        return call, step_results(list(np.diff([0.0, *totals])))

    return Program(step, (state, *arguments), start)
