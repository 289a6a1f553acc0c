"""The training loop."""

import dataclasses
import json
import logging
import math
import sys
from typing import Any

import jax
import numpy as np

from seqjax.cells.precision import mixed_precision
from seqjax.errors import Diverged, UsageError, described
from seqjax.strict_json import to_json
from seqjax.training import evaluation
from seqjax.training.checkpoints import Checkpoints, Progress
from seqjax.training.collectives import all_gather, on_every_process, on_first_process
from seqjax.training.config import TrainingConfig
from seqjax.training.devices import determinism_options
from seqjax.training.divergence import describe_divergence
from seqjax.training.metrics import Metrics, checked_metrics
from seqjax.training.metrics_log import Row
from seqjax.training.optimizers import learning_rate
from seqjax.training.parallel import DataParallel
from seqjax.training.profiling import Profiler
from seqjax.training.reporting import Reporter
from seqjax.training.schedule_state import ScheduleState, schedule_state
from seqjax.training.step import MetricAccumulator, TrainState
from seqjax.training.stepper import Stepper
from seqjax.training.task import Task

_log = logging.getLogger(__name__)

# Processes must stop at the same step, and asking each other makes them wait.
_STEPS_BETWEEN_POLLS = 10


def validate_start(
    task: Task, parallel: DataParallel, checkpoints: Checkpoints, state: TrainState, reporter: Reporter
) -> tuple[TrainState, Progress]:
    """Validates and saves step 0, so that the starting weights can be the best checkpoint.

    Its row is reported after step 1, which finds the loss and gradient of those weights.
    """
    fitted, metrics = _validate(task, parallel, state, 0)
    row = validation_row(metrics)
    if not math.isfinite(metrics["loss"]):  # Initial weights may overflow on a long text, and yet train.
        return state, Progress(last_row=to_json(row))
    reporter.texts(0, parallel, fitted)
    progress = Progress(
        best_step=0,
        best_metric=_selection_metric(task, metrics),
        starting_loss=metrics["loss"],
        last_row=to_json(row),
    )
    on_first_process(checkpoints.save, parallel.gather_state(fitted), progress)
    return fitted, progress


def run_steps(
    task: Task,
    parallel: DataParallel,
    stepper: Stepper,
    profiler: Profiler,
    checkpoints: Checkpoints,
    state: TrainState,
    progress: Progress,
    reporter: Reporter,
    signals: list[int],
) -> None:
    """Trains from `progress` until the last step or early stopping (both validated), or a signal. All save.

    A step's row is reported before its checkpoint is saved, so that a checkpoint never lacks its rows.
    Only the first process reports and saves.
    """
    config = task.config
    assert config.steps and config.eval_every and config.checkpoint_every
    schedule = schedule_state(config, progress.history)
    rate = jax.jit(lambda step: learning_rate(config, step))
    progress = dataclasses.replace(
        progress, decay_start=config.decay_start() if config.schedule == "wsd" else None
    )
    poll_every = 1 if jax.process_count() == 1 else _STEPS_BETWEEN_POLLS
    stopwatch, tokens, since = stepper.stopwatch, 0, progress.seconds
    for step in range(progress.step + 1, config.steps + 1):
        if _should_stop_early(config, progress):
            _log.info("Early stopping: %d validations found no better model (--patience).", config.patience)
            return
        if step in profiler.steps[:1]:
            with stopwatch.paused():
                profiler.start()
        state, count = stepper.take(state, step, schedule, profiler if step in profiler.steps else None)
        if step in profiler.steps[-1:]:
            with stopwatch.paused():
                profiler.close()
        tokens += count

        last = step == config.steps
        stopping = step % poll_every == 0 and any(all_gather(bool(signals)))
        validating = last or step % config.eval_every == 0
        logging = validating or config.logs_at(step)
        saving = last or stopping or step % config.checkpoint_every == 0 or step == progress.decay_start
        start = progress.last_row if step == 1 else None
        if not (logging or saving or start):
            continue

        stopwatch.pause()  # It waits for an accelerator, as the steps in between do not.
        train_metrics = parallel.to_host(state.train_metrics)
        if train_metrics.first_bad_step:
            raise _diverged("loss or its gradient", int(train_metrics.first_bad_step), config, checkpoints)
        row = {
            "step": step,
            **train_metrics.means(),
            f"{stepper.unit}_per_second": tokens / (stopwatch.seconds - since),
            "seconds": stopwatch.seconds,
        }
        if not config.uses_optax:
            row["learning_rate"] = float(np.asarray(rate(step - 1)) * schedule.lr_scale)
        if start:
            reporter.row(row | {"step": 0, "seconds": 0.0} | json.loads(start))
            progress = dataclasses.replace(progress, last_row=None)
        if logging:
            if validating:
                state, metrics = _validate(task, parallel, state, step)
                row |= validation_row(metrics)
                if not math.isfinite(row["valid_loss"]):
                    raise _diverged("validation loss", step, config, checkpoints)
                reporter.texts(step, parallel, state)
                progress = _after_validation(config, progress, step, _selection_metric(task, metrics))
                schedule = _announced(schedule, schedule_state(config, progress.history))
                last = last or _should_stop_early(config, progress)
                saving = saving or last or progress.best_step == step
            reporter.row(row)
            progress = dataclasses.replace(progress, last_row=to_json(row))
            empty = parallel.replicate(MetricAccumulator.empty(train_metrics.others))
            state, tokens, since = state._replace(train_metrics=empty), 0, stopwatch.seconds
        if saving:
            progress = dataclasses.replace(progress, step=step, seconds=stopwatch.seconds)
            _save(parallel.gather_state(state), progress, config, checkpoints)
        if stopping:
            return
        stopwatch.resume()


def has_ended(config: TrainingConfig, progress: Progress) -> bool:
    return progress.step >= (config.steps or 1) or _should_stop_early(config, progress)


def validation_row(metrics: Metrics) -> Row:
    return {f"valid_{name}": value for name, value in metrics.items() if not isinstance(value, str)}


def check_ending(task: Task, progress: Progress) -> None:
    """Raises if the run ended at a loss that shows it to have diverged, whatever its best checkpoint."""
    if progress.last_row and (
        losses := describe_divergence(json.loads(progress.last_row), progress.starting_loss, task.max_loss)
    ):
        raise Diverged(
            f"the run has diverged: it ends at step {progress.step} with {losses}. {_advice(task.config)}"
        )


def _validate(task: Task, parallel: DataParallel, state: TrainState, step: int) -> tuple[TrainState, Metrics]:
    """On all devices. Every process goes on from the figures of process 0, and from what that has fitted."""
    config, name = task.config, "evaluate" if type(task).validate is Task.validate else "validate"

    def validate_here(whole: Any) -> tuple[Any, Metrics]:
        options = determinism_options(config)
        with mixed_precision(config.dtype), evaluation.on_devices(parallel.devices, whole, options) as packed:
            params, own = task._packing.unpack(*packed)
            found = task.validate(params, own, step)
        if not (isinstance(found, tuple) and len(found) == 2):
            raise UsageError(
                f"{type(task).__name__}.validate returned {described(found)}; expected (state, metrics)"
            )
        fitted = task._packing.pack(params, found[0], name)[1]["state"]
        return [*map(np.asarray, jax.tree.leaves(fitted))], checked_metrics(
            found[1], f"{type(task).__name__}.{name}"
        )

    leaves, metrics = on_every_process(validate_here, (parallel.whole_params(state), state.buffers))
    fitted = jax.tree.unflatten(jax.tree.structure(state.buffers["state"]), parallel.replicate(leaves))
    return state._replace(buffers=state.buffers | {"state": fitted}), metrics


def _selection_metric(task: Task, metrics: Metrics) -> float:
    """One that is undefined, as a correlation with constant outputs is, loses to any other."""
    value = float(task.selection_metric(metrics))
    return value if math.isfinite(value) else math.copysign(sys.float_info.max, -1 if value < 0 else 1)


def _save(state: TrainState, progress: Progress, config: TrainingConfig, checkpoints: Checkpoints) -> None:
    # A user's optimiser or state may start a minimum at infinity.
    checked = state._replace(
        train_metrics=None, buffers=None, optimizer=None if config.uses_optax else state.optimizer
    )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(checked)):
        raise _diverged("model's state", progress.step, config, checkpoints)
    on_first_process(checkpoints.save, state, progress)


def _announced(old: ScheduleState, new: ScheduleState) -> ScheduleState:
    if new.lr_scale != old.lr_scale:
        _log.info("Validation has plateaued, so the learning rate is reduced.")
    if new.average_start != old.average_start:
        _log.info("Validation has plateaued, so weight averaging starts (NT-ASGD).")
    return new


def _after_validation(
    config: TrainingConfig, progress: Progress, step: int, selection_metric: float
) -> Progress:
    assert config.eval_every
    # The last step's validation is left out unless it is due, so that a longer run can go on from it.
    if config.adapts_to_validation and step % config.eval_every == 0:
        progress = dataclasses.replace(progress, history=[*progress.history, selection_metric])
    if progress.best_metric is None or selection_metric < progress.best_metric:
        return dataclasses.replace(
            progress, best_step=step, best_metric=selection_metric, validations_since_best=0
        )
    return dataclasses.replace(progress, validations_since_best=progress.validations_since_best + 1)


def _should_stop_early(config: TrainingConfig, progress: Progress) -> bool:
    return 0 < config.patience <= progress.validations_since_best


def _diverged(what: str, step: int, config: TrainingConfig, checkpoints: Checkpoints) -> Diverged:
    saved = on_first_process(checkpoints.steps)
    kept = f"The last good checkpoint, of step {saved[-1]}, is kept" if saved else "No checkpoint was saved"
    return Diverged(
        f"the run has diverged: the {what} is not finite (NaN or infinite) at step {step}. {kept}. "
        + _advice(config)
    )


def _advice(config: TrainingConfig) -> str:
    if config.uses_optax:
        return "In a new --workdir, try an optimiser with a lower rate, or with optax.clip_by_global_norm"
    clipping = "" if config.clip_norm else ", or --clip_norm=1"
    return f"In a new --workdir, try a --learning_rate below {config.learning_rate:g}{clipping}"
