"""Learning-rate schedules and optimisers, from settings."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from seqjax.training.config import TrainingConfig

ADAM_SECOND_DECAY = 0.99


def learning_rate(config: TrainingConfig, step: ArrayLike) -> jax.Array:
    """The rate of the update that follows `step` finished steps. It is never zero within a run."""
    assert config.steps and config.learning_rate and config.warmup_steps is not None
    peak, falling = config.learning_rate, max(1, config.steps - config.warmup_steps)
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(peak, falling),
        "linear": optax.linear_schedule(peak, 0.0, falling),
        "constant": optax.constant_schedule(peak),
    }[config.schedule]
    step = jnp.asarray(step)
    rising = peak * (step + 1) / (config.warmup_steps + 1)
    return jnp.where(step < config.warmup_steps, rising, after_warmup(step - config.warmup_steps))


def make_optimizer(config: TrainingConfig) -> optax.GradientTransformation:
    # Checkpoints store the state by these names, so a stage can be added without moving the others.
    stages = {}
    if config.clip_norm:
        stages["clip"] = optax.clip_by_global_norm(config.clip_norm)
    if config.optimizer == "adamw":
        stages["adam"] = optax.scale_by_adam(b1=config.momentum, b2=ADAM_SECOND_DECAY)
    elif config.momentum:
        stages["momentum"] = optax.trace(config.momentum)
    if config.weight_decay:
        stages["decay"] = optax.add_decayed_weights(config.weight_decay, mask=_matrices)
    stages["rate"] = optax.scale_by_learning_rate(lambda step: learning_rate(config, step))
    return optax.named_chain(*stages.items())


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
