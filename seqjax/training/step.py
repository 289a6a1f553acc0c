"""The state of training, and the compiled step that advances it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from seqjax.cells.base import Carry, Params
from seqjax.training.config import TrainingConfig
from seqjax.training.optimizers import make_optimizer


class Tally(NamedTuple):
    """Sums since the last logged step. They stay on the device, so that no step waits for the host."""

    steps: jax.Array
    loss: jax.Array
    grad_norm: jax.Array
    first_bad_step: jax.Array  # 0 while every loss and gradient has been finite

    @classmethod
    def empty(cls) -> "Tally":
        return cls(*(jnp.zeros((), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32, jnp.int32)))


class TrainState(NamedTuple):
    params: Params
    optimizer: Any
    carry: Carry
    tally: Tally


def initial_state(init: Callable[[jax.Array], tuple[Params, Carry]], config: TrainingConfig) -> TrainState:
    params, carry = init(_keys(config)[0])
    return TrainState(params, make_optimizer(config).init(params), carry, Tally.empty())


def make_train_step(
    loss_of: Callable[[Params, Carry, Any, jax.Array], tuple[jax.Array, Carry]], config: TrainingConfig
) -> Callable[[TrainState, Any, int], TrainState]:
    """Compiles `(state, batch, steps finished) -> state`. The old state's buffers are reused."""
    optimizer = make_optimizer(config)

    def train_step(state: TrainState, batch: Any, step: jax.Array) -> TrainState:
        key = jax.random.fold_in(_keys(config)[1], step)
        (loss, carry), grads = jax.value_and_grad(loss_of, has_aux=True)(
            state.params, state.carry, batch, key
        )
        with jax.named_scope("optimizer"):
            grad_norm = optax.tree.norm(grads)
            updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
            params = optax.apply_updates(state.params, updates)
        old = state.tally
        newly_bad = (old.first_bad_step == 0) & ~jnp.isfinite(loss + grad_norm)
        first_bad_step = jnp.where(newly_bad, step + 1, old.first_bad_step)
        tally = Tally(old.steps + 1, old.loss + loss, old.grad_norm + grad_norm, first_bad_step)
        return TrainState(params, optimizer_state, carry, tally)

    return jax.jit(train_step, donate_argnums=0)


def _keys(config: TrainingConfig) -> jax.Array:
    """One key for the weights, and one for the steps."""
    return jax.random.split(jax.random.key(config.seed))
