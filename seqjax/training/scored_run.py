"""What `Task.comparison_basis` sees of a run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class ScoredRun:
    """One held-out split of a stored run, without its data or its model."""

    settings: Mapping[str, Any]
    record: Mapping[str, Any]  # run.json
    file: Callable[[str], bytes]  # one of the task's `files`; empty if the run lacks it
    training_data: Any  # equal for runs that trained on the same rows
    split: str = "valid"
    scores: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # on that split, so far
    is_finished: bool = False
