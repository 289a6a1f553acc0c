"""Learning-rate schedules and optimisers, from settings."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from seqjax.training.config import TrainingConfig

ADAM_BETA2 = 0.99


def learning_rate(config: TrainingConfig, step: ArrayLike) -> jax.Array:
    """The rate of the update that follows `step` finished steps, before any reductions on a plateau."""
    assert config.steps and config.learning_rate and config.warmup_steps is not None
    peak, falling = config.learning_rate, max(1, config.steps - config.warmup_steps)
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(peak, falling),
        "linear": optax.linear_schedule(peak, 0.0, falling),
    }.get(config.schedule, optax.constant_schedule(peak))
    step = jnp.asarray(step)
    rising = peak * (step + 1) / (config.warmup_steps + 1)
    rate = jnp.where(step < config.warmup_steps, rising, after_warmup(step - config.warmup_steps))
    if config.decay_every is None:
        return rate
    return rate * config.decay_factor ** jnp.maximum(0.0, step // config.decay_every + 1 - config.decay_after)


def make_optimizer(config: TrainingConfig) -> optax.GradientTransformation:
    # Checkpoints store the state by these names, so a stage can be added without moving the others.
    stages = {}
    if config.clip_norm:
        stages["clip"] = optax.clip_by_global_norm(config.clip_norm)
    if config.optimizer == "adamw":
        stages["adam"] = optax.scale_by_adam(b1=config.momentum, b2=ADAM_BETA2)
    elif config.optimizer == "muon":
        stages["muon"] = _muon_direction(config.momentum)
    elif config.momentum:
        stages["momentum"] = optax.trace(config.momentum)
    if config.weight_decay:
        stages["decay"] = optax.add_decayed_weights(config.weight_decay, mask=_matrices)
    stages["rate"] = optax.scale_by_learning_rate(lambda step: learning_rate(config, step))
    return optax.named_chain(*stages.items())


def _muon_direction(momentum: float) -> optax.GradientTransformation:
    """Scaled to the size of AdamW's updates (Liu et al., 2025), so that one learning rate serves both."""

    def axes(path: Any, leaf: Any) -> Any:
        hidden = any(part in jax.tree_util.keystr(path) for part in ("recurrent", "hidden_"))
        return optax.contrib.MuonDimensionNumbers() if hidden and leaf.ndim == 2 else None

    return optax.contrib.muon(
        learning_rate=-1.0,
        beta=momentum,
        adam_b1=momentum,
        adam_b2=ADAM_BETA2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
        consistent_rms=0.2,
    )


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)
