"""From a run's settings to its encoded splits."""

import dataclasses
import logging
from typing import Any

from seqjax.data.labelled_sets import LABELLED_SETS
from seqjax.data.row_tokenizer import suitable_kind
from seqjax.data.rows import LabelledRows
from seqjax.errors import UsageError
from seqjax.tasks import lm
from seqjax.tasks.classifier import transfer
from seqjax.tasks.classifier.config import COMMAND, Config
from seqjax.tasks.classifier.encoder import TOKENIZER_FILE, Encoder, Examples, feature_count, stored_tokenizer
from seqjax.tasks.classifier.fitting import Vocabulary, fit_encoder, pretrained_source
from seqjax.tasks.classifier.splits import find_labels, read_given, with_validation_split
from seqjax.tasks.lm.config import COMMAND as LM_COMMAND
from seqjax.tasks.stored import source_run, stored_config
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Source

_log = logging.getLogger(__name__)

_SHAPES_THE_ENCODER = (
    *("tokenizer", "lowercase", "vocab_size", "kmer_size", "max_length", "ngrams", "vectors", "hub_model"),
    *("numeric_columns", "category_columns"),
)
_SHAPES_THE_MODEL = (
    *("model", "cell", "cell_options", "hidden_size", "num_layers", "bidirectional", "pooling", "activation"),
    *("last_hidden_size", "residual", "embedding_size", "one_hot", "freeze_embeddings"),
)
_REGULARISERS = ("dropout", "word_dropout", "adversarial")


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    encoder: Encoder
    splits: dict[str, Examples]
    sources: dict[str, Source]
    counts: dict[str, Any]
    language_model: lm.TrainedModel | None  # that the run starts from


def prepare(config: Config, run: RunDirectory) -> tuple[Data, Config]:
    """The data, and `config` with every default that shapes the model. No text is held after this."""
    source, language_model = source_run(config, run, COMMAND), None
    if source and source.existing_record()["command"] == LM_COMMAND:
        language_model = lm.load(source.path)
        source = None
        config = transfer.adopt_settings(config, language_model)
    given, config = read_given(config)
    labels = () if source else find_labels(given["train"])
    rows = with_validation_split(given)
    frame = rows["train"].frame
    if source:
        encoder, config = _inherit(config, source)
        splits = {"train": encoder.encode(frame)}
    else:
        open_length = config.max_length is None
        config = _with_input_defaults(config, rows["train"])
        ready = (
            transfer.vocabulary(config, language_model) if language_model else _stored_subwords(config, run)
        )
        encoder, examples = fit_encoder(frame, labels, config, ready)
        if config.pooling == "concat" and open_length:
            # A weight for a position that no training row reaches would stay random.
            config = dataclasses.replace(config, max_length=max(1, int(examples.sequences.lengths.max())))
            encoder = encoder.cutting_at(config.max_length or 1)
        splits = {"train": examples}
    splits |= {name: encoder.encode(each.frame) for name, each in rows.items() if name != "train"}
    sources = {name: Source(each.name, each.sha256(), each.files) for name, each in given.items()}
    sources |= pretrained_source(encoder, config)
    return Data(encoder, splits, sources, _count(rows, splits, encoder), language_model), config


def _with_input_defaults(config: Config, rows: LabelledRows) -> Config:
    config = config.or_else(pooling="max" if config.model == "rnn" else "mean")
    sequences = rows.frame["sequence"].tolist()
    if feature_count(sequences[0]) is not None:
        if config.init_from:
            raise UsageError(f"--init_from={config.init_from} reads text, and {rows.name} holds numbers")
        return config.with_numeric_defaults(max(len(sequence) for sequence in sequences))
    if config.dataset:
        return config.with_text_defaults(LABELLED_SETS[config.dataset].tokenizer)
    return config.with_text_defaults(suitable_kind([text for text in sequences if isinstance(text, str)]))


def _stored_subwords(config: Config, run: RunDirectory) -> Vocabulary | None:
    """Another version of the library may merge in another order, so a resume keeps the run's own subwords."""
    record = run.record()
    if record and record["command"] == COMMAND and (run.path / TOKENIZER_FILE).exists():
        stored = Config.from_stored(record["settings"])
        if stored.tokenizer == config.tokenizer == "bpe":
            return stored_tokenizer(run, config), None
    return None


def _inherit(config: Config, source: RunDirectory) -> tuple[Encoder, Config]:
    stored = stored_config(source, Config, COMMAND)
    values = {name: getattr(stored, name) for name in (*_SHAPES_THE_ENCODER, *_SHAPES_THE_MODEL)}
    config = config.inheriting(str(source.path), values)
    config = config.or_else(**{name: getattr(stored, name) for name in _REGULARISERS})
    Checkpoints(source.path).require_one()
    return Encoder.load(source, stored), config


def _count(rows: dict[str, LabelledRows], splits: dict[str, Examples], encoder: Encoder) -> dict[str, Any]:
    training = rows["train"].frame["sequence"]
    repeats = {}
    for name, examples in splits.items():
        notes = f", {examples.cut:,} of them cut at --max_length={encoder.max_length}" if examples.cut else ""
        if name != "train" and encoder.tokenizer:
            repeats[name] = int(rows[name].frame["sequence"].isin(training).sum())
            notes += f", {repeats[name]:,} with a text that training has too" if repeats[name] else ""
        _log.info(f"{name}: {len(examples):,} rows{notes}, from {rows[name].name}")
    return {
        "examples": {name: len(examples) for name, examples in splits.items()},
        "cut_examples": {name: examples.cut for name, examples in splits.items()},
        "texts_also_in_training": repeats,
        "skipped_lines": {name: dict(each.skipped) for name, each in rows.items() if each.skipped},
    }
