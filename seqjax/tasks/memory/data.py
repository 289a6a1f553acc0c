"""A memory problem's splits: drawn, or the user's own sequences of the same form."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqjax.data.datasets.problem import Examples, Problem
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
    if source := source_run(config, run):
        config = inheriting(config, source, COMMAND, ("dataset", "vocab_size", "modulus", *LAYER_SETTINGS))
    config = config.with_sizes()
    problem = config.problem
    given = {split: problem.examples(each, f'data["{split}"]') for split, each in data.items()}
    longest = max((each.inputs.shape[1] - problem.extra_steps for each in given.values()), default=0)
    if longest > config.longest:  # Attention's window follows it.
        config = dataclasses.replace(config, test_length=longest)
    splits = _held_apart(problem, given, data) if "train" in given else _drawn(config) | given
    return Prepared(None, splits, {split: source_of(each) for split, each in given.items()}, {}), config


def _drawn(config: Config) -> dict[str, Examples]:
    problem = config.problem
    steps = max(problem.held_out_rows, config.batch_size) * config.steps_at(config.longest)
    flag = "--length" if config.longest == config.length else "--test_length"
    check_fits(steps * problem.bytes_to_draw_a_step, "the sequences", flag)
    return {
        "valid": problem.held_out("valid", config.length),
        "test": problem.held_out("test", config.longest, config.length),
    }


def _held_apart(
    problem: Problem, given: Mapping[str, Examples], data: Mapping[str, Any]
) -> dict[str, Examples]:
    """By the rules of the other tasks, which also hold out a tenth if there is no validation split."""
    rows: dict[str, Pairs] = {}
    for split, (inputs, targets) in given.items():
        name = 'data["{}"]'.format("train" if data[split] is data["train"] else split)
        rows[split] = Pairs(name, problem.rows(inputs), [*map(tuple, targets)], {}, np.zeros(len(inputs)))
    rows, _ = hold_out(rows, SplitKeys(), noun="sequences", advice='Give data["valid"]')
    return {split: problem.examples((each.sources, each.targets), each.name) for split, each in rows.items()}
