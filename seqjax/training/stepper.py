"""A task's compiled step, fed with its batches."""

from typing import Any

import jax
import numpy as np

from seqjax import plan
from seqjax.cells.base import Carry, Params
from seqjax.memory import check_program
from seqjax.training.config import TrainingConfig
from seqjax.training.parallel import DataParallel
from seqjax.training.roles import Roles
from seqjax.training.schedule_state import ScheduleState
from seqjax.training.step import Sums, TrainState, make_accumulator, make_train_step
from seqjax.training.task import Task


class Stepper:
    """Each shape of batch is checked against the memory before it runs."""

    def __init__(self, task: Task, config: TrainingConfig, parallel: DataParallel, roles: Roles) -> None:
        self._task, self._parallel, self._batches = task, parallel, config.accumulation_steps

        def loss(params: Params, *arguments: Any) -> tuple[jax.Array, Carry]:
            return task.loss(parallel.gathered(params), *arguments)

        self._train_step = make_train_step(loss, config, parallel, roles)
        self._accumulate = make_accumulator(loss, config, parallel)
        self._checked: set[Any] = set()

    def plans(self, state: TrainState, schedule: ScheduleState) -> list[plan.Plan]:
        """What any recurrent layers get on the run's first batch. Only a first tracing shows it."""
        function, arguments = self._call(state, 0, schedule, None)
        with self._parallel.scope(), plan.recording() as plans:
            function.trace(*arguments)
        return plans

    def check(self, state: TrainState, step: int, schedule: ScheduleState) -> None:
        """Compiles the start of that step, and raises if it cannot fit."""
        self._prepare(state, (step - 1) * self._batches, schedule, None)

    def take(self, state: TrainState, step: int, schedule: ScheduleState) -> tuple[TrainState, int]:
        """The state after that step, and the tokens in it."""
        sums, tokens, indices = None, 0, range((step - 1) * self._batches, step * self._batches)
        for index in indices:
            function, arguments = self._prepare(state, index, schedule, sums)
            tokens += self._task.count_tokens(index)
            with self._parallel.scope():
                state, sums = (function(*arguments), None) if index == indices[-1] else function(*arguments)
            if self._parallel.waits_for_each_step:
                jax.block_until_ready(state)
        return state, tokens

    def _prepare(
        self, state: TrainState, index: int, schedule: ScheduleState, sums: Sums | None
    ) -> tuple[Any, Any]:
        function, arguments = self._call(state, index, schedule, sums)
        if (kind := (function, *map(np.shape, jax.tree.leaves(arguments[1])))) not in self._checked:
            with self._parallel.scope():
                program = function.lower(*arguments).compile()
            check_program(program, "a training step", "--batch_size, the rows' length or the model's size")
            self._checked.add(kind)
        return function, arguments

    def _call(
        self, state: TrainState, index: int, schedule: ScheduleState, sums: Sums | None
    ) -> tuple[Any, Any]:
        batch = self._parallel.shard_rows(self._task.batch(index, self._parallel.rows))
        if (index + 1) % self._batches:
            return self._accumulate, (state, batch, index, sums)
        return self._train_step, (state, batch, index // self._batches, schedule, sums)
