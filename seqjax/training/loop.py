"""The training loop."""

import dataclasses
import json
import logging
import math
import time
from collections.abc import Callable

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.errors import Diverged
from seqjax.strict_json import to_json
from seqjax.training.checkpoints import Checkpoints, Position
from seqjax.training.config import TrainingConfig
from seqjax.training.control import Control, control
from seqjax.training.divergence import blow_up
from seqjax.training.metrics_log import Row
from seqjax.training.optimizers import learning_rate
from seqjax.training.parallel import DataParallel
from seqjax.training.processes import highest_of_all, on_first_process
from seqjax.training.step import Tally, TrainState
from seqjax.training.stepper import Stepper
from seqjax.training.task import Metrics, Task

_log = logging.getLogger(__name__)

# Processes must stop at the same step, and asking each other makes them wait.
_STEPS_BETWEEN_POLLS = 10


def validate_start(task: Task, checkpoints: Checkpoints, state: TrainState) -> tuple[TrainState, Position]:
    """Validates and saves step 0, so that the starting weights can be the best checkpoint.

    Its row is reported after step 1, which finds the loss and gradient of those weights.
    """
    fitted, metrics = on_first_process(_validate, task, state.params)
    row = {f"valid_{name}": value for name, value in metrics.items()}
    if not math.isfinite(metrics["loss"]):  # Training may yet tame weights that overflow on a long text.
        return state, Position(last_row=to_json(row))
    state = state if fitted is None else state._replace(params=fitted)
    position = Position(
        best_step=0, best_badness=task.badness(metrics), starting_loss=metrics["loss"], last_row=to_json(row)
    )
    on_first_process(checkpoints.save, state, position)
    return state, position


def run_steps(
    task: Task,
    config: TrainingConfig,
    parallel: DataParallel,
    stepper: Stepper,
    checkpoints: Checkpoints,
    state: TrainState,
    position: Position,
    report: Callable[[Row], None],
    signals: list[int],
) -> None:
    """Trains from `position` to the last step or an early stop, which are validated, or a signal. All save.

    A step's row is reported before its checkpoint is saved, so that a checkpoint never lacks its rows.
    Only the first process validates, reports and saves.
    """
    assert config.steps and config.eval_every and config.log_every and config.checkpoint_every
    state, steer = parallel.spread(state), control(config, position.history)
    rate = jax.jit(lambda step: learning_rate(config, step))
    poll_every = 1 if jax.process_count() == 1 else _STEPS_BETWEEN_POLLS
    started, tokens, since = time.monotonic() - position.seconds, 0, time.monotonic()
    for step in range(position.step + 1, config.steps + 1):
        if _out_of_patience(config, position):
            _log.info("Stopped early: %d validations found no better model (--patience).", config.patience)
            return
        state, count = stepper.take(state, step, steer)
        tokens += count

        last = step == config.steps
        stopping = step % poll_every == 0 and highest_of_all(len(signals)) > 0
        validating = last or step % config.eval_every == 0
        logging = validating or step % config.log_every == 0
        saving = last or stopping or step % config.checkpoint_every == 0
        start = position.last_row if step == 1 else None
        if not (logging or saving or start):
            continue

        tally = jax.device_get(parallel.one_copy(state.tally))  # The loop's only wait for an accelerator.
        paused = time.monotonic()
        if tally.first_bad_step:
            raise _diverged("loss or its gradient", int(tally.first_bad_step), config, checkpoints)
        row = {
            "step": step,
            "loss": float(tally.loss / tally.steps),
            "grad_norm": float(tally.grad_norm / tally.steps),
            "learning_rate": float(np.asarray(rate(step - 1)) * steer.rate_scale),
            "tokens_per_second": tokens / (paused - since),
            "seconds": paused - started,
        }
        if start:
            on_first_process(report, row | {"step": 0, "seconds": 0.0} | json.loads(start))
            position = dataclasses.replace(position, last_row=None)
        if logging:
            if validating:
                fitted, metrics = on_first_process(_validate, task, parallel.one_copy(state.params))
                state = state if fitted is None else state._replace(params=parallel.copy(fitted))
                row |= {f"valid_{name}": value for name, value in metrics.items()}
                if not math.isfinite(row["valid_loss"]):
                    raise _diverged("validation loss", step, config, checkpoints)
                position = _after_validation(config, position, step, task.badness(metrics))
                steer = _announced(steer, control(config, position.history))
                last = last or _out_of_patience(config, position)
                saving = saving or last or position.best_step == step
            on_first_process(report, row)
            position = dataclasses.replace(position, last_row=to_json(row))
            state, tokens, since = state._replace(tally=parallel.copy(Tally.empty())), 0, paused
        if saving:
            position = dataclasses.replace(position, step=step, seconds=time.monotonic() - started)
            _save(parallel.collect(state), position, config, checkpoints)
        if stopping:
            return
        since += time.monotonic() - paused


def has_ended(config: TrainingConfig, position: Position) -> bool:
    return position.step >= (config.steps or 1) or _out_of_patience(config, position)


def check_ending(config: TrainingConfig, position: Position) -> None:
    """Raises if the run ended at a loss that shows it to have diverged, whatever its best checkpoint."""
    if position.last_row and (losses := blow_up(json.loads(position.last_row), position.starting_loss)):
        raise Diverged(
            f"the run has diverged: it ends at step {position.step} with {losses}. {_advice(config)}"
        )


def _validate(task: Task, params: Params) -> tuple[Params | None, Metrics]:
    """Parameters that are unchanged need not travel."""
    fitted, metrics = task.validate(params)
    return None if fitted is params else fitted, metrics


def _save(state: TrainState, position: Position, config: TrainingConfig, checkpoints: Checkpoints) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
        raise _diverged("model's state", position.step, config, checkpoints)
    on_first_process(checkpoints.save, state, position)


def _announced(old: Control, new: Control) -> Control:
    if new.rate_scale != old.rate_scale:
        _log.info("Validation has stalled, so the learning rate is cut.")
    if new.average_start != old.average_start:
        _log.info("Validation has stalled, so the weights are averaged from here on.")
    return new


def _after_validation(config: TrainingConfig, position: Position, step: int, badness: float) -> Position:
    assert config.eval_every
    # The last step's validation is left out unless it is due, so that a longer run can go on from it.
    if config.heeds_validation and step % config.eval_every == 0:
        position = dataclasses.replace(position, history=[*position.history, badness])
    if position.best_badness is None or badness < position.best_badness:
        return dataclasses.replace(position, best_step=step, best_badness=badness, validations_since_best=0)
    return dataclasses.replace(position, validations_since_best=position.validations_since_best + 1)


def _out_of_patience(config: TrainingConfig, position: Position) -> bool:
    return 0 < config.patience <= position.validations_since_best


def _diverged(what: str, step: int, config: TrainingConfig, checkpoints: Checkpoints) -> Diverged:
    saved = on_first_process(checkpoints.steps)
    kept = f"The last good checkpoint, of step {saved[-1]}, is kept" if saved else "No checkpoint was saved"
    return Diverged(
        f"the run has diverged: the {what} is not finite (NaN or infinite) at step {step}. {kept}. "
        + _advice(config)
    )


def _advice(config: TrainingConfig) -> str:
    clipping = "" if config.clip_norm else ", or --clip_norm=1"
    return f"In a new --workdir, try a --learning_rate below {config.learning_rate:g}{clipping}"
