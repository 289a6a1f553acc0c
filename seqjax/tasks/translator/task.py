"""Training a translator."""

import dataclasses
import functools
import logging
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.batching import TrainingBuckets
from seqjax.models import softmax
from seqjax.models.translator import Inputs, Translator
from seqjax.tasks.base import BuiltInTask, check_batch
from seqjax.tasks.translator import data, scoring
from seqjax.tasks.translator.config import COMMAND, Config
from seqjax.tasks.translator.inference import TrainedModel
from seqjax.tasks.translator.preprocessor import Preprocessor
from seqjax.training.metrics import Metrics
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_USUAL_WIDTH = 256


class PairBuckets(TrainingBuckets):
    """Buckets by the longer side of each pair, with sources measured in their usual ratio to targets.

    Attributes:
      pair_widths: those of the sources and the targets, by the bucket's width.
    """

    def __init__(self, train: data.Encoded, config: Config) -> None:
        assert train.examples.targets
        sources, targets = (
            train.examples.sources.lengths[train.rows],
            train.examples.targets.lengths[train.rows],
        )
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


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """Sequence to sequence. A batch is the model's `Inputs`."""

    config: Config = Config()

    command, trained_class = COMMAND, TrainedModel
    reported_metrics = ("loss", "perplexity", "bits_per_character", "bleu", "chrf")
    metric_needs = {"bleu": "sacrebleu", "chrf": "sacrebleu"}  # noqa: RUF012
    metric_if_varied = dict.fromkeys(("tokenizer", "vocab_size"), "bits_per_character")
    read_data = staticmethod(data.read_data)

    @classmethod
    def comparison_basis(cls, run: Any, metric: str) -> dict[str, Any]:
        if metric not in ("bleu", "chrf"):
            return cls.likelihood_basis(run, metric)
        # Until a run has finished, its figure is of a greedy search.
        unsigned = metric == "bleu" and run.settings["bleu_tokenizer"], run.is_finished
        return {f"definition of {metric}": run.scores.get(f"{metric}_signature", unsigned)}

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=Preprocessor.load(run, self.config.tokenizer))

    @functools.cached_property
    def order(self) -> PairBuckets:
        return PairBuckets(self.splits["train"], self.config)

    def default_config(self) -> Config:
        steps = self.splits["train"].examples.sources.values
        check_batch(self.config, self.order.peak_width, steps if steps.ndim > 1 else None)
        config = self.config.with_training_defaults(self.order.steps_per_epoch, self.order.mean_width)
        _log.info(config.describe_length(self.order.steps_per_epoch))
        scoring.check_search(self.model, config)
        return config

    def rows(self, rows: np.ndarray, width: int) -> Inputs:
        train = self.splits["train"]
        return train.examples.inputs(train.rows[rows], *self.order.pair_widths[width])

    def count_tokens(self, index: int) -> int:
        train = self.splits["train"]
        return int(train.examples.targets.lengths[train.rows[self.order.batch(index)[0]]].sum())

    def make_model(self) -> Translator:
        return self.preprocessor.make_model(self.config)

    def init(self, key: jax.Array) -> Params:
        return self.preprocessor.init_params(self.model, key)

    def predict(self, params: Params, inputs: Inputs) -> jax.Array:
        """Logits `[B, T, V]`, for each target token given those before it."""
        return self.bound(params)(inputs)

    def batch_loss(self, params: Params, batch: Inputs, key: jax.Array | None, weights: Any) -> Any:
        """The "loss" that is logged leaves the smoothing out, so that it compares with validation's."""
        bound = self.bound(params, key)
        states, output = bound.teacher_forcing(batch, deterministic=key is None)[0], bound.output()
        is_real = (jnp.arange(batch.target.shape[1])[None] < batch.target_lengths[:, None]) & (
            weights[:, None] > 0
        )
        shares = is_real / jnp.maximum(is_real.sum(), 1)
        loss = softmax.weighted_loss(output, states, batch.target, shares, self.model.implementation)
        smoothing = jnp.sum(shares * softmax.smoothing_term(output, states, batch.target))
        return loss + self.config.label_smoothing * smoothing, {"loss": loss}

    def evaluate(self, params: Params, state: Any, split: data.Encoded, **search: Any) -> Metrics:
        config = dataclasses.replace(self.config, **search)
        return scoring.score(self.model, params, self.preprocessor, split.examples, split.pairs, config)

    def validate(self, params: Params, state: Any, step: int) -> tuple[Any, Metrics]:
        """Searching is slow, so it is greedy, and done only if it selects the checkpoint."""
        if self.select_by == "loss":
            return state, scoring.likelihood(self.model, params, self.splits["valid"].examples)
        return state, self.evaluate(params, state, self.splits["valid"], beam_size=1)
