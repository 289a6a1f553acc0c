"""seqjax as a runner."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax import plan
from seqjax.benchmark.cases import Case
from seqjax.benchmark.runner import Program, Runner, Unavailable, jax_layers, jax_steps
from seqjax.cells.base import Params
from seqjax.data.text.windows import TrainingBatch
from seqjax.errors import UsageError
from seqjax.scan import unroll
from seqjax.tasks import lm
from seqjax.training.config import TrainingConfig
from seqjax.training.objective import Padded, loss_of
from seqjax.training.step import initial_state, make_train_step


def build(case: Case, implementation: str) -> Runner:
    try:
        return program(case, implementation).runner()
    except UsageError as error:
        raise Unavailable(str(error)) from error


def program(case: Case, implementation: str) -> Program:
    params = jax.tree.map(jnp.array, case.params())
    with plan.recording() as plans:
        found = (_training_steps if case.kind == "step" else _layers)(case, params, implementation)
    return dataclasses.replace(found, plans=plans)


@dataclasses.dataclass(frozen=True, eq=False)
class _GivenModel(lm.Task):
    given: Any = None

    def make_model(self) -> Any:
        return self.given


def language_model_steps(model: Any, params: Params, batch: TrainingBatch, config: TrainingConfig) -> Program:
    """The step that `train_lm` takes, of this model."""
    task, rows = _GivenModel(given=model), len(batch.inputs)
    with plan.recording():  # Those of `init` are no step's.
        packed = task._packing.pack(params, None)
    state = initial_state(lambda key: (*packed, task.initial_carry(params, rows)), config)
    loss, padded = functools.partial(loss_of, task), Padded(batch, rows)
    jax.eval_shape(loss, params, state.buffers, state.carry, padded, jax.random.key(0))  # Makes the plan.
    step = make_train_step(loss, config)
    return jax_steps(step, state, (padded, 0), lambda state: state.train_metrics.loss)


def _training_steps(case: Case, params: Params, implementation: str) -> Program:
    return language_model_steps(
        case.model(implementation), params, TrainingBatch(*case.tokens(), np.True_), case.update()
    )


def _layers(case: Case, params: Params, implementation: str) -> Program:
    options: dict[str, Any] = {"time_major": case.time_major, "implementation": implementation}
    if case.draws_noise:
        options["key"] = jax.random.key(0)

    def apply(params: Any, xs: jax.Array, lengths: Any = None, resets: Any = None) -> jax.Array:
        return unroll(case.stack, params, xs, lengths=lengths, resets=resets, **options)[1]

    jax.eval_shape(apply, params, case.sequence_types()[0])  # Makes the plan.
    return jax_layers(case, apply, params)
