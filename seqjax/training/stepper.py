"""A task's compiled step, fed with its batches."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax import plan
from seqjax.cells.base import Params
from seqjax.cells.precision import mixed_precision
from seqjax.errors import UsageError, described, is_out_of_memory
from seqjax.memory import check_program
from seqjax.training import splits
from seqjax.training.collectives import on_every_process
from seqjax.training.objective import Padded, loss_of
from seqjax.training.parallel import DataParallel
from seqjax.training.profiling import Profiler
from seqjax.training.roles import Roles, find_roles
from seqjax.training.schedule_state import ScheduleState
from seqjax.training.step import Sums, TrainState, initial_state, make_accumulator, make_train_step
from seqjax.training.stopwatch import Stopwatch
from seqjax.training.task import Task


class Traced(NamedTuple):
    init_state: Callable[[], TrainState]
    roles: Roles
    plans: list[plan.Plan]  # of the loss's recurrent layers


def trace_task(task: Task, pinned: Mapping[str, Any]) -> Traced:
    """Calls the task's methods on shapes alone, so that a wrong one fails before anything runs."""
    config, name, packing = task.config, type(task).__name__, task._packing
    batch = task._first_batch()
    padded = Padded(batch, splits.count_rows(batch))

    def with_carry(weights: Params, buffers: Any) -> tuple[Params, Any, Any]:
        return weights, buffers, task.initial_carry(packing.unpack(weights, buffers)[0], config.batch_size)

    arguments = jax.eval_shape(with_carry, *packing.abstract)
    if any(x.shape[:1] != (padded.rows,) for x in jax.tree.leaves(arguments[2])):
        raise UsageError(
            f"{name}.initial_carry returned {described(arguments[2])}; expected the batch's {padded.rows} "
            "rows first"
        )
    with mixed_precision(config.dtype), plan.recording() as plans:
        outcome = jax.eval_shape(functools.partial(loss_of, task), *arguments, padded, jax.random.key(0))[1]
    if type(task).evaluate is Task.evaluate:
        try:
            jax.eval_shape(functools.partial(loss_of, task), *arguments, padded, None)
        except Exception as error:
            if isinstance(error, UsageError) or is_out_of_memory(error):
                raise
            raise UsageError(
                f"{name}'s loss raised {type(error).__name__} when its key was None, as it is in evaluation: "
                f"{error}"
            ) from error

    def init(key: jax.Array) -> tuple[Params, Any, Any]:
        return with_carry(*packing.init(key))

    def first_loss(weights: Params) -> jax.Array:
        _, buffers, carry = jax.tree.map(jnp.zeros_like, arguments)
        return loss_of(task, weights, buffers, carry, padded, jax.random.key(0))[0]

    roles = find_roles(config, lambda key: packing.init(key)[0], first_loss, pinned)
    return Traced(functools.partial(initial_state, init, config, [*outcome.metrics], roles), roles, plans)


class Stepper:
    """Each shape of batch is checked against the memory before it runs."""

    def __init__(self, task: Task, parallel: DataParallel, roles: Roles, weighs_batches: bool = True) -> None:
        self._task, self._parallel, self._batches = task, parallel, task.config.accumulation_steps
        self.unit = "examples" if task.count_tokens(0) is None else "tokens"
        self.stopwatch = Stopwatch()

        def loss(params: Params, *arguments: Any) -> tuple[jax.Array, Any]:
            value, outcome = loss_of(task, parallel.gathered(params), *arguments)
            return value, outcome if weighs_batches else outcome._replace(weight=1)

        self._train_step = make_train_step(loss, task.config, parallel, roles)
        self._accumulate = make_accumulator(loss, task.config, parallel)
        self._programs: dict[Any, Any] = {}

    def plans(self, state: TrainState, schedule: ScheduleState) -> list[plan.Plan]:
        """What any recurrent layers get on the run's first batch. Only a first tracing shows it."""
        function, arguments = self._call(state, 0, schedule, None)
        with self._parallel.scope(), plan.recording() as plans:
            function.trace(*arguments)
        return plans

    def check(self, state: TrainState, step: int, schedule: ScheduleState) -> None:
        """Compiles the start of that step, and raises if it cannot fit."""
        self._prepare(state, (step - 1) * self._batches, schedule, None)

    def take(
        self, state: TrainState, step: int, schedule: ScheduleState, profiler: Profiler | None = None
    ) -> tuple[TrainState, int]:
        """The state after that step, and the tokens or examples in it."""
        sums, tokens, indices = None, 0, range((step - 1) * self._batches, step * self._batches)
        for index in indices:
            function, arguments, program = self._prepare(state, index, schedule, sums)
            tokens += int(self._task.count_tokens(index) or 0) if self.unit == "tokens" else arguments[1].rows
            with self._parallel.scope(), profiler.call(program) if profiler else contextlib.nullcontext():
                state, sums = (function(*arguments), None) if index == indices[-1] else function(*arguments)
                self.stopwatch.pending = state
                if profiler or self._parallel.waits_for_each_step:
                    jax.block_until_ready(state)
        return state, tokens

    def _prepare(
        self, state: TrainState, index: int, schedule: ScheduleState, sums: Sums | None
    ) -> tuple[Any, Any, Any]:
        function, arguments = self._call(state, index, schedule, sums)
        kind = function, arguments[1].rows, *map(np.shape, jax.tree.leaves(arguments[1]))
        if kind not in self._programs:
            with self.stopwatch.paused():  # Until the slowest process has compiled.
                on_every_process(self._compile, kind, function, arguments)
        return function, arguments, self._programs[kind]

    def _compile(self, kind: Any, function: Any, arguments: Any) -> None:
        with self._parallel.scope():
            program = function.lower(*arguments).compile()
        check_program(program, "a training step", "--batch_size, the rows' length or the model's size")
        self._programs[kind] = program

    def _call(
        self, state: TrainState, index: int, schedule: ScheduleState, sums: Sums | None
    ) -> tuple[Any, Any]:
        batch = self._parallel.shard_batch(self._task.batch(index))
        if (index + 1) % self._batches:
            return self._accumulate, (state, batch, index, sums)
        return self._train_step, (state, batch, index // self._batches, schedule, sums)
