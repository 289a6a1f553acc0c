"""--dry_run: what a run would train, without training or writing anything."""

from typing import Any

import jax

from seqjax.training import task_settings
from seqjax.training.preparing import prepared
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Task


def outline(task: Task) -> dict[str, Any]:
    """The "parameters", "steps" and "settings" of a new run. It reads the data, and compiles nothing.

    A model that is fitted without steps has `None` for both numbers, since only the fit gives its size.
    """
    task, _ = prepared(task, RunDirectory.named_by_time(task.command))
    weights = task._packing.abstract[0] if task.takes_steps else None
    return {
        "parameters": weights and sum(leaf.size for leaf in jax.tree.leaves(weights)),
        "steps": task.config.steps if task.takes_steps else None,
        "settings": task_settings.naming(type(task))
        | task_settings.own_settings(task)
        | task.config.as_dict(),
    }
