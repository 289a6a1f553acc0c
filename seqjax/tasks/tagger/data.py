"""From a run's settings to its encoded splits."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from typing import Any

from seqjax.data.datasets.sequence_sets import TAGGED_SETS
from seqjax.data.holding_out import read_splits
from seqjax.data.io.conll import MAX_WORDS
from seqjax.data.io.hashes import content_hash
from seqjax.data.text.sentences import Sentences
from seqjax.data.text.spans import are_span_tags
from seqjax.errors import UsageError, listed
from seqjax.models.config import LAYER_SETTINGS
from seqjax.tasks import lm
from seqjax.tasks.base import Prepared, inheriting, source_run
from seqjax.tasks.lm.config import COMMAND as LM_COMMAND
from seqjax.tasks.splitting import split_rows
from seqjax.tasks.tagger import pretrained
from seqjax.tasks.tagger.config import COMMAND, Config
from seqjax.tasks.tagger.preprocessor import Examples, Preprocessor
from seqjax.training.reading_once import for_any_width
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import Source
from seqjax.training.stored import stored_config

MAX_TAGS = 5_000

_log = logging.getLogger(__name__)

_MODEL_SETTINGS = (
    *LAYER_SETTINGS,
    *("vocab_size", "embedding_size", "vectors", "character_size", "word_length", "bidirectional", "crf"),
)


@for_any_width
def read_data(config: Config, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Config]:
    source, language_model = source_run(config, run), None
    if source and source.existing_record()["command"] == LM_COMMAND:
        language_model, source = lm.load(source.path), None
        config = pretrained.adopt_settings(config, language_model)
    elif source:
        config = inheriting(config, source, COMMAND, _MODEL_SETTINGS)
        config = config.or_else(label_column=stored_config(source, Config, COMMAND).label_column)
    given = read_splits(config.files_by_split(TAGGED_SETS, data), Sentences.read, config)
    advice = "End each with an empty line, or give --valid"
    chosen = split_rows(given, run, source, _read_training, noun="sentences", advice=advice)
    sentences = chosen.rows
    preprocessor = (
        Preprocessor.load(source, config) if source else _fit(sentences["train"], config, language_model)
    )
    _check_tags(sentences["train"], preprocessor, config)

    splits = {"train": preprocessor.encode(*sentences["train"].in_pieces(config.max_length or MAX_WORDS))}
    for split, each in sentences.items():
        _log.info(
            f"{split}: {len(each.words):,} sentences, {sum(map(len, each.words)):,} words, from {each.name}"
        )
        if split != "train":
            splits[split] = encode_held_out(each, preprocessor)
    sources = {split: Source(each.name, each.sha256(), each.files) for split, each in given.items()}
    if config.vectors and preprocessor.vector_words:
        sources["vectors"] = Source(
            config.vectors, content_hash([list(preprocessor.vector_words), preprocessor.vectors]), {}
        )
    config = config.with_tag_defaults(are_span_tags(preprocessor.tags))
    words = {name: sum(map(len, each.words)) for name, each in sentences.items()}
    facts = chosen.describe() | {"words": words, "schema": dataclasses.asdict(sentences["train"].schema)}
    return Prepared(preprocessor, splits, sources, facts, chosen.files, language_model), config


def encode_held_out(sentences: Sentences, preprocessor: Preprocessor) -> Examples:
    known = set(preprocessor.tags)
    if new := [tag for tags in sentences.tags for tag in tags if tag not in known]:
        _log.warning(
            f"{sentences.name}: {len(new):,} words have tags that training lacks "
            f"({listed(sorted(set(new)), 5)}). They count as errors, and are left out of the loss."
        )
    return preprocessor.encode(sentences.words, sentences.tags)


def _fit(train: Sentences, config: Config, language_model: lm.TrainedModel | None) -> Preprocessor:
    preprocessor = Preprocessor.fit(train.words, train.tags, config)
    seen = set(itertools.chain.from_iterable(train.words))
    if language_model:
        return pretrained.from_language_model(preprocessor, language_model, seen, str(config.init_from))
    return pretrained.from_file(preprocessor, config.vectors, seen) if config.vectors else preprocessor


def _check_tags(train: Sentences, preprocessor: Preprocessor, config: Config) -> None:
    if new := sorted(set(itertools.chain.from_iterable(train.tags)).difference(preprocessor.tags)):
        raise UsageError(
            f"{train.name} has tags that --init_from={config.init_from} lacks: {listed(new)}. "
            "Check --label_column"
        )
    if not 2 <= len(preprocessor.tags) <= MAX_TAGS:
        raise UsageError(
            f"the tags of {train.name} are {listed(preprocessor.tags, 5)}; expected 2 to {MAX_TAGS:,} "
            "different ones. Check --label_column"
        )
    spans = [tag for tag in preprocessor.tags if tag[:2] in ("B-", "I-")]
    if 2 * len(spans) >= len(preprocessor.tags) and not are_span_tags(preprocessor.tags):
        others = [tag for tag in preprocessor.tags if not are_span_tags(["B", tag])]
        _log.warning("There is no span F1, since these are not IOB tags: %s.", listed(others))


def _read_training(settings: dict[str, Any]) -> Sentences:
    config = Config.from_stored(settings)
    return Sentences.read(config.files_by_split(TAGGED_SETS, {})["train"], config)
