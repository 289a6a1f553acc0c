"""seqjax as a runner."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.benchmark.cases import Case
from seqjax.benchmark.runner import Runner, Unavailable, jax_layers, jax_steps
from seqjax.data.windows import TrainingBatch
from seqjax.plan import which_implementation
from seqjax.scan import unroll
from seqjax.tasks.lm.causal import window_loss
from seqjax.training.step import initial_state, make_train_step


def build(case: Case, implementation: str) -> Runner:
    params, model = jax.tree.map(jnp.array, case.params()), case.model(implementation)
    options: dict[str, Any] = {"time_major": case.time_major, "implementation": implementation}
    try:
        if case.kind == "step":
            evaluator = model.evaluator(params, case.shape.batch, case.shape.steps)
        else:
            evaluator = which_implementation(case.stack, params, case.sequences().xs, **options)
    except ValueError as error:
        raise Unavailable(str(error)) from error

    if case.kind == "step":
        state = initial_state(
            lambda key: (params, model.initial_carry(params, case.shape.batch)), case.update()
        )
        step = make_train_step(functools.partial(window_loss, model), case.update())
        batch = TrainingBatch(*case.tokens(), np.True_)
        runner = jax_steps(step, state, batch, lambda state: state.train_metrics.loss)
    else:

        def apply(params: Any, xs: jax.Array, lengths: Any, resets: Any) -> jax.Array:
            return unroll(case.stack, params, xs, lengths=lengths, resets=resets, **options)[1]

        runner = jax_layers(case, apply, params)
    return dataclasses.replace(runner, implementation=evaluator)
