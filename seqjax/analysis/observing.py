"""The recurrent layers of any task, as its loss calls them."""

import dataclasses
from typing import Any

import jax
import numpy as np

from seqjax import scan
from seqjax.errors import UsageError
from seqjax.layers import Stack
from seqjax.models.probe import ProbeInputs
from seqjax.training import splits
from seqjax.training.trained import TrainedModel

_MAX_ROWS = 64


def observed_inputs(trained: TrainedModel, text: str | None, path: str | None) -> ProbeInputs:
    """The first call of `unroll` in evaluating a file's first rows, or else the validation split's."""
    task, calls = trained.task, list[tuple[Any, dict[str, Any], list[Any]]]()
    if text is not None:
        raise UsageError(f"--text: {trained.noun} reads a file, which --input names")

    def observe(layer: Any, arrays: dict[str, Any], options: dict[str, Any]) -> None:
        calls.append((layer, options, values := list[Any]()))
        # They are traced, and may be under `vmap`.
        jax.debug.callback(lambda found: values.append(jax.tree.map(np.array, found)), arrays)

    split = task.splits["valid"] if path is None else trained.read(path)
    trained = dataclasses.replace(
        trained, task=task._with(dataclasses.replace(task.config, batch_size=_MAX_ROWS))
    )
    jax.clear_caches()  # A function that is already compiled would not call `unroll`, nor stop reporting.
    try:
        with scan.observing(observe):
            trained.evaluate(splits.take(split, np.arange(min(_MAX_ROWS, splits.count_rows(split)))))
        jax.effects_barrier()
    finally:
        jax.clear_caches()
    if not (calls := [call for call in calls if call[2]]):
        raise UsageError("the task's loss makes no call of seqjax.unroll, so it has no layers to look into")
    layer, options, values = calls[0]
    if not hasattr(values[0]["xs"], "shape"):
        raise UsageError("the task's recurrent layer takes a dict of inputs, and only one array is analysed")
    rows = [row for arrays in values for row in _real_rows(arrays, **options)]
    # All rows must be as long, and padding is no input.
    length = int(np.median([len(row) for row in rows]))
    xs, params = np.stack([row[:length] for row in rows if len(row) >= length]), values[0]["params"]
    if isinstance(layer, Stack):
        return ProbeInputs(layer, params, xs, [])
    return ProbeInputs(Stack([layer]), (params,), xs, [])


def _real_rows(arrays: dict[str, Any], time_major: bool, reverse: bool) -> list[np.ndarray]:
    def by_row(x: Any, axes: int) -> np.ndarray:
        x = np.moveaxis(x, 0, -axes) if time_major else np.asarray(x)
        return x.reshape(-1, *x.shape[-axes:])

    xs = by_row(arrays["xs"], 2)
    real = np.ones(xs.shape[:2], bool) if arrays["mask"] is None else by_row(arrays["mask"], 1)
    if arrays["lengths"] is not None:
        real = real & (np.arange(xs.shape[1]) < np.reshape(arrays["lengths"], (-1, 1)))
    return [row[kept][:: -1 if reverse else 1] for row, kept in zip(xs, real.astype(bool), strict=True)]
