"""A run from start to end: claim its directory, start or resume, train, and score the best checkpoint."""

import contextlib
import functools
import logging
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

import jax

from seqjax.cells.base import Params
from seqjax.errors import Interrupted
from seqjax.strict_json import to_json
from seqjax.training.checkpoints import Checkpoints, Position
from seqjax.training.config import TrainingConfig
from seqjax.training.curves import draw_curves
from seqjax.training.devices import on_device
from seqjax.training.loop import run_steps
from seqjax.training.metrics_log import MetricsLog
from seqjax.training.progress import show_progress
from seqjax.training.record import check_resumable, make_record
from seqjax.training.run_directory import RunDirectory
from seqjax.training.signals import deferred_signals
from seqjax.training.step import TrainState, initial_state
from seqjax.training.task import Data, Metrics, Task

_log = logging.getLogger(__name__)


def train(
    task: Task,
    config: TrainingConfig,
    run: RunDirectory,
    starting_params: Callable[[Params], Params] | None = None,
) -> dict[str, Any]:
    """Trains `task`, or goes on training it, and returns the contents of result.json.

    `config` has its defaults filled in. `starting_params` replaces fresh ones, unless the run resumes.
    """
    with on_device(config) as device, run.claim():
        checkpoints, record = Checkpoints(run.path), run.record()
        position = checkpoints.latest()
        if _has_finished(task, config, run, position):
            return run.read_json("result.json")

        fresh_state = functools.partial(initial_state, task.init, config)
        like = jax.eval_shape(fresh_state)
        evaluator = task.evaluator(like.params)
        size = sum(leaf.size for leaf in jax.tree.leaves(like.params))
        how = f" with the {evaluator} evaluator" if evaluator else ""
        _log.info("%s parameters, on %s%s.", f"{size:,}", device.device_kind, how)

        if record is not None and record["evaluator"] != evaluator:
            _log.warning(
                "The run began with the %s evaluator, which rounds differently.", record["evaluator"]
            )

        with deferred_signals() as signals:
            _set_up(task, config, run, make_record(task, config, device, evaluator))
            if position.step:
                _log.info("Resuming the run in %s from step %d.", run.path, position.step)
                state = checkpoints.restore(position.step, like)
            else:
                _log.info("Starting a run in %s.", run.path)
                state = jax.jit(fresh_state)()
                if starting_params is not None:
                    state = state.starting_from(starting_params(state.params))
            _train_and_log(task, config, run, state, position, signals)
        if signals:
            raise _interrupted(task, config, run, signals[0])

        best_step, params = checkpoints.best_params(like.params)
        _log.info("Scoring the best checkpoint, of step %d.", best_step)
        run.write("result.json", to_json({"step": best_step, **task.score(params, run)}, indent=2))
        return run.read_json("result.json")


def fit_at_once(
    data: Data,
    config: TrainingConfig,
    run: RunDirectory,
    fit: Callable[[], tuple[Params, dict[str, Metrics]]],
) -> dict[str, Any]:
    """As `train`, for a model that is counted or solved for, which is logged as one step.

    `fit` gives its arrays by name, and its scores on "train" and on each held-out split.
    """
    with on_device(config) as device, run.claim():
        checkpoints = Checkpoints(run.path)
        if not _has_finished(data, config, run, checkpoints.latest()):
            _log.info("Starting a run in %s.", run.path)
            _set_up(data, config, run, make_record(data, config, device, None))
            started = time.monotonic()
            params, scores = fit()
            row = {"step": 1, "loss": scores.pop("train")["loss"], "seconds": time.monotonic() - started}
            with contextlib.closing(MetricsLog(run, 0)) as log:
                log.append(row | {f"valid_{name}": value for name, value in scores["valid"].items()})
                run.write("curves.png", draw_curves(log.rows, 1))
            if not checkpoints.steps():
                checkpoints.save(TrainState(params), Position(1, row["seconds"], best_step=1))
            run.write("result.json", to_json({"step": 1, **scores}, indent=2))
        return run.read_json("result.json")


def _has_finished(data: Data, config: TrainingConfig, run: RunDirectory, position: Position) -> bool:
    """Raises if the directory holds a different run."""
    if (record := run.record()) is None:
        return False
    check_resumable(run.path, record, data, config, position.step)
    finished = record["settings"]["steps"] == config.steps and (run.path / "result.json").exists()
    if finished:
        _log.info("The run in %s has finished already.", run.path)
    return finished


def _interrupted(task: Task, config: TrainingConfig, run: RunDirectory, signal_number: int) -> Interrupted:
    program = ["seqjax"] if shutil.which("seqjax") else [sys.executable, "-m", "seqjax"]
    flags = [f"--flagfile={run.path / 'flags.cfg'}", f"--workdir={run.path}"]
    command, step = shlex.join([*program, task.command, *flags]), Checkpoints(run.path).latest().step
    return Interrupted(
        f"Saved step {step:,} of {config.steps:,}. To resume, run:\n  {command}", signal_number
    )


def _set_up(data: Data, config: TrainingConfig, run: RunDirectory, record: dict[str, Any]) -> None:
    (run.path / "result.json").unlink(missing_ok=True)
    # run.json comes first: it is what marks the directory as a run's.
    run.write("run.json", to_json(record, indent=2))
    for name, content in {"flags.cfg": "\n".join([*config.as_flags(), ""]), **data.assets()}.items():
        run.write(name, content)
    Checkpoints(run.path).tidy()


def _train_and_log(
    task: Task,
    config: TrainingConfig,
    run: RunDirectory,
    state: TrainState,
    position: Position,
    signals: list[int],
) -> None:
    assert config.steps
    with contextlib.closing(MetricsLog(run, position.step)) as log:
        try:
            with show_progress(position.step, config.steps) as show:

                def report(row: dict[str, Any]) -> None:
                    log.append(row)
                    show(row)

                run_steps(task, config, run, state, position, report, signals)
        finally:
            if log.rows:
                run.write("curves.png", draw_curves(log.rows, Checkpoints(run.path).latest().best_step))
