"""A memory problem's splits: drawn, or the user's own sequences of the same form."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from seqjax.data.datasets.memory_problems import HELD_OUT_ROWS, Examples
from seqjax.data.holding_out import hold_out
from seqjax.data.splits import SplitKeys
from seqjax.data.text.pairs import Pairs
from seqjax.memory import check_fits
from seqjax.models.config import LAYER_SETTINGS
from seqjax.tasks.base import Prepared, inheriting, source_run
from seqjax.tasks.memory.config import COMMAND, Config
from seqjax.training.reading_once import for_any_width
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import source_of


@for_any_width
def read_data(config: Config, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Config]:
    if source := source_run(config, run, COMMAND):
        config = inheriting(config, source, COMMAND, ("dataset", *LAYER_SETTINGS))
    problem = config.problem
    given = {split: problem.examples(each, f'data["{split}"]') for split, each in data.items()}
    if "train" in given:
        splits = _held_apart(given, data)
    else:
        steps = max(HELD_OUT_ROWS, config.batch_size) * (config.length + problem.extra_steps)
        # As float32, beside the numbers that they are made from.
        check_fits(steps * (problem.features + 1) * 4, "the sequences", "--length")
        splits = {split: problem.held_out(split, config.length) for split in ("valid", "test")} | given
    return Prepared(None, splits, {split: source_of(each) for split, each in given.items()}, {}), config


def _held_apart(given: Mapping[str, Examples], data: Mapping[str, Any]) -> dict[str, Examples]:
    """By the rules of the other tasks, which also hold out a tenth if there is no validation split."""
    rows: dict[str, Pairs] = {}
    for split, (inputs, targets) in given.items():
        name = "train" if data[split] is data["train"] else split
        rows[split] = Pairs(f'data["{name}"]', [*inputs], [*map(tuple, targets)], {}, np.zeros(len(inputs)))
    rows, _ = hold_out(rows, SplitKeys(), noun="sequences", advice='Give data["valid"]')
    return {split: Examples(np.stack(each.sources), np.array(each.targets)) for split, each in rows.items()}
