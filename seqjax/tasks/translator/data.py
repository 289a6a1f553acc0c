"""From a run's settings to its encoded splits."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from seqjax.data.batching import TrainingBuckets
from seqjax.data.datasets.sequence_sets import PARALLEL_SETS
from seqjax.data.holding_out import read_splits
from seqjax.data.text.bleu import NO_SACREBLEU, has_sacrebleu
from seqjax.data.text.pairs import Pairs
from seqjax.errors import UsageError
from seqjax.models.config import LAYER_SETTINGS
from seqjax.tasks.base import Prepared, inheriting, source_run
from seqjax.tasks.splitting import split_rows
from seqjax.tasks.translator.config import COMMAND, MAX_LENGTH, Config
from seqjax.tasks.translator.preprocessor import Examples, Preprocessor
from seqjax.training.reading_once import for_any_width
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import Source
from seqjax.training.stored import has_started, stored_config

_log = logging.getLogger(__name__)

_MODEL_SETTINGS = (*LAYER_SETTINGS, "tokenizer", "vocab_size", "embedding_size", "attention")
_USUAL_WIDTH = 256


class Encoded(NamedTuple):
    examples: Examples
    pairs: Pairs
    rows: Any = None  # in training, the pairs that are not left out


class PairBuckets(TrainingBuckets):
    """Buckets by the longer side of each pair, with sources measured in their usual ratio to targets.

    Attributes:
      pair_widths: those of the sources and the targets, by the bucket's width.
    """

    def __init__(self, train: Encoded, config: Config) -> None:
        assert train.examples.targets
        sources = train.examples.sources.lengths[train.rows]
        targets = train.examples.targets.lengths[train.rows]
        ratio = targets.sum() / sources.sum()
        sizes = np.maximum(targets, np.round(sources * ratio).astype(int))
        usual_width = None if config.max_length else math.ceil(_USUAL_WIDTH * min(1, ratio))
        super().__init__(sizes, config.batch_size, config.seed, usual_width=usual_width)
        self.pair_widths = {
            width: (int(sources[sizes <= width].max()), int(targets[sizes <= width].max()))
            for width in self.widths
        }
        steps = (max(pair) * self.sizes[width] for width, pair in self.pair_widths.items())
        self.peak_width = math.ceil(max(steps) / config.batch_size)


@for_any_width
def read_data(config: Config, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Config]:
    if not has_sacrebleu():
        if config.select_by != "loss":
            raise UsageError(f"--select_by={config.select_by}: {NO_SACREBLEU}")
        _log.warning("%s. Without it, the run is scored by its loss alone.", NO_SACREBLEU)
    if source := source_run(config, run):
        config = inheriting(config, source, COMMAND, _MODEL_SETTINGS)
    given = read_splits(config.files_by_split(PARALLEL_SETS, data), Pairs.read, config)
    chosen = split_rows(given, run, source, _read_training, noun="sources")
    config, pairs = config.with_text_defaults(), chosen.rows

    # Another version of the library may merge subwords in another order, so a resume keeps the run's own.
    if source := source or (run if has_started(run) else None):
        preprocessor = Preprocessor.load(source, stored_config(source, Config, COMMAND).tokenizer)
    else:
        preprocessor = Preprocessor.fit(pairs["train"], config)
    splits = {
        split: preprocessor.encode(
            each.name, each.sources, each.targets, limited=split != "train" or not config.max_length
        )
        for split, each in pairs.items()
    }
    rows, train = _usable_rows(pairs["train"], splits["train"], config.max_length), splits["train"]
    assert train.targets
    preprocessor = preprocessor.with_length_ratio(train.sources.lengths[rows], train.targets.lengths[rows])
    for split, each in pairs.items():
        _log.info(f"{split}: {len(each):,} pairs, from {each.name}")
    facts = {
        "left_out_pairs": len(pairs["train"]) - len(rows),
        "schema": dataclasses.asdict(given["train"].schema),
    }
    sources = {split: Source(each.name, each.sha256(), each.files) for split, each in given.items()}
    encoded = {
        name: Encoded(each, pairs[name], rows if name == "train" else None) for name, each in splits.items()
    }
    return Prepared(preprocessor, encoded, sources, chosen.describe() | facts, chosen.files), config


def _read_training(settings: dict[str, Any]) -> Pairs:
    config = Config.from_stored(settings)
    return Pairs.read(config.files_by_split(PARALLEL_SETS, {})["train"], config)


def _usable_rows(pairs: Pairs, examples: Examples, max_length: int | None) -> np.ndarray:
    assert examples.targets
    longest = max_length or MAX_LENGTH
    longest_source = longest if isinstance(pairs.sources[0], str) else MAX_LENGTH
    long = (examples.sources.lengths > longest_source) | (examples.targets.lengths > longest)
    empty = ~pairs.have_both_sides()
    causes = f"{long.sum():,} are over --max_length={max_length}, and " if max_length else ""
    causes += f"{empty.sum():,} have an empty side"
    if (long | empty).all():
        raise UsageError(f"{pairs.name} has no pair to train on: {causes}")
    if (long | empty).any():
        _log.warning(f"Training leaves pairs out: {causes}.")
    return np.flatnonzero(~(long | empty))
