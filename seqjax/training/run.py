"""A run from start to end: claim its directory, start or resume, train, and score the best checkpoint."""

import contextlib
import logging
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from seqjax.cells.base import Params
from seqjax.cells.precision import mixed_precision
from seqjax.errors import Diverged, Interrupted, UsageError, described, disk_full_error
from seqjax.memory import check_fits
from seqjax.training import evaluation, starting, task_settings
from seqjax.training.checkpoints import Checkpoints, OtherModel, Progress
from seqjax.training.collectives import all_gather, check_agreement, on_every_process, on_first_process, rank
from seqjax.training.curves import draw_curves
from seqjax.training.devices import determinism_options, find_device, on_device
from seqjax.training.distributed import ProcessConfig, init_distributed
from seqjax.training.divergence import describe_divergence
from seqjax.training.dry_run import describe_run
from seqjax.training.finished import write_result
from seqjax.training.loop import check_ending, has_ended, run_steps, validate_start, validation_row
from seqjax.training.metrics import Metrics, checked_metrics, warn_if_undefined
from seqjax.training.metrics_log import MetricsLog, logged_rows
from seqjax.training.migration.optimizers import weighs_batches
from seqjax.training.parallel import DataParallel
from seqjax.training.preparing import prepared
from seqjax.training.profiling import Profiler
from seqjax.training.record import (
    Identity,
    config_fingerprint,
    make_record,
)
from seqjax.training.reporting import OnLog, Reporter
from seqjax.training.run_directory import RunDirectory
from seqjax.training.schedule_state import schedule_state
from seqjax.training.signals import deferred_signals
from seqjax.training.step import TrainState, compiler_options
from seqjax.training.stepper import Stepper, Traced, trace_task
from seqjax.training.stopwatch import Stopwatch
from seqjax.training.stored import check_source, source_differences
from seqjax.training.task import Task

_SIZES = ("hidden_size", "num_layers", "embedding_size")

_log = logging.getLogger(__name__)


def train(
    task: Task,
    workdir: str | os.PathLike[str] | None = None,
    *,
    on_log: OnLog = None,
    dry_run: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """As `seqjax.train`."""
    processes = {name: flags.pop(name) for name in ProcessConfig().as_dict() if name in flags}
    with init_distributed(ProcessConfig(**processes)):
        task = task_settings.with_flags(task, flags)
        run = RunDirectory.named_by_time(task.command) if workdir is None else RunDirectory(workdir)
        find_device(task.config)
        on_every_process(starting.check_directory, task, run)
        task, identity = prepared(task, run)
        if dry_run:
            return describe_run(task, identity, run)
        with on_device(task.config) as device, _explaining_a_full_disk(run), contextlib.ExitStack() as held:
            if jax.process_count() > 1:
                if not task.takes_steps:
                    raise UsageError(
                        "this model is fitted without steps, in one process. Leave out --coordinator"
                    )
                check_agreement(config_fingerprint(task, identity))
            # A wrong task leaves no directory behind.
            is_new = on_first_process(run.record) is None
            traced = trace_task(task, on_first_process(run.pinned)) if task.takes_steps and is_new else None
            result = on_first_process(starting.claim, held, task, identity, run)
            starting.remember_code(task)
            if task.config.profile and (result or not task.takes_steps):
                _log.warning("--profile: this run has no steps to take. To profile it, give a new --workdir.")
            if not result and task.takes_steps:
                result = _take_steps(
                    task,
                    traced or trace_task(task, on_first_process(run.pinned)),
                    identity,
                    run,
                    device,
                    on_log,
                )
            return task.amend(result or _fit(task, identity, run, device))


def _take_steps(
    task: Task, traced: Traced, identity: Identity, run: RunDirectory, device: Any, on_log: OnLog
) -> dict[str, Any]:
    config, checkpoints = task.config, Checkpoints(run.path, run.check_claim)
    devices, abstract_state = jax.devices(device.platform), jax.eval_shape(traced.init_state)

    def start() -> tuple[Progress, list[Any]]:
        progress = checkpoints.latest()
        if checkpoints.steps():
            _log.info("Resuming the run in %s from step %d.", run.path, progress.step)
            return progress, jax.tree.leaves(checkpoints.restore(progress.step, abstract_state))
        _log.info("Starting a run in %s.", run.path)
        return progress, jax.tree.leaves(_starting_state(task, traced.init_state))

    def needs_step_0() -> bool:
        return not checkpoints.steps() and run.pinned().get("validates_step_0", True)

    def finish() -> dict[str, Any]:
        check_ending(task, checkpoints.latest())
        best_step, *packed = checkpoints.best(task._packing.abstract)
        _log.info("Scoring the best checkpoint, of step %d.", best_step)
        own = jax.local_devices(backend=device.platform)
        with evaluation.on_devices(own, packed, determinism_options(config)) as placed:
            scores = _scores(task, *task._packing.unpack(*placed), run)
        speeds = _speeds(task, *task._packing.unpack(packed[0], packed[1]))
        return write_result(run, {"step": best_step, **scores}, speeds)

    parallel = DataParallel(devices, config, abstract_state)
    sizes = [f"--{name}" for name in _SIZES if hasattr(config, name) or hasattr(task, name)]
    remedy = " or ".join(sizes) or "the model's size"
    remedy += ", or give --fsdp" if devices[1:] and not config.fsdp else ""
    check_fits(parallel.bytes_on_each_device(), "the model, its gradients and its optimiser", remedy, device)
    with deferred_signals() as signals:
        progress, leaves = on_first_process(start)
        state = parallel.shard_state(jax.tree.unflatten(jax.tree.structure(abstract_state), leaves))
        del leaves  # The host's copy.
        stepper = Stepper(task, parallel, traced.roles, weighs_batches(on_first_process(run.pinned)))
        schedule = schedule_state(config, progress.history)
        plans = stepper.plans(state, schedule) or traced.plans
        record = on_first_process(
            starting.announce, task, identity, run, abstract_state.params, devices, plans
        )
        # Before anything is written, so that smaller sizes can be tried in the same directory.
        if not has_ended(config, progress):
            on_every_process(stepper.check, state, progress.step + 1, schedule)
        on_first_process(starting.set_up, task, identity.files, run, record)
        last = (config.steps or 0) if config.profile and rank() == 0 else 0
        reporter = Reporter(task, run, on_log)
        with (
            reporter.opened(progress),
            contextlib.closing(Profiler(run.path, range(progress.step + 1, last + 1))) as profiler,
        ):
            if on_first_process(needs_step_0):
                state, progress = validate_start(task, parallel, checkpoints, state, reporter)
            with stepper.stopwatch.running(progress.seconds):
                run_steps(task, parallel, stepper, profiler, checkpoints, state, progress, reporter, signals)
    if signal_number := max(all_gather(signals[0] if signals else 0)):
        raise Interrupted(on_first_process(starting.how_to_resume, task, identity, run), signal_number)
    return on_first_process(finish)


def _fit(task: Task, identity: Identity, run: RunDirectory, device: Any) -> dict[str, Any]:
    """For a model that has a closed form, and is logged as one step."""
    _log.info("Starting a run in %s.", run.path)
    starting.set_up(task, identity.files, run, make_record(task, identity, [device], None))
    stopwatch, checkpoints = Stopwatch(), Checkpoints(run.path, run.check_claim)
    with stopwatch.running():
        found = stopwatch.pending = task.fit()
    is_pair = isinstance(found, tuple) and len(found) == 2 and isinstance(found[0], dict)
    if not is_pair or not all(hasattr(x, "shape") for part in found for x in dict(part or {}).values()):
        raise UsageError(
            f"{type(task).__name__}.fit returned {described(found)}; expected (params, state), as dicts of "
            "arrays"
        )
    params, state = found
    starting.note_size(run, params)
    training = task.evaluate(params, state, task.splits["train"])
    loss = checked_metrics(training, f"{type(task).__name__}.evaluate")["loss"]
    scores = _scores(task, params, state, run)
    row = {"step": 1, "loss": loss, "seconds": stopwatch.seconds} | validation_row(scores["valid"])
    if losses := describe_divergence(row, None, task.max_loss):
        raise Diverged(f"the fit has diverged, with {losses}. Try a smaller model")
    run.check_claim()
    with contextlib.closing(MetricsLog(run, 0)) as log:
        log.append(row)
    run.write("curves.png", draw_curves(list(logged_rows(run)), 1))
    if not checkpoints.steps():
        checkpoints.save(
            TrainState(params, buffers={"state": state}), Progress(1, row["seconds"], best_step=1)
        )
    return write_result(run, {"step": 1, **scores})


def _scores(task: Task, params: Params, state: Any, run: RunDirectory) -> dict[str, Metrics]:
    method = f"{type(task).__name__}.score"
    with mixed_precision(task.config.dtype):
        scores = task.score(params, state, run)
    if not (isinstance(scores, dict) and "valid" in scores):
        raise UsageError(
            f'{method} returned {described(scores)}; expected metrics by split, "valid" among them'
        )
    scores = {name: checked_metrics(metrics, method) for name, metrics in scores.items()}
    for name, metrics in scores.items():
        warn_if_undefined(metrics, f"the {name} split")
    return scores


def _speeds(task: Task, params: Params, state: Any) -> dict[str, float]:
    with mixed_precision(task.config.dtype):
        speeds = task.speeds(params, state)
    if not isinstance(speeds, Mapping) or not all(
        str(name).endswith("_per_second") and isinstance(x, numbers.Real) for name, x in speeds.items()
    ):
        raise UsageError(
            f"{type(task).__name__}.speeds returned {described(speeds)}; expected a dict of numbers, whose "
            "names end in _per_second"
        )
    return {name: float(x) for name, x in speeds.items()}


def _starting_state(task: Task, init_state: Callable[[], TrainState]) -> TrainState:
    """On the host. With FSDP one device may not hold it all, so the optimiser's part is made by itself."""
    config, packing = task.config, task._packing

    def compute(part: Callable[[TrainState], Any]) -> Any:
        return jax.jit(lambda: part(init_state()), compiler_options=compiler_options(config))()

    state = compute(lambda state: state._replace(optimizer=None) if config.fsdp else state)
    check_source(task)
    try:
        found = task.warm_start(*packing.unpack(state.params, state.buffers))
    except OtherModel as error:
        raise UsageError(f"{error}{source_differences(task)}") from error
    if not (isinstance(found, tuple) and len(found) == 2):
        raise UsageError(
            f"{type(task).__name__}.warm_start returned {described(found)}; expected (params, state)"
        )
    state = jax.device_get(state.starting_from(*packing.pack(*found, "warm_start")))
    if config.fsdp:
        state = state._replace(optimizer=jax.device_get(compute(lambda state: state.optimizer)))
    return state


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
