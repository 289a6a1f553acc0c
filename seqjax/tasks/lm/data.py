"""From a run's settings to its tokenised splits."""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqjax.data.datasets.corpora import read_corpus
from seqjax.data.text.corpus import Text, clipped, read_text
from seqjax.data.text.documents import Documents, tokenize_documents
from seqjax.data.text.endings import Ending, endings_of
from seqjax.data.text.passages import without_copies
from seqjax.data.text.splits import hold_out_unseen, shared_passages, without_shared_files
from seqjax.data.text.strings import read_strings
from seqjax.data.text.tokenizer import TokenizedText, Tokenizer
from seqjax.errors import UsageError
from seqjax.models import ngram
from seqjax.tasks.base import SPLITS, Prepared, inheriting, source_run
from seqjax.tasks.lm.config import COMMAND, Config
from seqjax.training.reading_once import for_any_width
from seqjax.training.run_directory import RunDirectory
from seqjax.training.splits import Source
from seqjax.training.stored import has_started, stored_config

_log = logging.getLogger(__name__)

TOKENIZER_FILE = "tokenizer.json"

_LONG_TO_SCORE = 10**7
_MODEL_SETTINGS = ("model", "objective", "order", "tokenizer", "vocab_size", "embedding_size", "tie_output")
_DOCUMENT_SETTINGS = ("documents", "document_separator")


@for_any_width
def read_data(config: Config, run: RunDirectory, data: Mapping[str, Any]) -> tuple[Prepared, Config]:
    started, as_given = has_started(run), run.pinned().get("every_file", False)
    tokenizer, endings, files, saw_lines = None, [], [], False
    if source := source_run(config, run):
        theirs = stored_config(source, type(config), COMMAND)
        if "ngram" in (config.model, theirs.model):
            raise UsageError(
                f"--init_from={config.init_from}: an n-gram model has no weights to give or take"
            )
        layers, record = theirs.layer_settings(config.attention_window), source.existing_record()
        config = inheriting(config, source, COMMAND, _MODEL_SETTINGS, **layers)
        if not (config.has_documents or config._flagged & {*_DOCUMENT_SETTINGS}):
            config = config.inheriting(str(source.path), {n: getattr(theirs, n) for n in _DOCUMENT_SETTINGS})
        tokenizer, files = stored_tokenizer(source, config), record["trained_files"]
        saw_lines = record.get("has_line_breaks", True)
        endings = [Ending(**each) for each in record["training_endings"][: -1 if started else None]]
    config = config.with_text_defaults("train" in data)
    assert config.tokenizer and config.vocab_size
    given, documents = _read_texts(config, data, as_given), None
    if config.has_documents:
        documents = Documents(config.documents, config.document_separator).as_in(given["train"])
        given = {name: documents.marked(text) for name, text in given.items()}
    texts, trained = _split(given, config, endings, [] if as_given else files, as_given)
    if not texts["train"].characters:
        raise UsageError(f"{given['train'].name} is too short: it leaves no text to train on")
    ending, fingerprint = endings_of(trained)
    whole = {each.sha256 for each in given["train"].sources if each.end <= trained.characters}
    # Another version of the library may merge in another order, so a resume keeps the run's own subwords.
    if started and (own := stored_config(run, type(config), COMMAND)).tokenizer == config.tokenizer:
        tokenizer = stored_tokenizer(run, own)
    tokenizer = tokenizer or Tokenizer.train(config.tokenizer, texts["train"], config.vocab_size)
    tokenize = tokenize_documents if documents else Tokenizer.tokenize
    tokenized = {name: tokenize(tokenizer, text) for name, text in texts.items()}
    _check_lengths(tokenized, given["train"].name, config)
    for name, text in tokenized.items():
        unknown = f", {text.unknown_tokens:,} of them unknown" if text.unknown_tokens else ""
        within = "" if text.starts is None else f" in {np.count_nonzero(text.starts):,} documents"
        _log.info(f"{name}: {len(text.tokens):,} tokens{within}{unknown}, from {texts[name].name}")
        if name != "train" and len(text.tokens) > _LONG_TO_SCORE:
            _log.warning(
                f"The run ends by scoring all of that, which takes long. A shorter --{name} would not."
            )
    sources = {name: Source(text.name, text.sha256, text.files) for name, text in given.items()}
    facts: dict[str, Any] = {
        "examples": {name: len(text.tokens) for name, text in tokenized.items()},
        # Of the training texts of the runs that this one starts from, and then of its own.
        "training_endings": [each._asdict() for each in (*endings, ending)],
        "training_fingerprint": [list(each) for each in fingerprint],
        "trained_files": sorted({*files, *whole}),  # that any of them trained on whole
        "has_line_breaks": saw_lines or _has_line_breaks(tokenizer, tokenized["train"].tokens),
    }
    if documents:
        starts = {name: hashlib.sha256(text.starts.tobytes()).hexdigest() for name, text in given.items()}
        facts["documents"] = {"end": documents.end, "starts_sha256": starts}
        _check_same_documents(run, config, sources, starts)
    return Prepared(tokenizer, tokenized, sources, facts), config


def stored_tokenizer(run: RunDirectory, config: Config) -> Tokenizer:
    assert config.tokenizer
    return Tokenizer.load(config.tokenizer, run.path / TOKENIZER_FILE)


def _has_line_breaks(tokenizer: Tokenizer, tokens: np.ndarray) -> bool:
    """One that only ends the file teaches nothing."""
    is_break, inner = np.array([b"\n" in each for each in tokenizer.token_bytes()]), tokens[:-1]
    return any(is_break[inner[first : first + 2**20]].any() for first in range(0, len(inner), 2**20))


def _read_texts(config: Config, data: Mapping[str, Any], every_file: bool) -> dict[str, Text]:
    texts = read_corpus(config.dataset) if config.dataset else {}
    for name in SPLITS:
        if name in data:
            texts[name] = read_strings(f'data["{name}"]', data[name], config.encoding)
        elif paths := getattr(config, name):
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
    splits = {name: texts[name].without(spans.get(name, [])) for name in SPLITS if name in texts}
    if "valid" not in given and not as_given:
        splits["train"] = without_copies(splits["train"], splits["valid"])
    return splits, texts["train"]


def _check_same_documents(run: RunDirectory, config: Config, sources: dict[str, Source], starts: Any) -> None:
    """A resume compares the settings and the text, and neither shows where its files or items start."""
    record = run.record() or {"settings": {}}
    if any(record["settings"].get(name) != getattr(config, name) for name in _DOCUMENT_SETTINGS):
        return
    for name, theirs in record["documents"]["starts_sha256"].items():
        if starts.get(name, theirs) != theirs and sources[name].sha256 == record["data_sha256"][name]:
            raise UsageError(
                f"cannot resume the run in {run.path}: {sources[name].name} has the same text in other "
                "documents. Repeat its data, or give a new --workdir"
            )


def _check_lengths(texts: dict[str, TokenizedText], name: str, config: Config) -> None:
    count, flag = len(texts["train"].tokens), "order" if config.model == "ngram" else "sequence_length"
    if count <= (value := getattr(config, flag)):
        raise UsageError(
            f"{name} is too short: it gives {count} tokens to train on, and "
            f"--{flag}={value} needs at least {value + 1}"
        )
    if not len(texts["valid"].tokens):
        raise UsageError(f"{name} is too short to spare a tenth for validation. Give --valid")
    if config.model == "ngram":
        ngram.check_size(count, config.order)
