"""The state of training, and the compiled step that advances it."""

import collections
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from seqjax.cells.base import Carry, Params
from seqjax.cells.precision import mixed_precision
from seqjax.kernels.tuning import default_platform
from seqjax.scan import default_chunk_size
from seqjax.training.config import TrainingConfig
from seqjax.training.devices import determinism_options
from seqjax.training.optimizers import keep_frozen, make_optimizer, stop_frozen
from seqjax.training.paths import path_name
from seqjax.training.roles import NO_ROLES, Roles
from seqjax.training.schedule_state import ScheduleState, schedule_state

# From the parameters, the buffers, the carry, a batch and a key: a scalar, and then the metrics, the next
# buffers, the next carry and, unless it is 1, the batch's weight beside the others of its step.
Loss: TypeAlias = Callable[[Params, Any, Carry, Any, jax.Array], tuple[jax.Array, Any]]
# Of weights, weighted losses and their metrics; and of weighted gradients.
Sums: TypeAlias = tuple[Any, Params]

_LLVM_LEVEL = "xla_backend_optimization_level"


class MetricAccumulator(NamedTuple):
    """Sums since the last logged step. They stay on the device, so that no step waits for the host."""

    steps: jax.Array
    loss: jax.Array
    grad_norm: jax.Array
    first_bad_step: jax.Array  # 0 while every loss and gradient has been finite
    # A sum and its own count for each further metric, since a resumed run may log other ones.
    others: dict[str, jax.Array]

    @classmethod
    def empty(cls, names: Iterable[str]) -> "MetricAccumulator":
        steps, loss, norm, bad = (
            jnp.zeros((), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32, jnp.int32)
        )
        return cls(steps, loss, norm, bad, {name: jnp.zeros(2, jnp.float32) for name in names})

    def means(self) -> dict[str, float]:
        others = {name: float(total / count) for name, (total, count) in self.others.items()}
        return {
            "loss": float(self.loss / self.steps),
            "grad_norm": float(self.grad_norm / self.steps),
            **others,
        }


class TrainState(NamedTuple):
    params: Params  # what is validated and used
    optimizer: Any = None
    carry: Carry = None
    train_metrics: Any = None
    raw_params: Params = None  # what the optimiser updates, if `params` is their running average
    buffers: Any = None  # what the model needs that takes no gradient

    def starting_from(self, params: Params, buffers: Any) -> "TrainState":
        raw_params = None if self.raw_params is None else jax.tree.map(jnp.copy, params)
        return self._replace(params=params, raw_params=raw_params, buffers=buffers)

    @property
    def optimized_params(self) -> Params:
        return self.params if self.raw_params is None else self.raw_params


class Layout:
    """How the state and the sums lie on the devices between steps. This is that of one device."""

    shardings: TrainState | None = None
    sum_shardings: Any = None

    def trimmed(self, state: TrainState, sums: Sums | None) -> tuple[TrainState, Any]:
        """From how they are kept to the model's own shapes."""
        return state, sums

    def padded(self, state: TrainState, sums: Sums | None) -> tuple[TrainState, Any]:
        """The reverse of `trimmed`."""
        return state, sums


_ONE_DEVICE = Layout()


def initial_state(
    init: Callable[[jax.Array], tuple[Params, Any, Carry]],
    config: TrainingConfig,
    metrics: Iterable[str] = (),
    roles: Roles = NO_ROLES,
) -> TrainState:
    """`init` gives the parameters, the buffers and the carry. `metrics` are those of the loss."""
    params, buffers, carry = init(_keys(config)[0])
    raw_params = None if config.averaging == "none" else jax.tree.map(jnp.copy, params)
    names = [*{*metrics} - {"loss"}, *(_layer_norms(params, params) if config.log_norms else ())]
    optimizer = make_optimizer(config, roles).init(params)
    return TrainState(params, optimizer, carry, MetricAccumulator.empty(names), raw_params, buffers)


def compiler_options(config: TrainingConfig) -> dict[str, Any]:
    options = determinism_options(config)
    # LLVM's third level takes up to twice as long to compile, for a step that is no faster.
    if default_platform() == "cpu" and _LLVM_LEVEL not in os.environ.get("XLA_FLAGS", ""):
        options[_LLVM_LEVEL] = 2
    return options


def make_accumulator(
    loss_of: Loss, config: TrainingConfig, layout: Layout = _ONE_DEVICE
) -> Callable[..., tuple[TrainState, Sums]]:
    """Compiles gradient accumulation: `(state, batch, batches finished, sums or None) -> (state, sums)`."""

    def accumulate(
        state: TrainState, batch: Any, index: jax.Array, sums: Sums | None
    ) -> tuple[TrainState, Sums]:
        state, sums = layout.trimmed(state, sums)
        return layout.padded(*_add_gradients(loss_of, config, state, batch, index, sums))

    return _compiled(accumulate, config, (0, 3), (layout.shardings, layout.sum_shardings))


def make_train_step(
    loss_of: Loss, config: TrainingConfig, layout: Layout = _ONE_DEVICE, roles: Roles = NO_ROLES
) -> Callable[..., TrainState]:
    """Compiles `(state, batch, steps finished, schedule, sums) -> state`. The old state is donated.

    `sums` are those of the step's earlier batches, if it has any.
    """
    optimizer, batches = make_optimizer(config, roles), config.accumulation_steps

    def train_step(
        state: TrainState,
        batch: Any,
        step: jax.Array,
        schedule: ScheduleState | None = None,
        sums: Sums | None = None,
    ) -> TrainState:
        schedule = schedule or schedule_state(config, ())
        state, sums = layout.trimmed(state, sums)
        state, sums = _add_gradients(loss_of, config, state, batch, (step + 1) * batches - 1, sums)
        with jax.named_scope("optimizer"):
            (total, loss, metrics), grads = sums
            if batches > 1:
                loss, metrics, grads = _scaled(1 / jnp.where(total > 0, total, 1), (loss, metrics, grads))
            grad_norm = optax.tree.norm(grads)
            updates, optimizer_state = optimizer.update(
                grads, state.optimizer, state.optimized_params, value=loss
            )
            params = optax.tree.add_scale(state.optimized_params, schedule.lr_scale, updates)
            raw_params = None
            if state.raw_params is not None:
                params, raw_params = _averaged(config, state.params, params, step + 1, schedule), params
            params = keep_frozen(config, params, state.params)
            raw_params = keep_frozen(config, raw_params, state.raw_params)
            if config.log_norms:
                metrics |= _layer_norms(grads, optax.tree.scale(schedule.lr_scale, updates))
        old = state.train_metrics
        newly_bad = (old.first_bad_step == 0) & ~jnp.isfinite(loss + grad_norm)
        train_metrics = MetricAccumulator(
            old.steps + 1,
            old.loss + metrics["loss"],
            old.grad_norm + grad_norm,
            jnp.where(newly_bad, step + 1, old.first_bad_step),
            {name: sums + jnp.array([metrics[name], 1], sums.dtype) for name, sums in old.others.items()},
        )
        state = TrainState(params, optimizer_state, state.carry, train_metrics, raw_params, state.buffers)
        return layout.padded(state, None)[0]

    return _compiled(train_step, config, (0,), layout.shardings)


def _compiled(
    function: Callable[..., Any], config: TrainingConfig, donated: tuple[int, ...], shardings: Any
) -> Callable[..., Any]:
    options = compiler_options(config)
    return jax.jit(function, donate_argnums=donated, out_shardings=shardings, compiler_options=options)


def _add_gradients(
    loss_of: Loss, config: TrainingConfig, state: TrainState, batch: Any, index: jax.Array, sums: Sums | None
) -> tuple[TrainState, Sums]:
    key = jax.random.fold_in(_keys(config)[1], index)
    with mixed_precision(config.dtype), default_chunk_size(config.chunk_size):
        with jax.named_scope("forward"):
            loss, backward, (metrics, buffers, carry, *rest) = jax.vjp(
                lambda params: loss_of(stop_frozen(config, params), state.buffers, state.carry, batch, key),
                state.optimized_params,
                has_aux=True,
            )
        with jax.named_scope("backward"):
            (grads,) = backward(jnp.ones_like(loss))
    # JAX's gradient of a complex parameter mirrors the steepest direction.
    grads, weight = optax.tree.conj(grads), jnp.asarray(rest[0] if rest else 1, jnp.float32)
    if config.accumulation_steps > 1:
        loss, metrics, grads = _scaled(weight, (loss, metrics, grads))
    found = (weight, loss, metrics), grads
    sums = found if sums is None else optax.tree.add(sums, found)
    return state._replace(carry=carry, buffers=buffers), sums


def _scaled(factor: jax.Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: (factor * x).astype(x.dtype), tree)


def _averaged(
    config: TrainingConfig, mean: Params, newest: Params, step: jax.Array, schedule: ScheduleState
) -> Params:
    """The average after `step`, from that before it. Until averaging has started, it is the newest."""
    if config.averaging == "ema":
        # With Adam's bias correction, so that the initial weights have no share.
        count, share = step, (1 - config.ema_decay) / -jnp.expm1(step * math.log(config.ema_decay))
    else:
        count = step - schedule.average_start
        share = 1 / jnp.maximum(count, 1)
    return jax.tree.map(
        lambda old, new: jnp.where(count > 1, old + share * (new - old), new).astype(new.dtype), mean, newest
    )


def _layer_norms(grads: Params, updates: Params) -> dict[str, jax.Array]:
    """A layer is the parameters that share a parent in the tree."""
    layers = collections.defaultdict(list)
    for kind, tree in (("grad_norm", grads), ("update_norm", updates)):
        for path, leaf in jax.tree.leaves_with_path(tree):
            name = path_name(path).removesuffix(".value")  # as NNX ends every path
            layers[f"{kind}/{name.rpartition('.')[0] or name or 'all'}"].append(leaf)
    return {name: optax.tree.norm(leaves) for name, leaves in layers.items()}


def _keys(config: TrainingConfig) -> jax.Array:
    """One key for the weights, and one for the steps."""
    return jax.random.split(jax.random.key(config.seed))
