"""From a run's settings to its encoded splits."""

import dataclasses
import logging
from typing import Any

import numpy as np

from seqjax.data.datasets.sequence_sets import PARALLEL_SETS
from seqjax.data.io.row_settings import FileFormat
from seqjax.errors import UsageError
from seqjax.models.config import LAYER_SETTINGS
from seqjax.tasks import stored
from seqjax.tasks.files import files_by_split
from seqjax.tasks.splitting import Split, split_rows
from seqjax.tasks.translator.config import COMMAND, MAX_LENGTH, Config
from seqjax.tasks.translator.pairs import Pairs, read_pairs
from seqjax.tasks.translator.preprocessor import Examples, Preprocessor
from seqjax.training.migration import rows as migration
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Source

_log = logging.getLogger(__name__)

_MODEL_SETTINGS = (*LAYER_SETTINGS, "tokenizer", "vocab_size", "embedding_size", "attention")


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    preprocessor: Preprocessor
    splits: dict[str, Examples]
    trained_rows: np.ndarray  # the training pairs that are not left out
    pairs: Split[Pairs]
    sources: dict[str, Source]
    counts: dict[str, Any]


def prepare(config: Config, run: RunDirectory) -> tuple[Data, Config]:
    config = migration.as_started(config, COMMAND, run.record())
    if source := stored.source_run(config, run, COMMAND):
        config = stored.inheriting(config, source, COMMAND, _MODEL_SETTINGS)
    settings, files = FileFormat.from_stored(config.as_dict()), files_by_split(config, PARALLEL_SETS)
    training, schema = read_pairs(files.pop("train"), settings)
    given = {"train": training} | {
        name: read_pairs(each, settings, schema)[0] for name, each in files.items()
    }
    chosen = split_rows(given, run, source, _read_training, noun="sources")
    config, pairs = config.with_text_defaults(), chosen.rows

    # Another version of the library may merge subwords in another order, so a resume keeps the run's own.
    if source := source or (run if stored.has_started(run, COMMAND) else None):
        preprocessor = Preprocessor.load(source, stored.stored_config(source, Config, COMMAND).tokenizer)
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
    counts = chosen.describe() | {
        "left_out_pairs": len(pairs["train"]) - len(rows),
        "schema": dataclasses.asdict(schema),
    }
    sources = {split: Source(each.name, each.sha256(), each.files) for split, each in given.items()}
    return Data(preprocessor, splits, rows, chosen, sources, counts), config


def _read_training(settings: dict[str, Any]) -> Pairs:
    paths = files_by_split(Config.from_stored(settings), PARALLEL_SETS)["train"]
    return read_pairs(paths, FileFormat.from_stored(settings))[0]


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
