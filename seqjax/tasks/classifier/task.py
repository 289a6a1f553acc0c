"""Training a classifier."""

import dataclasses
import functools
import logging
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.batching import TrainingBuckets
from seqjax.errors import UsageError, listed, shortened
from seqjax.models.classifier import Classifier, Inputs
from seqjax.tasks.base import BuiltInTask, check_batch
from seqjax.tasks.classifier import data, report, transfer
from seqjax.tasks.classifier.config import COMMAND, Config
from seqjax.tasks.classifier.inference import TrainedModel
from seqjax.tasks.classifier.losses import row_losses
from seqjax.tasks.classifier.model import init_params, make_model
from seqjax.tasks.classifier.preprocessor import Examples, Preprocessor
from seqjax.tasks.classifier.scoring import Scores, fit_blend, head_logits, log_probabilities
from seqjax.training.metrics import Metrics
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_MAX_BLEND_ROWS = 4096
_USUAL_WIDTH = 512


class Batch(NamedTuple):
    inputs: Inputs
    labels: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """A label for each sequence. A batch is a `Batch`. The state is the "blend": a weight for each head."""

    config: Config = Config()
    weighs_validation: bool = dataclasses.field(default=True, kw_only=True, compare=False, repr=False)

    command, trained_class = COMMAND, TrainedModel
    reported_metrics = ("loss", "accuracy", "macro_f1")
    read_data = staticmethod(data.read_data)

    def prepare(self, run: RunDirectory) -> Self:
        weighs = bool(self.config.class_weights) and run.pinned().get("weighs_validation", True)
        return dataclasses.replace(super().prepare(run), weighs_validation=weighs)

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=Preprocessor.load(run, self.config))

    @functools.cached_property
    def order(self) -> TrainingBuckets:
        config, lengths = self.config, self.splits["train"].sequences.lengths
        fixed_width = self.preprocessor.max_length if config.pooling == "concat" else None
        return TrainingBuckets(
            lengths, config.batch_size, config.seed, fixed_width, config.max_length or _USUAL_WIDTH
        )

    def default_config(self) -> Config:
        preprocessor, order = self.preprocessor, self.order
        vectors = preprocessor.pretrained if preprocessor.tokenizer else self.splits["train"].sequences.values
        check_batch(self.config, order.peak_width, vectors)
        config = self.config.with_training_defaults(
            order.steps_per_epoch, order.mean_width, len(self.splits["valid"])
        )
        _log.info(f"{len(self.class_weights):,} classes; {config.describe_length(order.steps_per_epoch)}")
        return config

    def rows(self, rows: np.ndarray, width: int) -> Batch:
        examples = self.splits["train"]
        return Batch(self.preprocessor.inputs(examples, rows, width), examples.labels[rows])

    def count_tokens(self, index: int) -> int:
        return int(self.splits["train"].sequences.lengths[self.order.batch(index)[0]].sum())

    def make_model(self) -> Classifier:
        return make_model(self.config, self.preprocessor)

    def init(self, key: jax.Array) -> Params:
        return init_params(self.model, self.preprocessor, key)

    def init_state(self, key: jax.Array) -> Any:
        heads = 2 if self.model.ngram_count else 1
        return {"blend": jnp.full(heads, 1 / heads, jnp.float32)}

    def warm_start(self, params: Params, state: Any) -> tuple[Params, Any]:
        if source := self.prepared.language_model:
            return transfer.with_layers(params, self.preprocessor, source), state
        return super().warm_start(params, state)

    def predict(self, params: Params, inputs: Inputs, state: Any) -> jax.Array:
        """Logits `[B, classes]`."""
        return jnp.sum(self.bound(params)(inputs) * state["blend"][None, :, None], 1)

    def loss(self, params: Params, batch: Batch, key: jax.Array | None) -> Any:
        losses = row_losses(self.model, self.config, params, batch.inputs, batch.labels, key)
        return jnp.take(self.class_weights, batch.labels) * losses, {}

    def validate(self, params: Params, state: Any, step: int) -> tuple[Any, Metrics]:
        examples = self.splits["valid"]
        sample = np.arange(0, len(examples), math.ceil(len(examples) / _MAX_BLEND_ROWS))
        parts = zip(*head_logits(self.model, params, self.preprocessor, examples, sample), strict=True)
        order, logits = map(np.concatenate, parts)
        labels = examples.labels[sample[order]]
        state = {"blend": fit_blend(logits, labels, self.class_weights[labels])}
        # Random weights score alike on any rows, so a sample will do.
        if len(sample) == len(examples) or not (step or self.config.init_from):
            (scores := Scores.empty(self.model.classes)).add(
                log_probabilities(logits, state["blend"]), labels
            )
        else:
            scores = self._scores(params, state, examples)
        weighted = {"weighted_loss": scores.loss(self.class_weights)} if self.weighs_validation else {}
        return state, scores.metrics() | weighted

    def selection_metric(self, metrics: Metrics) -> float:
        """By the plain loss, an untrained model can beat one that has learned what the weights ask for."""
        return super().selection_metric(metrics | {"loss": metrics.get("weighted_loss", metrics["loss"])})

    def evaluate(self, params: Params, state: Any, split: Examples) -> Metrics:
        return self._scores(params, state, split).metrics()

    def score(self, params: Params, state: Any, run: RunDirectory) -> dict[str, Metrics]:
        results = {}
        for name in [name for name in self.splits if name != "train"]:
            scores = self._scores(params, state, self.splits[name])
            results[name], table = scores.metrics(), report.class_table(scores.confusion, self.preprocessor)
            run.write(f"classes_{name}.txt", table)
            run.write(f"confusion_{name}.png", report.draw_confusion(scores.confusion, self.preprocessor))
            if name == "valid":  # A sweep's log must not show its trials' test scores.
                _log.info("On the validation split:\n%s", table)
        return results

    @functools.cached_property
    def class_weights(self) -> np.ndarray:
        """A weight for each class, with a mean of 1 over the training rows."""
        labels, counts = self.preprocessor.labels, self.preprocessor.label_counts
        weights = np.ones(len(labels))
        for label, weight in self.config.weights_by_label():
            if label is None:
                weights /= counts
            elif label in labels:
                weights[labels.index(label)] *= weight
            else:
                raise UsageError(
                    f"--class_weights: {shortened(label)} is no label; the labels are {listed(labels)}"
                )
        return (weights / np.average(weights, weights=counts)).astype(np.float32)

    def _scores(self, params: Params, state: Any, examples: Examples) -> Scores:
        assert examples.labels is not None
        scores = Scores.empty(self.model.classes)
        for rows, logits in head_logits(self.model, params, self.preprocessor, examples):
            scores.add(log_probabilities(logits, state["blend"]), examples.labels[rows])
        return scores
