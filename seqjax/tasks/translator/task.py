"""Training a translator."""

import dataclasses
import logging
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.batching import TrainingBuckets
from seqjax.errors import UsageError
from seqjax.models import softmax
from seqjax.models.padding import token_loss_weights
from seqjax.models.translator import Inputs, Translator
from seqjax.tasks.batching import check_batch, own_rows
from seqjax.tasks.preflight import open_run
from seqjax.tasks.translator import scoring, trained
from seqjax.tasks.translator.bleu import NO_SACREBLEU
from seqjax.tasks.translator.config import COMMAND, Config
from seqjax.tasks.translator.preparation import Data, prepare
from seqjax.training import run as runs
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics, Source, selection_metric_by

_log = logging.getLogger(__name__)

_USUAL_WIDTH = 256


class PairBuckets:
    """Buckets by the longer side of each pair, with sources measured in their usual ratio to targets."""

    def __init__(self, data: Data, config: Config) -> None:
        examples, self._rows = data.splits["train"], data.trained_rows
        assert examples.targets
        sources, targets = examples.sources.lengths[self._rows], examples.targets.lengths[self._rows]
        ratio = targets.sum() / sources.sum()
        sizes = np.maximum(targets, np.round(sources * ratio).astype(int))
        usual_width = None if config.max_length else math.ceil(_USUAL_WIDTH * min(1, ratio))
        self.buckets = TrainingBuckets(sizes, config.batch_size, config.seed, usual_width=usual_width)
        self._tokens = targets
        self.widths = {
            width: (int(sources[sizes <= width].max()), int(targets[sizes <= width].max()))
            for width in self.buckets.widths
        }
        self.sizes = {pair: self.buckets.sizes[width] for width, pair in self.widths.items()}
        self.peak_width = max(math.ceil(max(pair) * n / config.batch_size) for pair, n in self.sizes.items())

    def batch(self, index: int) -> tuple[np.ndarray, int, int]:
        """The rows, and the widths of their sources and their targets."""
        drawn, width = self.buckets.batch(index)
        return self._rows[drawn], *self.widths[width]

    def count_tokens(self, index: int) -> int:
        return int(self._tokens[self.buckets.batch(index)[0]].sum())


@dataclasses.dataclass(frozen=True, eq=False)
class TranslatorTask:
    config: Config
    model: Translator
    data: Data
    batches: PairBuckets
    command: str = COMMAND

    @property
    def sources(self) -> dict[str, Source]:
        return self.data.sources

    def describe_data(self) -> dict[str, Any]:
        return self.data.counts

    def assets(self) -> dict[str, str | bytes]:
        return {**self.data.preprocessor.files(), **self.data.pairs.files}

    def init(self, key: jax.Array) -> tuple[Params, Carry]:
        return self.data.preprocessor.init_params(self.model, key), ()

    def batch(self, index: int, rows: np.ndarray) -> Inputs:
        drawn, *widths = self.batches.batch(index)
        return self.data.splits["train"].inputs(own_rows(drawn, rows, self.config), *widths)

    def count_tokens(self, index: int) -> int:
        return self.batches.count_tokens(index)

    def loss(self, params: Params, carry: Carry, batch: Inputs, key: jax.Array) -> tuple[jax.Array, Carry]:
        """Only its gradient includes the smoothing, so that its value compares with validation's."""
        bound = self.model.bind({"params": params}, rngs={"dropout": key})
        states, output = bound.teacher_forcing(batch, deterministic=False)[0], bound.output()
        rows = self.batches.sizes[batch.source.shape[1], batch.target.shape[1]]
        weights = token_loss_weights(batch.target_lengths, batch.target.shape[1], rows)
        loss = softmax.weighted_loss(output, states, batch.target, weights, self.model.implementation)
        smoothing = jnp.sum(weights * softmax.smoothing_term(output, states, batch.target))
        return loss + self.config.label_smoothing * (smoothing - jax.lax.stop_gradient(smoothing)), carry

    def validate(self, params: Params) -> tuple[Params, Metrics]:
        if self.config.select_by == "loss":
            return params, scoring.likelihood(self.model, params, self.data.splits["valid"])
        scores = self._score(params, "valid", dataclasses.replace(self.config, beam_size=1))
        return params, {name: value for name, value in scores.items() if not isinstance(value, str)}

    def selection_metric(self, metrics: Metrics) -> float:
        return selection_metric_by(self.config.select_by, metrics)

    def score(self, params: Params, run: RunDirectory) -> dict[str, Metrics]:
        return {
            split: self._score(params, split, self.config) for split in self.data.splits if split != "train"
        }

    def _score(self, params: Params, split: str, config: Config) -> dict[str, Any]:
        data = self.data
        return scoring.score(
            self.model, params, data.preprocessor, data.splits[split], data.pairs.rows[split], config
        )


def train(
    config: Config, workdir: str | os.PathLike[str] | None = None, *, on_log: runs.OnLog = None
) -> dict[str, Any]:
    """Trains a translator in `workdir`, or resumes the run there, and returns its result."""
    if not scoring.has_sacrebleu():
        if config.select_by != "loss":
            raise UsageError(f"--select_by={config.select_by}: {NO_SACREBLEU}")
        _log.warning("%s. Without it, the run is scored by its loss alone.", NO_SACREBLEU)
    run = open_run(config, workdir, COMMAND)
    data, config = prepare(config, run)
    batches = PairBuckets(data, config)
    steps = data.splits["train"].sources.values
    check_batch(config, batches.peak_width, steps if steps.ndim > 1 else None)
    config = config.with_training_defaults(batches.buckets.steps_per_epoch, batches.buckets.mean_width)
    _log.info(config.describe_length(batches.buckets.steps_per_epoch))
    task = TranslatorTask(config, data.preprocessor.make_model(config), data, batches)
    scoring.check_search(task.model, config)
    inherited = (lambda initial: trained.load(source).params) if (source := config.init_from) else None
    return runs.train(task, config, run, inherited, on_log)
