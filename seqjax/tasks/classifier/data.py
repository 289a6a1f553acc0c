"""From a run's settings to its encoded splits."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from seqjax.data.classes import find_labels
from seqjax.data.datasets.labelled_sets import LABELLED_SETS
from seqjax.data.label_scale import LabelScale
from seqjax.data.labelled import LabelledRows
from seqjax.data.text.row_tokenizer import RowTokenizer, suitable_kind
from seqjax.errors import UsageError
from seqjax.models.config import LAYER_SETTINGS
from seqjax.models.language_model import LanguageModel
from seqjax.tasks import lm
from seqjax.tasks.base import Prepared, source_run
from seqjax.tasks.classifier.config import COMMAND, Config
from seqjax.tasks.classifier.fitting import Vocabulary, check_for_tokens, fit_preprocessor, pretrained_source
from seqjax.tasks.classifier.preprocessor import Examples, Preprocessor, feature_count, stored_tokenizer
from seqjax.tasks.classifier.splits import make_split, read_given
from seqjax.tasks.lm.config import COMMAND as LM_COMMAND
from seqjax.tasks.lm.data import TOKENIZER_FILE
from seqjax.tasks.lm.transfer import takes_second_direction
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.migration import rows as migration
from seqjax.training.reading_once import for_any_width
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import Source
from seqjax.training.stored import has_started, stored_config

_log = logging.getLogger(__name__)

_PREPROCESSOR_SETTINGS = (
    *("tokenizer", "lowercase", "vocab_size", "kmer_size", "ngrams", "vectors", "hub_model"),
    *("numeric_columns", "category_columns", "regression"),
)
_MODEL_SETTINGS = (
    *LAYER_SETTINGS,
    *("model", "bidirectional", "pooling", "activation", "embedding_size", "one_hot", "freeze_embeddings"),
)
_REGULARISERS = ("dropout", "word_dropout", "adversarial")


@for_any_width
def read_data(config: Config, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Config]:
    """No text is held after this."""
    source, language_model, preprocessor = source_run(config, run), None, None
    if source and source.existing_record()["command"] == LM_COMMAND:
        language_model, source = lm.load(source.path), None
        config = _with_settings_of(language_model, config)
    elif source:
        preprocessor, config = _inherit(config, source)
    given, schema = read_given(config := config.without_unused_settings(), data)
    guessed = schema.format == "labelled_lines" and not config.format
    labels = () if source or config.regression else find_labels(given["train"], guessed, bool(run.record()))
    check_for_tokens(given["train"].frame["sequence"].map(len).to_numpy(), given["train"].frame, config)
    split = make_split(given, config, run, source)
    rows, train = split.rows, split.rows["train"]
    if preprocessor:
        examples = preprocessor.encode(train.frame)
        if config.regression:
            scale = LabelScale.fit(examples.labels, train.name, preprocessor.label_scale)
            preprocessor = dataclasses.replace(preprocessor, label_scale=scale)
    else:
        config = _with_input_defaults(config, train)
        ready = _ready_vocabulary(config, run, language_model)
        preprocessor, examples = fit_preprocessor(train, labels, config, ready)
    splits = {"train": examples}
    splits |= {name: preprocessor.encode(each.frame) for name, each in rows.items() if name != "train"}
    if config.pooling == "concat" and not (source or preprocessor.truncates):
        # Each position has weights of its own.
        longest = max(int(examples.sequences.lengths.max()) for examples in splits.values())
        preprocessor = preprocessor.limited_to(max(1, longest), truncates=False)
    sources = {name: Source(each.name, each.sha256(), each.files) for name, each in given.items()}
    sources |= pretrained_source(preprocessor, config)
    counts = split.describe() | _count(rows, splits, preprocessor) | {"schema": dataclasses.asdict(schema)}
    return Prepared(preprocessor, splits, sources, counts, split.files, language_model), config


def _with_input_defaults(config: Config, rows: LabelledRows) -> Config:
    config = config.or_else(pooling="max" if config.model == "rnn" else "mean")
    sequences = rows.frame["sequence"].tolist()
    if feature_count(sequences[0]) is not None:
        if config.init_from:
            raise UsageError(f"--init_from={config.init_from} reads text, and {rows.name} holds numbers")
        return config.with_numeric_defaults(rows.name)
    if config.dataset:
        return config.with_text_defaults(str(LABELLED_SETS[config.dataset].settings.get("tokenizer", "word")))
    return config.with_text_defaults(suitable_kind([text for text in sequences if isinstance(text, str)]))


def _ready_vocabulary(config: Config, run: RunDirectory, source: lm.TrainedModel | None) -> Vocabulary | None:
    if source:
        tokenizer = RowTokenizer.load(source.run.path / TOKENIZER_FILE, config.longest_row)
        return tokenizer, source.token_vectors()[1]
    # Another version of the library may merge in another order, so a resume keeps the run's own subwords.
    stored = has_started(run) and stored_config(run, Config, COMMAND).tokenizer
    return (
        (stored_tokenizer(run, config, config.longest_row), None)
        if stored == config.tokenizer == "bpe"
        else None
    )


def _with_settings_of(source: lm.TrainedModel, config: Config) -> Config:
    """A classifier takes a language model's tokeniser, embedding and recurrent layers."""
    if not isinstance(source.model, LanguageModel):
        raise UsageError(f"--init_from={config.init_from}: an n-gram model has no weights to give")
    values = {name: getattr(source.config, name) for name in ("tokenizer", "vocab_size", "embedding_size")}
    values |= {"lowercase": False, "one_hot": False, "vectors": None, "hub_model": None}
    if config.model == source.config.model == "rnn":
        values |= source.config.layer_settings()
        if source.config.objective == "masked":
            values["bidirectional"] = True
        elif "bidirectional" not in config._flagged and not takes_second_direction(source):
            _log.info("The language model's upper layers cannot take in a second direction, so there is one.")
            values["bidirectional"] = False
    return config.inheriting(str(config.init_from), values)


def _inherit(config: Config, source: RunDirectory) -> tuple[Preprocessor, Config]:
    stored = stored_config(source, Config, COMMAND)
    values = {name: getattr(stored, name) for name in (*_PREPROCESSOR_SETTINGS, *_MODEL_SETTINGS)}
    if has_fixed_width := stored.pooling == "concat":
        values["max_length"] = stored.max_length
    config = config.inheriting(str(source.path), values)
    config = config.or_else(max_length=migration.chosen_max_length(source.existing_record()))
    config = config.or_else(**{name: getattr(stored, name) for name in _REGULARISERS})
    Checkpoints(source.path).require_one()
    preprocessor = Preprocessor.load(source, stored)
    if not has_fixed_width:
        preprocessor = preprocessor.limited_to(config.longest_row, truncates=config.max_length is not None)
    return preprocessor, config


def _count(
    rows: dict[str, LabelledRows], splits: dict[str, Examples], preprocessor: Preprocessor
) -> dict[str, Any]:
    training = rows["train"].frame["sequence"]
    repeats = {}
    for name, examples in splits.items():
        notes = (
            f", {examples.truncated:,} of them truncated at --max_length={preprocessor.max_length}"
            if examples.truncated
            else ""
        )
        if name != "train" and preprocessor.tokenizer:
            repeats[name] = int(rows[name].frame["sequence"].isin(training).sum())
            notes += f", {repeats[name]:,} with a text that training has too" if repeats[name] else ""
        _log.info(f"{name}: {len(examples):,} rows{notes}, from {rows[name].name}")
    return {
        "cut_examples": {name: examples.truncated for name, examples in splits.items()},
        "texts_also_in_training": repeats,
        "skipped_lines": {name: dict(each.skipped) for name, each in rows.items() if each.skipped},
    }
