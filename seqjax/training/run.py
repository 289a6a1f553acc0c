"""A run from start to end: claim its directory, start or resume, train, and score the best checkpoint."""

import contextlib
import functools
import logging
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from seqjax import plan
from seqjax.cells.base import Params
from seqjax.cells.precision import mixed_precision
from seqjax.errors import Diverged, Interrupted, UsageError, disk_full_error
from seqjax.memory import check_fits
from seqjax.models import trust
from seqjax.models.config import RecurrentConfig
from seqjax.strict_json import to_json
from seqjax.training import evaluation
from seqjax.training.checkpoints import Checkpoints, Progress
from seqjax.training.collectives import all_gather, check_agreement, on_every_process, on_first_process
from seqjax.training.config import TrainingConfig
from seqjax.training.curves import draw_curves
from seqjax.training.devices import determinism_options, on_device
from seqjax.training.divergence import describe_divergence
from seqjax.training.finished import flagfile, restore_assets, stored_result, write_result
from seqjax.training.loop import check_ending, has_ended, run_steps, validate_start
from seqjax.training.metrics_log import MetricsLog, Row, logged_rows
from seqjax.training.optimizers import with_fingerprint
from seqjax.training.parallel import DataParallel
from seqjax.training.progress_bar import show_progress
from seqjax.training.record import check_resumable, config_fingerprint, make_record, warn_if_not_reproducible
from seqjax.training.roles import find_roles
from seqjax.training.run_directory import RunDirectory
from seqjax.training.schedule_state import schedule_state
from seqjax.training.signals import deferred_signals
from seqjax.training.source import describe_source
from seqjax.training.step import TrainState, compiler_options, initial_state
from seqjax.training.stepper import Stepper
from seqjax.training.task import Data, Metrics, Task

OnLog: TypeAlias = Callable[[Row], None] | None

_log = logging.getLogger(__name__)


def train(
    task: Task,
    config: TrainingConfig,
    run: RunDirectory,
    starting_params: Callable[[Params], Params] | None = None,
    on_log: OnLog = None,
) -> dict[str, Any]:
    """Trains `task` on all devices, or goes on training it, and returns the contents of result.json.

    `config` has its defaults filled in. `starting_params` replaces the initial ones, unless the run resumes.
    `on_log` is called with each row that is logged.
    """
    checkpoints = Checkpoints(run.path, run.check_claim)

    def init(key: jax.Array) -> Params:
        return task.init(key)[0]

    def first_loss(params: Params) -> jax.Array:
        key = jax.random.key(0)
        return task.loss(params, task.init(key)[1], task.batch(0, np.arange(config.batch_size)), key)[0]

    config = with_fingerprint(config, init)
    roles = on_every_process(find_roles, config, init, first_loss, run.pinned())
    init_state = functools.partial(initial_state, task.init, config, roles)

    def start() -> tuple[Progress, list[Any]]:
        progress = checkpoints.latest()
        if checkpoints.steps():
            _log.info("Resuming the run in %s from step %d.", run.path, progress.step)
            return progress, jax.tree.leaves(checkpoints.restore(progress.step, abstract_state))
        _log.info("Starting a run in %s.", run.path)
        return progress, jax.tree.leaves(_starting_state(init_state, config, starting_params))

    def needs_step_0() -> bool:
        return not checkpoints.steps() and run.pinned().get("validates_step_0", True)

    @mixed_precision(config.dtype)
    def finish() -> dict[str, Any]:
        check_ending(config, checkpoints.latest())
        best_step, params = checkpoints.best_params(abstract_state.params)
        _log.info("Scoring the best checkpoint, of step %d.", best_step)
        own = jax.local_devices(backend=device.platform)
        with evaluation.on_devices(own, params, determinism_options(config)) as params:
            return write_result(run, {"step": best_step, **task.score(params, run)})

    with on_device(config) as device, _explaining_a_full_disk(run), contextlib.ExitStack() as held:
        if jax.process_count() > 1:
            check_agreement(config_fingerprint(task, config))
        result = on_first_process(_claim, held, task, config, run)
        _remember_cell(config)
        if result:
            return result
        devices, abstract_state = jax.devices(device.platform), jax.eval_shape(init_state)
        parallel = DataParallel(devices, config, abstract_state)
        remedy = "--hidden_size, --num_layers or --embedding_size"
        remedy += ", or give --fsdp" if devices[1:] and not config.fsdp else ""
        check_fits(
            parallel.bytes_on_each_device(), "the model, its gradients and its optimiser", remedy, device
        )
        with deferred_signals() as signals:
            progress, leaves = on_first_process(start)
            state = parallel.shard_state(jax.tree.unflatten(jax.tree.structure(abstract_state), leaves))
            del leaves  # The host's copy.
            stepper, schedule = (
                Stepper(task, config, parallel, roles),
                schedule_state(config, progress.history),
            )
            plans = stepper.plans(state, schedule)
            record = on_first_process(_announce, task, config, run, abstract_state.params, devices, plans)
            # Before anything is written, so that smaller sizes can be tried in the same directory.
            if not has_ended(config, progress):
                on_every_process(stepper.check, state, progress.step + 1, schedule)
            on_first_process(_set_up, task, config, run, record)
            with _reporting(config, run, progress, on_log) as report:
                if on_first_process(needs_step_0):
                    state, progress = validate_start(task, config, parallel, checkpoints, state)
                run_steps(task, config, parallel, stepper, checkpoints, state, progress, report, signals)
        if signal_number := max(all_gather(signals[0] if signals else 0)):
            raise Interrupted(on_first_process(_how_to_resume, task, config, run), signal_number)
        return on_first_process(finish)


def fit_closed_form(
    data: Data,
    config: TrainingConfig,
    run: RunDirectory,
    fit: Callable[[], tuple[Params, dict[str, Metrics]]],
    device: Any = None,
) -> dict[str, Any]:
    """As `train`, for a model that is fitted without gradient steps (closed form), and logged as one step.

    `fit` gives its arrays by name, and its scores on "train" and on each held-out split. `device` is where it
    computes, if not on the chosen one.
    """
    if jax.process_count() > 1:
        raise UsageError("this model is fitted without steps, in one process. Leave out --coordinator")
    with on_device(config) as chosen, _explaining_a_full_disk(run), contextlib.ExitStack() as held:
        result = _claim(held, data, config, run)
        _remember_cell(config)
        if result:
            return result
        _log.info("Starting a run in %s.", run.path)
        _set_up(data, config, run, make_record(data, config, [device or chosen], None))
        started, checkpoints = time.monotonic(), Checkpoints(run.path, run.check_claim)
        params, scores = fit()
        row = {"step": 1, "loss": scores.pop("train")["loss"], "seconds": time.monotonic() - started}
        row |= {f"valid_{name}": value for name, value in scores["valid"].items()}
        if losses := describe_divergence(row, None):
            raise Diverged(f"the fit has diverged, with {losses}. Try a smaller model")
        run.check_claim()
        with contextlib.closing(MetricsLog(run, 0)) as log:
            log.append(row)
        run.write("curves.png", draw_curves(list(logged_rows(run)), 1))
        if not checkpoints.steps():
            checkpoints.save(TrainState(params), Progress(1, row["seconds"], best_step=1))
        return write_result(run, {"step": 1, **scores})


def program() -> list[str]:
    """How this user calls seqjax."""
    return ["seqjax"] if shutil.which("seqjax") else [sys.executable, "-m", "seqjax"]


def _starting_state(
    init_state: Callable[[], TrainState],
    config: TrainingConfig,
    starting_params: Callable[[Params], Params] | None,
) -> TrainState:
    """On the host. With FSDP one device may not hold it all, so the optimiser's part is made by itself."""

    def compute(part: Callable[[TrainState], Any]) -> Any:
        return jax.jit(lambda: part(init_state()), compiler_options=compiler_options(config))()

    state = compute(lambda state: state._replace(optimizer=None) if config.fsdp else state)
    state = state if starting_params is None else state.starting_from(starting_params(state.params))
    state = jax.device_get(state)
    if config.fsdp:
        state = state._replace(optimizer=jax.device_get(compute(lambda state: state.optimizer)))
    return state


def _claim(held: contextlib.ExitStack, data: Data, config: TrainingConfig, run: RunDirectory) -> Any:
    """Takes the directory, unless it holds a different run, and returns the result if there is one."""
    held.enter_context(run.claim())
    held.enter_context(_noting_divergence(run))
    if (record := run.record()) is None:
        return None
    checkpoints, result = Checkpoints(run.path), run.path / "result.json"
    check_resumable(run.path, record, data, config)
    if not checkpoints.steps():
        if result.exists() and config.steps:
            raise UsageError(
                f"the run in {run.path} has a result, but its checkpoints are missing. Restore them from a "
                f"copy, or delete {result} to train again from the start"
            )
        return None
    is_damaged = checkpoints.newest_is_damaged()
    was_whole = not restore_assets(run, record, data)
    if is_damaged:
        result.unlink(missing_ok=True)
        checkpoints.set_newest_aside()
    if record["settings"]["steps"] != config.steps or not result.exists():
        return None
    return stored_result(run, config, was_whole)


def _remember_cell(config: TrainingConfig) -> None:
    if isinstance(config, RecurrentConfig):
        trust.remember(config.cell)


def _announce(
    task: Task,
    config: TrainingConfig,
    run: RunDirectory,
    params: Params,
    devices: list[Any],
    plans: list[plan.Plan],
) -> dict[str, Any]:
    """Says what is about to run, and returns its record."""
    implementation = plan.describe(plans) or None
    record = make_record(task, config, devices, implementation)
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    where = (
        devices[0].device_kind if len(devices) == 1 else f"{len(devices)} {devices[0].device_kind} devices"
    )
    how = f" with the {implementation} implementation" if implementation else ""
    _log.info(f"{size:,} parameters, {'sharded over' if config.fsdp and devices[1:] else 'on'} {where}{how}.")
    for note in plan.notes(plans):
        _log.info("%s.", note)
    if config.chunk_size and not implementation:
        _log.warning("--chunk_size does nothing here, since the model runs no recurrent layer by unroll.")
    if spare := -config.batch_size % len(devices):
        _log.info(
            "--batch_size=%d is padded with %d unused rows, to shard it evenly.", config.batch_size, spare
        )
    if (earlier := run.record()) is not None:
        warn_if_not_reproducible(earlier, record)
    return record


def _how_to_resume(task: Task, config: TrainingConfig, run: RunDirectory) -> str:
    flags = [f"--flagfile={run.path / 'flags.cfg'}", f"--workdir={run.path}"]
    command, step = shlex.join([*program(), task.command, *flags]), Checkpoints(run.path).latest().step
    how = "repeat the call from Python" if config.uses_optax else f"run:\n  {command}"
    return f"Saved step {step:,} of {config.steps:,}. To resume, {how}"


def _set_up(data: Data, config: TrainingConfig, run: RunDirectory, record: dict[str, Any]) -> None:
    checkpoints, assets = Checkpoints(run.path), data.assets()
    checkpoints.tidy()
    (run.path / "result.json").unlink(missing_ok=True)
    # What the weights were trained with stays as it is.
    earlier = run.existing_record() if checkpoints.steps() else {}
    if earlier.get("assets"):
        assets = {}
    record = record | {
        "assets": earlier.get("assets") or {name: run.sha256_of(each) for name, each in assets.items()},
        "cell_outputs": earlier.get("cell_outputs") or record["cell_outputs"],
        "source": earlier.get("source")
        if earlier
        else config.init_from and describe_source(config.init_from),
        "pinned": run.pinned(),
    }
    files = {"flags.cfg": flagfile(config), **assets}
    # run.json comes first in a new run, to mark the directory as a run's, and later after what it lists.
    own = {"run.json": to_json(record, indent=2)}
    for name, content in (files | own if earlier else own | files).items():
        run.write(name, content)


@contextlib.contextmanager
def _reporting(
    config: TrainingConfig, run: RunDirectory, progress: Progress, on_log: OnLog
) -> Iterator[Callable[[Row], None]]:
    """Yields what the first process does with each row. The curves are drawn however training ends."""
    assert config.steps
    outputs: list[Callable[[Row], None]] = []

    def draw() -> None:
        if rows := list(logged_rows(run)):
            run.write("curves.png", draw_curves(rows, Checkpoints(run.path).latest().best_step))

    def begin(steps: int) -> None:
        opened.callback(draw)
        log = opened.enter_context(contextlib.closing(MetricsLog(run, progress.step, progress.last_row)))
        outputs.extend(
            filter(None, [log.append, opened.enter_context(show_progress(progress.step, steps)), on_log])
        )

    def report(row: Row) -> None:
        run.check_claim()
        for output in outputs:
            output(row)

    with contextlib.ExitStack() as opened:
        on_first_process(begin, config.steps)
        yield report
        on_first_process(opened.close)


@contextlib.contextmanager
def _noting_divergence(run: RunDirectory) -> Iterator[None]:
    """In run.json, by which a report tells the run from one that is still training."""
    try:
        yield
    except Diverged as error:
        if "run.json" in run.written:
            run.write("run.json", to_json(run.existing_record() | {"diverged": str(error)}, indent=2))
        raise


@contextlib.contextmanager
def _explaining_a_full_disk(run: RunDirectory) -> Iterator[None]:
    try:
        yield
    except (OSError, UsageError) as error:
        if (cause := disk_full_error(error)) is None:
            raise
        steps = Checkpoints(run.path).steps()
        raise OSError(
            f"there is no room to write in {run.path} ({cause.strerror}). Free some, and the same command "
            + (f"resumes from step {steps[-1]:,}" if steps else "starts again")
        ) from error
