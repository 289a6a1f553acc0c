"""The training, validation and test rows of a run."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.holding_out import Split
from seqjax.data.io.schema import Schema
from seqjax.data.labelled import MADE_TEST, LabelledRows, read_labelled, read_named_set
from seqjax.errors import UsageError
from seqjax.tasks.base import SPLITS
from seqjax.tasks.classifier.config import Config
from seqjax.tasks.splitting import split_rows
from seqjax.training.run_directory import RunDirectory


def read_given(
    config: Config, data: Mapping[str, Any] | None = None
) -> tuple[dict[str, LabelledRows], Schema]:
    """The rows by split, from the flags and from `data`, and the schema of the training rows."""
    given, settings, schema = {}, config.row_settings(), Schema()
    sources = {name: getattr(config, name) for name in SPLITS if getattr(config, name)} | dict(data or {})
    if config.dataset:
        if config.numeric_columns or config.category_columns:
            raise UsageError(f"--dataset={config.dataset} has no columns but its text and label")
        given = read_named_set(config.dataset, config.label_delimiter, config.regression)
    elif "train" not in sources:
        raise UsageError(f"give --train=FILE, or --dataset with one of {', '.join(LABELLED_SETS)}")
    for split in filter(sources.__contains__, SPLITS):
        # One object that is given as two splits is meant as both, as one file is, and so has one name.
        name = next(name for name in SPLITS if name in sources and sources[name] is sources[split])
        given[split], found = read_labelled(sources[split], settings, schema, f'data["{name}"]')
        schema = found if split == "train" else schema
    return given, schema


def make_split(
    given: dict[str, LabelledRows], config: Config, run: RunDirectory, source: RunDirectory | None
) -> Split[LabelledRows]:
    # These test rows were chosen by their exact text, which leaves copies in another case or spacing.
    made_test = config.dataset and given["test"].name.startswith(MADE_TEST)
    split = split_rows(
        given,
        run,
        source,
        lambda settings: read_given(Config.from_stored(settings))[0]["train"],
        unseen=given["test"] if made_test else None,
    )
    if "valid" not in given:  # Its skipped lines are counted with training's.
        split.rows["valid"] = dataclasses.replace(split.rows["valid"], skipped=collections.Counter())
    return split
