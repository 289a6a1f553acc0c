"""The training, validation and test rows of a run."""

import collections
import dataclasses
import logging
import re

import numpy as np
import pandas as pd

from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.io.schema import Schema
from seqjax.data.io.tables import place
from seqjax.data.labelled import LabelledRows, read_labelled, read_named_set
from seqjax.errors import UsageError, listed, shortened
from seqjax.tasks.classifier.config import Config
from seqjax.tasks.splitting import Split, split_rows
from seqjax.training.run_directory import RunDirectory

MAX_CLASSES = 10_000

_log = logging.getLogger(__name__)


def read_given(config: Config) -> tuple[dict[str, LabelledRows], Schema]:
    """The rows by flag, and the schema of --train."""
    given, settings, schema = {}, config.row_settings(), Schema()
    if config.dataset:
        if config.numeric_columns or config.category_columns:
            raise UsageError(f"--dataset={config.dataset} has no columns but its text and label")
        given = read_named_set(config.dataset, config.label_delimiter)
    elif config.train:
        given["train"], schema = read_labelled(config.train, settings)
    else:
        raise UsageError(f"give --train=FILE, or --dataset with one of {', '.join(LABELLED_SETS)}")
    for split, paths in (("valid", config.valid), ("test", config.test)):
        if paths:
            given[split], _ = read_labelled(paths, settings, schema)
    return given, schema


def find_labels(rows: LabelledRows, guessed: bool) -> tuple[str, ...]:
    """The classes, in natural order. `guessed` is whether each line's first word was taken for one."""
    counts = rows.frame["label"].value_counts()
    labels = tuple(sorted(counts.index, key=_natural_order))
    if len(labels) == 1:
        raise UsageError(
            f"{rows.name} has a single class, {shortened(labels[0])}; a classifier needs two or more"
        )
    if len(labels) > MAX_CLASSES or (counts.max() == 1 and len(labels) > 10):
        cause = (
            "a different label in every row" if counts.max() == 1 else f"more than {MAX_CLASSES:,} classes"
        )
        raise UsageError(f"{rows.name} has {cause} ({listed(labels, 3)}). Check --label_column and --format")
    if guessed and len(labels) > 10 and 2 * (counts == 1).sum() > len(labels):
        raise UsageError(
            f"{rows.name} may have no labels: most of its {len(labels):,} first words occur only once. "
            "If those are the labels, give --format=labelled_lines"
        )
    if len(lone := rows.frame[rows.frame["label"].isin(counts.index[counts == 1])]):
        first = lone.iloc[0]
        _log.warning(
            f"{place(first['file'], first['line'])}: no other row has the label {shortened(first['label'])}"
            + (f", and {len(lone) - 1:,} more labels occur only once." if len(lone) > 1 else ".")
        )
    folded = pd.Series(labels).str.casefold()
    if alike := [labels[index] for index in np.flatnonzero(folded.duplicated(keep=False))]:
        _log.warning("These labels differ only in case, and count as separate classes: %s.", listed(alike))
    return labels


def make_split(
    given: dict[str, LabelledRows], config: Config, run: RunDirectory, source: RunDirectory | None
) -> Split[LabelledRows]:
    # These test rows were chosen by their exact text, which leaves copies in another case or spacing.
    made_test = config.dataset and not config.test and "test" not in LABELLED_SETS[config.dataset].files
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


def _natural_order(label: str) -> tuple[list[str], str]:
    return [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", label)], label
