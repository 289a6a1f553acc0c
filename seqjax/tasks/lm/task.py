"""Training a language model by truncated backpropagation."""

import dataclasses
import logging
import os
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.base import Carry, Params
from seqjax.data.corpora import read_corpus
from seqjax.data.text import Text, read_text
from seqjax.data.tokenizer import TokenizedText, Tokenizer
from seqjax.data.windows import TrainingBatch, TrainingWindows
from seqjax.errors import UsageError
from seqjax.models.language_model import LanguageModel
from seqjax.settings import as_flag
from seqjax.tasks.lm import trained
from seqjax.tasks.lm.config import COMMAND, Config
from seqjax.tasks.lm.scoring import score
from seqjax.training import run as runs
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics, Source

_log = logging.getLogger(__name__)

_MOST_VALIDATION_STREAMS = 32
_SHORTEST_VALIDATION_STREAM = 2048
_SHAPES_THE_WEIGHTS = (
    "tokenizer",
    "embedding_size",
    "cell",
    "cell_options",
    "hidden_size",
    "num_layers",
    "tie_output",
)


@dataclasses.dataclass(frozen=True, eq=False)
class LanguageModelTask:
    model: LanguageModel
    tokenizer: Tokenizer
    texts: dict[str, TokenizedText]
    sources: dict[str, Source]
    windows: TrainingWindows
    command: str = COMMAND

    def describe_data(self) -> dict[str, Any]:
        return {"examples": {name: len(text.tokens) for name, text in self.texts.items()}}

    def assets(self) -> dict[str, str]:
        return {trained.TOKENIZER_FILE: self.tokenizer.to_json()}

    def init(self, key: jax.Array) -> tuple[Params, Carry]:
        params = self.model.fresh_params(key)
        return params, self.model.initial_carry(params, self.windows.batch_size)

    def batch(self, step: int) -> TrainingBatch:
        return self.windows.batch(step)

    def count_tokens(self, batch: TrainingBatch) -> int:
        return batch.targets.size

    def loss(
        self, params: Params, carry: Carry, batch: TrainingBatch, key: jax.Array
    ) -> tuple[jax.Array, Carry]:
        return window_loss(self.model, params, carry, batch, key)

    def evaluator(self, params: Params) -> str:
        return self.model.evaluator(params, self.windows.batch_size, self.windows.length)

    def validate(self, params: Params) -> tuple[Params, Metrics]:
        text = self.texts["valid"]
        streams = min(_MOST_VALIDATION_STREAMS, len(text.tokens) // _SHORTEST_VALIDATION_STREAM)
        return params, score(self.model, params, text, max(1, streams))

    def badness(self, metrics: Metrics) -> float:
        return metrics["loss"]

    def score(self, params: Params, run: RunDirectory) -> dict[str, Metrics]:
        return {name: score(self.model, params, text) for name, text in self.texts.items() if name != "train"}


def window_loss(
    model: LanguageModel, params: Params, carry: Carry, batch: TrainingBatch, key: jax.Array
) -> tuple[jax.Array, Carry]:
    """The mean loss on a window, and the carry for the next one."""
    fresh = model.initial_carry(params, len(batch.inputs))
    carry = jax.tree.map(lambda old, new: jnp.where(batch.continues, old, new), carry, fresh)
    bound = model.bind({"params": params}, rngs={"dropout": key})
    carry, losses = bound.losses(batch.inputs, batch.targets, carry, deterministic=False)
    return jnp.mean(losses), carry


def train(config: Config, workdir: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Trains a language model in `workdir`, or resumes the run there, and returns its result."""
    run = RunDirectory.named_by_time(COMMAND) if workdir is None else RunDirectory(workdir)
    config = config.with_text_defaults()
    given = _read_texts(config)
    texts = _with_validation_split(given, config)
    tokenizer = _choose_tokenizer(config, run, texts["train"])
    tokenized = {name: tokenizer.tokenize(text) for name, text in texts.items()}
    counts = {name: len(text.tokens) for name, text in tokenized.items()}
    if counts["train"] <= config.sequence_length:
        raise UsageError(
            f"{given['train'].name} is too short: it gives {counts['train']} tokens to train on, and "
            f"--sequence_length={config.sequence_length} needs at least {config.sequence_length + 1}"
        )
    if not counts["valid"]:
        raise UsageError(f"{texts['train'].name} is too short to spare a tenth for validation. Give --valid")

    shapes = jax.eval_shape(lambda: config.make_model(tokenizer.vocab_size).fresh_params(jax.random.key(0)))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    config = config.with_training_defaults(parameters, counts["train"], counts["valid"])
    windows = TrainingWindows(
        tokenized["train"].tokens, config.batch_size, config.sequence_length, config.seed
    )
    sources = {name: Source(text.name, text.sha256(), text.files) for name, text in given.items()}
    task = LanguageModelTask(config.make_model(tokenizer.vocab_size), tokenizer, tokenized, sources, windows)
    _describe(task, config, texts)
    source = config.init_from
    return runs.train(task, config, run, None if source is None else lambda: trained.load(source).params)


def _read_texts(config: Config) -> dict[str, Text]:
    texts = read_corpus(config.dataset) if config.dataset else {}
    for name, paths in (("train", config.train), ("valid", config.valid), ("test", config.test)):
        if paths:
            texts[name] = read_text(paths, config.encoding)
    return texts


def _with_validation_split(given: dict[str, Text], config: Config) -> dict[str, Text]:
    texts = dict(given)
    if "valid" not in texts:
        _log.info(
            "There is no --valid text, so the last tenth of the training text is held out for validation."
        )
        texts["train"], texts["valid"] = texts["train"].hold_out_last_tenth(
            whole_words=config.tokenizer == "word"
        )
    return {name: texts[name] for name in ("train", "valid", "test") if name in texts}


def _choose_tokenizer(config: Config, run: RunDirectory, text: Text) -> Tokenizer:
    assert config.tokenizer and config.vocab_size
    record = run.record()
    if record is not None and (run.path / trained.TOKENIZER_FILE).exists():
        stored = trained.stored_config(run, record)
        if stored.tokenizer == config.tokenizer:
            return trained.stored_tokenizer(run, stored)
    if config.init_from is None:
        return Tokenizer.train(config.tokenizer, text.content, config.vocab_size)
    source = trained.load(config.init_from)
    values = {name: getattr(source.config, name) for name in _SHAPES_THE_WEIGHTS}
    if needed := [as_flag(name, value) for name, value in values.items() if value != getattr(config, name)]:
        raise UsageError(
            f"--init_from={config.init_from} holds a different model. To match it, give {' '.join(needed)}"
        )
    return source.tokenizer


def _describe(task: LanguageModelTask, config: Config, texts: dict[str, Text]) -> None:
    assert config.steps
    for name, text in task.texts.items():
        unknown = f", {text.unknown_tokens:,} of them unknown" if text.unknown_tokens else ""
        _log.info("%s: %s tokens%s, from %s", name, f"{len(text.tokens):,}", unknown, texts[name].name)
    epochs = config.steps * config.batch_size * config.sequence_length / len(task.texts["train"].tokens)
    _log.info(
        f"A vocabulary of {task.tokenizer.vocab_size:,}; {config.steps:,} steps ({epochs:,.2f} epochs) "
        f"at learning rate {config.learning_rate:g} with dropout {config.dropout:g}."
    )
