"""Learning-rate schedules and optimisers, from settings."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.training.config import TrainingConfig
from seqjax.training.own_optimizer import OptaxOptimizer
from seqjax.training.paths import by_path, map_by_path, matches, number_for, numbers_by_pattern
from seqjax.training.roles import NO_ROLES, Roles

ADAM_BETA2 = 0.99

_Config = TypeVar("_Config", bound=TrainingConfig)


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
    if config.schedule == "wsd":
        start = config.decay_start()
        return rate * jnp.where(step <= start, 1.0, (config.steps - step) / (config.steps - start))
    if config.decay_every is None:
        return rate
    return rate * config.decay_factor ** jnp.maximum(0.0, step // config.decay_every + 1 - config.decay_after)


def with_fingerprint(config: _Config, init: Callable[[jax.Array], Params]) -> _Config:
    """The settings to train with. Those of an Optax optimiser then tell it from any other."""
    if not config.uses_optax:
        return config
    if not isinstance(config.optimizer, OptaxOptimizer):
        raise UsageError(
            f"--optimizer={config.optimizer} stands for an Optax optimiser, which a run does not store. "
            "Give the optimiser itself, from Python"
        )
    params = jax.eval_shape(init, jax.random.key(0))
    return dataclasses.replace(config, optimizer=config.optimizer.fingerprinted(params))


def make_optimizer(config: TrainingConfig, roles: Roles = NO_ROLES) -> optax.GradientTransformationExtraArgs:
    """It has no state for frozen parameters, and hands their gradients on. A user's may need `value`."""
    factors = numbers_by_pattern("learning_rate_factors", config.learning_rate_factors)
    if isinstance(config.optimizer, OptaxOptimizer):
        inner = config.optimizer.storable()
    else:
        inner = _on_arrays_by_path(_built_in(config, roles))
    if config.freeze:
        inner = optax.masked(
            inner,
            lambda tree: map_by_path(lambda path, _: not matches(path, config.freeze), tree),
            mask_compatible_extra_args=True,
        )

    def scaled(path: str, update: jax.Array) -> jax.Array:
        return update if (factor := number_for(path, factors, 1.0)) == 1 else factor * update

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        updates, state = inner.update(grads, state, params, grad=grads, **extra)
        return map_by_path(scaled, updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def stop_frozen(config: TrainingConfig, params: Params) -> Params:
    """For the loss. The frozen parameters' gradients are then zeros, which are not computed."""
    return map_by_path(
        lambda path, x: jax.lax.stop_gradient(x) if matches(path, config.freeze) else x, params
    )


def keep_frozen(config: TrainingConfig, new: Params, old: Params) -> Params:
    """Even adding zero, or averaging equal values, can change their bits."""
    return map_by_path(lambda path, x, y: y if matches(path, config.freeze) else x, new, old)


def _built_in(config: TrainingConfig, roles: Roles) -> optax.GradientTransformation:
    # Checkpoints store the state by these names, so a stage can be added without moving the others.
    stages = {}
    if config.clip_norm:
        stages["clip"] = optax.clip_by_global_norm(config.clip_norm)
    if config.optimizer == "adamw":
        stages["adam"] = optax.scale_by_adam(b1=config.momentum, b2=ADAM_BETA2)
    elif config.optimizer == "muon":
        stages["muon"] = _muon_direction(config.momentum, roles.muon)
    elif config.momentum:
        stages["momentum"] = optax.trace(config.momentum)
    stages["decay"] = _weight_decay(config, roles.no_decay)
    stages["rate"] = optax.scale_by_learning_rate(lambda step: learning_rate(config, step))
    return optax.named_chain(*stages.items())


def _on_arrays_by_path(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Optax misreads some trees, such as one that is callable or holds `None`. So it gets a flat one."""

    def update(grads: Any, state: Any, params: Any = None, **_: Any) -> Any:
        updates, state = inner.update(by_path(grads), state, by_path(params))
        return jax.tree.unflatten(jax.tree.structure(grads), jax.tree.leaves(updates)), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(by_path(params)), update)


def _weight_decay(config: TrainingConfig, exempt: Collection[str]) -> optax.GradientTransformation:
    overrides = numbers_by_pattern("weight_decay_overrides", config.weight_decay_overrides)

    def decayed(path: str, update: jax.Array, weights: jax.Array) -> jax.Array:
        rate = number_for(path, overrides, (config.weight_decay or 0.0) if weights.ndim > 1 else 0.0)
        return update + rate * weights if rate and path not in exempt else update

    return optax.stateless(functools.partial(map_by_path, decayed))


def _muon_direction(momentum: float, matrices: Collection[str]) -> optax.GradientTransformation:
    """Scaled to the size of AdamW's updates (Liu et al., 2025), so that one learning rate serves both."""

    def axes(path: str, _: Any) -> Any:
        return optax.contrib.MuonDimensionNumbers() if path in matrices else None

    return optax.contrib.muon(
        learning_rate=-1.0,
        beta=momentum,
        adam_b1=momentum,
        adam_b2=ADAM_BETA2,
        muon_weight_dimension_numbers=functools.partial(map_by_path, axes),
        consistent_rms=0.2,
    )
