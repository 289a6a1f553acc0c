"""Training a language model."""

import dataclasses
import functools
import logging
import os
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.text.tokenizer import TokenizedText
from seqjax.models.language_model import LanguageModel
from seqjax.tasks.lm import causal, masked, ngram, trained
from seqjax.tasks.lm.config import COMMAND, Config
from seqjax.tasks.lm.corpus import Corpus, prepare
from seqjax.tasks.lm.scoring import from_loss
from seqjax.tasks.lm.windows import TrainingBatch, TrainingWindows
from seqjax.tasks.preflight import open_run
from seqjax.training import run as runs
from seqjax.training.migration.text import charges_for_unknown
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics, Source

_log = logging.getLogger(__name__)

_MAX_VALIDATION_TOKENS = 2**20
_MAX_VALIDATION_STREAMS = 32
_MIN_VALIDATION_STREAM_LENGTH = 2048
_MAX_TOKENS_COUNTED = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class CausalTask:
    config: Config
    model: LanguageModel
    corpus: Corpus
    windows: TrainingWindows
    command: str = COMMAND

    @property
    def sources(self) -> dict[str, Source]:
        return self.corpus.sources

    def describe_data(self) -> dict[str, Any]:
        return self.corpus.describe_data()

    def assets(self) -> dict[str, str]:
        return self.corpus.assets()

    def init(self, key: jax.Array) -> tuple[Params, Carry]:
        params = self.config.init_params(self.model, key)
        if self.config.init != "uniform":
            params = params | {"output_bias": self._log_frequencies()}
        return params, self.model.initial_carry(params, self.windows.batch_size)

    def batch(self, index: int, rows: np.ndarray) -> TrainingBatch:
        return self.windows.batch(index, rows)

    def count_tokens(self, index: int) -> int:
        return self.windows.batch_size * self.windows.length

    def loss(self, params: Params, carry: Carry, batch: Any, key: jax.Array) -> tuple[jax.Array, Carry]:
        return causal.window_loss(self.model, params, carry, batch, key, self.config.batch_size)

    def validate(self, params: Params) -> tuple[Params, Metrics]:
        text = self.corpus.texts["valid"].head(_MAX_VALIDATION_TOKENS)
        streams = min(_MAX_VALIDATION_STREAMS, len(text.tokens) // _MIN_VALIDATION_STREAM_LENGTH)
        return params, self._score(params, text, max(1, streams))

    def selection_metric(self, metrics: Metrics) -> float:
        return metrics["loss"]

    def score(self, params: Params, run: RunDirectory) -> dict[str, Metrics]:
        return {name: self._score(params, text, 1) for name, text in self.corpus.held_out().items()}

    def _score(self, params: Params, text: TokenizedText, streams: int) -> Metrics:
        return causal.score(self.model, params, text, streams)

    def _log_frequencies(self) -> np.ndarray:
        """A bias that starts the model as a unigram model, which small steps would take long to reach."""
        counts = np.bincount(self.windows.tokens[:_MAX_TOKENS_COUNTED], minlength=self.model.vocab_size)
        logs = np.log(counts + 1.0)
        return (logs - logs.mean()).astype(np.float32)


class MaskedTask(CausalTask):
    """Each window stands alone, so the carry is handed on untouched."""

    def loss(self, params: Params, carry: Carry, batch: Any, key: jax.Array) -> tuple[jax.Array, Carry]:
        rate, rows = self.config.mask_rate, self.config.batch_size
        return masked.window_loss(self.model, params, batch.inputs, rate, key, rows), carry

    def _score(self, params: Params, text: TokenizedText, streams: int) -> Metrics:
        return masked.score(self.model, params, text, self.windows.length)


def train(
    config: Config, workdir: str | os.PathLike[str] | None = None, *, on_log: runs.OnLog = None
) -> dict[str, Any]:
    """Trains a language model in `workdir`, or resumes the run there, and returns its result."""
    run = open_run(config, workdir, COMMAND)
    corpus, config = prepare(config, run)
    result = _fit(corpus, config, run, on_log)
    if not charges_for_unknown(result["valid"]):
        result |= {name: from_loss(result[name]["loss"], text) for name, text in corpus.held_out().items()}
    return result


def _fit(corpus: Corpus, config: Config, run: RunDirectory, on_log: runs.OnLog) -> dict[str, Any]:
    if config.model == "ngram":
        ngram.check_size(corpus, config.order)
        return runs.fit_closed_form(corpus, config, run, functools.partial(ngram.fit, corpus, config.order))

    vocab_size, tokens = corpus.tokenizer.vocab_size, corpus.texts["train"].tokens
    shapes = jax.eval_shape(config.make_model(vocab_size).init_params, jax.random.key(0))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    validated = min(_MAX_VALIDATION_TOKENS, len(corpus.texts["valid"].tokens))
    config = config.with_training_defaults(parameters, len(tokens), validated)
    assert config.steps
    epochs = (
        config.steps * config.accumulation_steps * config.batch_size * config.sequence_length / len(tokens)
    )
    _log.info(
        f"A vocabulary of {vocab_size:,}; {config.steps:,} steps ({epochs:,.2f} epochs) "
        f"{config.describe_rate()} with dropout {config.dropout:g}."
    )
    windows = TrainingWindows(
        tokens, config.batch_size, config.sequence_length, config.seed, config.shift_windows
    )
    kind = MaskedTask if config.objective == "masked" else CausalTask
    task, source = kind(config, config.make_model(vocab_size), corpus, windows), config.init_from
    return runs.train(
        task, config, run, None if source is None else lambda initial: trained.load(source).params, on_log
    )
