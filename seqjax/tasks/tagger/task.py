"""Training a tagger."""

import dataclasses
import functools
import logging
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.batching import TrainingBuckets
from seqjax.models.tagger import Inputs, Tagger
from seqjax.tasks.base import BuiltInTask, check_batch
from seqjax.tasks.lm import transfer
from seqjax.tasks.tagger import data, pretrained, scoring
from seqjax.tasks.tagger.config import COMMAND, Config
from seqjax.tasks.tagger.inference import TrainedModel
from seqjax.tasks.tagger.preprocessor import Preprocessor
from seqjax.training.metrics import Metrics
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_USUAL_WIDTH = 256


class Batch(NamedTuple):
    inputs: Inputs
    tags: Any  # [B, T]


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """A tag for each word. A batch is a `Batch`."""

    config: Config = Config()

    command, trained_class = COMMAND, TrainedModel
    reported_metrics = ("accuracy", "loss", "span_f1", "span_precision", "span_recall")
    read_data = staticmethod(data.read_data)

    @classmethod
    def comparison_basis(cls, run: Any, metric: str) -> dict[str, Any]:
        """The loss leaves out the tags that training lacks."""
        return {"training data": run.training_data} if metric == "loss" else {}

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=Preprocessor.load(run, self.config))

    @functools.cached_property
    def order(self) -> TrainingBuckets:
        config, widths = self.config, self.splits["train"].examples.widths
        return TrainingBuckets(
            widths, config.batch_size, config.seed, None, config.max_length or _USUAL_WIDTH
        )

    def default_config(self) -> Config:
        check_batch(self.config, self.order.peak_width, self.preprocessor.vectors)
        config = self.config.with_training_defaults(self.order.steps_per_epoch, self.order.mean_width)
        _log.info(
            f"{len(self.preprocessor.tags):,} tags; {config.describe_length(self.order.steps_per_epoch)}"
        )
        return config

    def rows(self, rows: np.ndarray, width: int) -> Batch:
        examples = self.splits["train"].examples
        return Batch(self.preprocessor.inputs(examples, rows, width), examples.tags.padded(rows, width))

    def count_tokens(self, index: int) -> int:
        return int(self.splits["train"].examples.forms.lengths[self.order.batch(index)[0]].sum())

    def make_model(self) -> Tagger:
        return self.preprocessor.make_model(self.config)

    def init(self, key: jax.Array) -> Params:
        return self.preprocessor.init_params(self.model, key)

    def warm_start(self, params: Params, state: Any) -> tuple[Params, Any]:
        if (source := self.prepared.language_model) is None:
            return super().warm_start(params, state)
        return transfer.with_layers(params, source) if pretrained.gives_layers(source) else params, state

    def predict(self, params: Params, inputs: Inputs) -> jax.Array:
        """Logits `[B, T, tags]`, to which a CRF adds its transitions."""
        return self.bound(params)(inputs)

    def row_weights(self, batch: Batch) -> Any:
        return batch.inputs.lengths

    def loss(self, params: Params, batch: Batch, key: jax.Array | None) -> Any:
        """Each sentence's nats a word."""
        bound, lengths = self.bound(params, key), batch.inputs.lengths
        losses = bound.losses(bound(batch.inputs, key is None), lengths, batch.tags, all_known=True)
        return losses / jnp.maximum(lengths, 1), {}

    def evaluate(self, params: Params, state: Any, split: data.Tagged) -> Metrics:
        return scoring.score(self.model, params, self.preprocessor, *split)
