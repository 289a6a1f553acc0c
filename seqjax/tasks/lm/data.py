"""From a run's settings to its tokenised splits."""

import logging
from collections.abc import Mapping
from typing import Any

from seqjax.data.datasets.corpora import read_corpus
from seqjax.data.text.corpus import Text, clipped, read_text
from seqjax.data.text.endings import Ending, endings_of
from seqjax.data.text.passages import without_copies
from seqjax.data.text.splits import hold_out_unseen, shared_passages, without_shared_files
from seqjax.data.text.tokenizer import TokenizedText, Tokenizer
from seqjax.errors import UsageError
from seqjax.models.config import LAYER_SETTINGS
from seqjax.tasks.base import Prepared, inheriting
from seqjax.tasks.lm import ngram
from seqjax.tasks.lm.config import COMMAND, Config
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import Source
from seqjax.training.stored import has_started, stored_config

_log = logging.getLogger(__name__)

TOKENIZER_FILE = "tokenizer.json"

_LONG_TO_SCORE = 10**7
_MODEL_SETTINGS = (
    *("model", "objective", "order", "tokenizer", "vocab_size", "embedding_size", "tie_output"),
    *LAYER_SETTINGS,
)


def read_data(config: Config, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Config]:
    started = has_started(run, COMMAND)
    tokenizer, endings, files = None, [], []
    as_given = run.pinned().get("every_file", False)
    if source := config.init_from:
        # A run that has started needs its source no longer.
        config, tokenizer = _inherit(config, run if started else RunDirectory(source))
        record = (run if started else RunDirectory(source)).existing_record()
        endings = [Ending(**each) for each in record["training_endings"][: -1 if started else None]]
        files = record["trained_files"]
    config = config.with_text_defaults()
    assert config.tokenizer and config.vocab_size
    given = _read_texts(config, as_given)
    texts, trained = _split(given, config, endings, [] if as_given else files, as_given)
    if not texts["train"].characters:
        raise UsageError(f"{given['train'].name} is too short: it leaves no text to train on")
    ending, fingerprint = endings_of(trained)
    whole = {each.sha256 for each in given["train"].sources if each.end <= trained.characters}
    # Another version of the library may merge in another order, so a resume keeps the run's own subwords.
    if started and (own := stored_config(run, Config, COMMAND)).tokenizer == config.tokenizer:
        tokenizer = stored_tokenizer(run, own)
    tokenizer = tokenizer or Tokenizer.train(config.tokenizer, texts["train"], config.vocab_size)
    tokenized = {name: tokenizer.tokenize(text) for name, text in texts.items()}
    _check_lengths(tokenized, given["train"].name, config)
    for name, text in tokenized.items():
        unknown = f", {text.unknown_tokens:,} of them unknown" if text.unknown_tokens else ""
        _log.info("%s: %s tokens%s, from %s", name, f"{len(text.tokens):,}", unknown, texts[name].name)
        if name != "train" and len(text.tokens) > _LONG_TO_SCORE:
            _log.warning(
                "The run ends by scoring all of that, which takes long. A shorter --%s would not.", name
            )
    sources = {name: Source(text.name, text.sha256, text.files) for name, text in given.items()}
    facts = {
        "examples": {name: len(text.tokens) for name, text in tokenized.items()},
        # Of the training texts of the runs that this one starts from, and then of its own.
        "training_endings": [each._asdict() for each in (*endings, ending)],
        "training_fingerprint": [list(each) for each in fingerprint],
        "trained_files": sorted({*files, *whole}),  # that any of them trained on whole
    }
    return Prepared(tokenizer, tokenized, sources, facts), config


def stored_tokenizer(run: RunDirectory, config: Config) -> Tokenizer:
    assert config.tokenizer
    return Tokenizer.load(config.tokenizer, run.path / TOKENIZER_FILE)


def _inherit(config: Config, source: RunDirectory) -> tuple[Config, Tokenizer]:
    if "ngram" in (config.model, stored_config(source, Config, COMMAND).model):
        raise UsageError(f"--init_from={config.init_from}: an n-gram model has no weights to give or take")
    config = inheriting(config, source, COMMAND, _MODEL_SETTINGS)
    return config, stored_tokenizer(source, config)


def _read_texts(config: Config, every_file: bool) -> dict[str, Text]:
    texts = read_corpus(config.dataset) if config.dataset else {}
    for name, paths in (("train", config.train), ("valid", config.valid), ("test", config.test)):
        if paths:
            texts[name] = read_text(paths, config.encoding, keep_repeats=every_file)
    return texts if every_file else without_shared_files(texts)


def _split(
    given: dict[str, Text], config: Config, endings: list[Ending], files: list[str], as_given: bool
) -> tuple[dict[str, Text], Text]:
    """The splits, and the part of the given text that training is taken from."""
    texts, spans = dict(given), {} if as_given else shared_passages(given)
    if "valid" not in given:
        _log.info(
            "There is no --valid text, so the last tenth of the training text is held out for validation%s.",
            ", but for any that --init_from trained on" if config.init_from else "",
        )
        whole, left_out = given["train"], spans.get("train", [])
        texts["train"], texts["valid"] = hold_out_unseen(
            whole, config.tokenizer == "word", endings, files, left_out
        )
        cut = texts["train"].characters
        spans |= {"train": clipped(left_out, 0, cut), "valid": clipped(left_out, cut, whole.characters)}
    names: list[str] = [name for name in ("train", "valid", "test") if name in texts]
    splits = {name: texts[name].without(spans.get(name, [])) for name in names}
    if "valid" not in given and not as_given:
        splits["train"] = without_copies(splits["train"], splits["valid"])
    return splits, texts["train"]


def _check_lengths(texts: dict[str, TokenizedText], name: str, config: Config) -> None:
    count = len(texts["train"].tokens)
    flag, value = (
        ("order", config.order) if config.model == "ngram" else ("sequence_length", config.sequence_length)
    )
    if count <= value:
        raise UsageError(
            f"{name} is too short: it gives {count} tokens to train on, and "
            f"--{flag}={value} needs at least {value + 1}"
        )
    if not len(texts["valid"].tokens):
        raise UsageError(f"{name} is too short to spare a tenth for validation. Give --valid")
    if config.model == "ngram":
        ngram.check_size(count, config.order)
