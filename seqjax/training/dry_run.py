"""--dry_run: what a run would train, without training or writing anything."""

import dataclasses
import logging
from typing import Any

import jax

from seqjax import memory, plan
from seqjax.errors import UsageError
from seqjax.training import task_settings
from seqjax.training.devices import find_device, on_device
from seqjax.training.parallel import DataParallel
from seqjax.training.paths import by_path
from seqjax.training.preparing import prepared
from seqjax.training.record import Identity, check_resumable
from seqjax.training.run_directory import RunDirectory
from seqjax.training.schedule_state import schedule_state
from seqjax.training.sizing import unlogged
from seqjax.training.step import TrainState
from seqjax.training.stepper import Stepper, trace_task
from seqjax.training.task import Task

_log = logging.getLogger(__name__)


def outline(task: Task) -> dict[str, Any]:
    """The "parameters", "steps" and "settings" of a new run. It reads the data, and compiles nothing.

    A model that is fitted without steps has `None` for both numbers, since only the fit gives its size.
    """
    find_device(task.config)
    return _outline(prepared(task, RunDirectory.named_by_time(task.command))[0])


def describe_run(task: Task, identity: Identity, run: RunDirectory) -> dict[str, Any]:
    """Logs and returns the outline of a task that is prepared, with its layers and its memory."""
    found, config = _outline(task), task.config
    details: dict[str, Any] = dict.fromkeys(("epochs", "batch_size", "learning_rate", "implementation"))
    details |= {"layers": [], "memory": None}
    if task.takes_steps:
        details |= {"epochs": _epochs(task), "batch_size": config.batch_size}
        details |= {"learning_rate": config.learning_rate, **_model(task, run)}
        _log.info("%s", "\n".join(_lines(task, found | details)))
    else:
        _log.info("This model is fitted without steps, and only the fit gives its size.")
    if record := run.record():
        try:
            check_resumable(run.path, record, task, identity)
        except UsageError as error:
            _log.warning("Without --dry_run, this command would stop: %s.", error)
    _log.info("This was a dry run, so nothing was trained.")
    settings = found.pop("settings")
    return found | details | {"settings": settings}


def _outline(task: Task) -> dict[str, Any]:
    settings = task_settings.as_dict(task)
    if not task.takes_steps:
        return {"parameters": None, "steps": None, "settings": settings}
    count = memory.parameter_count(task._packing.abstract[0])
    return {"parameters": count, "steps": task.config.steps, "settings": settings}


def _epochs(task: Task) -> float | None:
    """Each task has its own idea of an epoch, which it shows in what it makes of --epochs."""
    config = task.config
    try:
        with unlogged():
            one = dataclasses.replace(config, steps=None, epochs=config.accumulation_steps)
            batches = task._with(one).default_config().steps
    except UsageError:  # The data is drawn without end.
        return None
    return config.steps * config.accumulation_steps / batches if config.steps and batches else None


def _model(task: Task, run: RunDirectory) -> dict[str, Any]:
    with on_device(task.config) as device:
        traced, devices = trace_task(task, run.pinned()), jax.devices(device.platform)
        state = jax.eval_shape(traced.init_state)
        parallel, weights = DataParallel(devices, task.config, state), memory.tree_bytes(state.params)
        optimizer = memory.tree_bytes((state.optimizer, state.raw_params))
        total, step, available = parallel.bytes_on_each_device(), None, memory.device_bytes(device)
        stepper, schedule = Stepper(task, parallel, traced.roles), schedule_state(task.config, ())
        placed = _as_placed(state, parallel)
        plans = stepper.plans(placed, schedule) or traced.plans
        if total <= available:  # An accelerator's compiler may allocate, to try its kernels.
            function, arguments = stepper._call(placed, 0, schedule, None)
            with parallel.scope():
                if last := task.config.accumulation_steps - 1:  # That batch has the sums, and the update.
                    sums = jax.eval_shape(function, *arguments)[1]
                    function, arguments = stepper._call(placed, last, schedule, sums)
                step = memory.program_bytes(function.lower(*arguments).compile())
    return {
        "implementation": plan.describe(plans) or None,
        "layers": [
            {"path": path, "shape": list(leaf.shape), "dtype": str(leaf.dtype), "parameters": leaf.size}
            for path, leaf in by_path(state.params).items()
        ],
        "memory": {
            "weights": weights,
            "gradients": weights,
            "optimizer": optimizer,
            "step": step,
            "available": available,
            "fits": max(total, step or 0) <= available,
        },
    }


def _as_placed(state: TrainState, parallel: DataParallel) -> TrainState:
    """The shapes of what `shard_state` would give."""
    if parallel.shardings is None:
        return state
    count = len(parallel.devices)
    carry = jax.tree.map(lambda x: x.update(shape=(len(x) + -len(x) % count, *x.shape[1:])), state.carry)
    with parallel.scope():
        padded = jax.eval_shape(lambda state: parallel.padded(state, None)[0], state)._replace(carry=carry)
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        padded,
        parallel.shardings,
    )


def _lines(task: Task, found: dict[str, Any]) -> list[str]:
    rows = [(each["path"], str(each["shape"]), f"{each['parameters']:,}") for each in found["layers"]]
    rows = [("path", "shape", "parameters"), *rows, ("total", "", f"{found['parameters']:,}")]
    a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{path:{a}}  {shape:{b}}  {count:>{c}}" for path, shape, count in rows]
    sizes = {name: _in_units(size) for name, size in found["memory"].items() if size is not None}
    lines.append("Memory: {weights} of weights, {gradients} of gradients, {optimizer} of optimiser state.")
    if "step" in sizes:
        lines[-1] += " The first step needs {step} in all."
    verdict = "That fits in" if found["memory"]["fits"] else "That does not fit in"
    lines[-1] = f"{lines[-1].format(**sizes)} {verdict} the {sizes['available']} here."
    epochs = "" if found["epochs"] is None else f" ({found['epochs']:,.2f} epochs)"
    how = f", with the {found['implementation']} implementation" if found["implementation"] else ""
    batches = f"batches of {found['batch_size']:,}"
    return [
        *lines,
        f"Training: {found['steps']:,} steps{epochs} on {batches}, {task.config.describe_rate()}{how}.",
    ]


def _in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB" if power else f"{size} B"
