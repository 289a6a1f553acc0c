"""Training a classifier."""

import dataclasses
import logging
import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.batching import TrainingBuckets
from seqjax.errors import UsageError, listed, shortened
from seqjax.models.classifier import Classifier, Inputs
from seqjax.models.padding import mean_of_rows
from seqjax.tasks.batching import check_batch, own_rows
from seqjax.tasks.classifier import report, trained, transfer
from seqjax.tasks.classifier.config import COMMAND, Config
from seqjax.tasks.classifier.losses import row_losses
from seqjax.tasks.classifier.model import init_params, make_model
from seqjax.tasks.classifier.preparation import Data, prepare
from seqjax.tasks.classifier.preprocessor import Preprocessor
from seqjax.tasks.classifier.scoring import Scores, fit_blend, head_logits, log_probabilities
from seqjax.tasks.preflight import open_run
from seqjax.training import run as runs
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics, Source, selection_metric_by

_log = logging.getLogger(__name__)

_MAX_BLEND_ROWS = 4096
_USUAL_WIDTH = 512


class Batch(NamedTuple):
    inputs: Inputs
    labels: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class ClassifierTask:
    config: Config
    model: Classifier
    data: Data
    buckets: TrainingBuckets
    class_weights: np.ndarray
    weighs_validation: bool
    command: str = COMMAND

    @property
    def sources(self) -> dict[str, Source]:
        return self.data.sources

    def describe_data(self) -> dict[str, Any]:
        return self.data.counts

    def assets(self) -> dict[str, str | bytes]:
        return self.data.preprocessor.files() | self.data.files

    def init(self, key: jax.Array) -> tuple[Params, Carry]:
        return init_params(self.model, self.data.preprocessor, key), ()

    def inherited_params(self, initial: Params) -> Params:
        if self.data.language_model:
            return transfer.with_layers(initial, self.data.preprocessor, self.data.language_model)
        return trained.load(str(self.config.init_from)).params

    def batch(self, index: int, rows: np.ndarray) -> Batch:
        examples, (drawn, width) = self.data.splits["train"], self.buckets.batch(index)
        assert examples.labels is not None
        rows = own_rows(drawn, rows, self.config)
        return Batch(self.data.preprocessor.inputs(examples, rows, width), examples.labels[rows])

    def count_tokens(self, index: int) -> int:
        return int(self.data.splits["train"].sequences.lengths[self.buckets.batch(index)[0]].sum())

    def loss(self, params: Params, carry: Carry, batch: Batch, key: jax.Array) -> tuple[jax.Array, Carry]:
        weights = jnp.take(self.class_weights, batch.labels)
        losses = row_losses(self.model, self.config, params, batch.inputs, batch.labels, key)
        return mean_of_rows(weights * losses, self.buckets.sizes[batch.inputs.width]), carry

    def validate_start(self, params: Params) -> tuple[Params, Metrics]:
        """Random weights score alike on any rows, so a sample will do."""
        return self.validate(params, whole=bool(self.config.init_from))

    def validate(self, params: Params, whole: bool = True) -> tuple[Params, Metrics]:
        preprocessor, examples = self.data.preprocessor, self.data.splits["valid"]
        assert examples.labels is not None
        sample = np.arange(0, len(examples), math.ceil(len(examples) / _MAX_BLEND_ROWS))
        parts = zip(*head_logits(self.model, params, preprocessor, examples, sample), strict=True)
        order, logits = map(np.concatenate, parts)
        labels = examples.labels[sample[order]]
        params = params | {"blend": jnp.asarray(fit_blend(logits, labels, self.class_weights[labels]))}
        scores = Scores.empty(self.model.classes)
        if len(sample) == len(examples) or not whole:
            scores.add(log_probabilities(logits, params["blend"]), labels)
        else:
            scores.add_examples(self.model, params, preprocessor, examples)
        weighted = {"weighted_loss": scores.loss(self.class_weights)} if self.weighs_validation else {}
        return params, scores.metrics() | weighted

    def selection_metric(self, metrics: Metrics) -> float:
        """By the plain loss, an untrained model can beat one that has learned what the weights ask for."""
        loss = metrics["weighted_loss" if self.weighs_validation else "loss"]
        return selection_metric_by(self.config.select_by, metrics | {"loss": loss})

    def score(self, params: Params, run: RunDirectory) -> dict[str, Metrics]:
        preprocessor, results = self.data.preprocessor, {}
        for name in [name for name in self.data.splits if name != "train"]:
            scores = Scores.empty(self.model.classes)
            scores.add_examples(self.model, params, preprocessor, self.data.splits[name])
            results[name], table = scores.metrics(), report.class_table(scores.confusion, preprocessor)
            run.write(f"classes_{name}.txt", table)
            run.write(f"confusion_{name}.png", report.draw_confusion(scores.confusion, preprocessor))
            if name == "valid":  # A sweep's log must not show its trials' test scores.
                _log.info("On the validation split:\n%s", table)
        return results


def train(
    config: Config, workdir: str | os.PathLike[str] | None = None, *, on_log: runs.OnLog = None
) -> dict[str, Any]:
    """Trains a classifier in `workdir`, or resumes the run there, and returns its result."""
    run = open_run(config, workdir, COMMAND)
    data, config = prepare(config, run)
    lengths = data.splits["train"].sequences.lengths
    fixed_width = data.preprocessor.max_length if config.pooling == "concat" else None
    usual_width = config.max_length or _USUAL_WIDTH
    buckets = TrainingBuckets(lengths, config.batch_size, config.seed, fixed_width, usual_width)
    vectors = (
        data.preprocessor.pretrained if data.preprocessor.tokenizer else data.splits["train"].sequences.values
    )
    check_batch(config, buckets.peak_width, vectors)
    config = config.with_training_defaults(
        buckets.steps_per_epoch, buckets.mean_width, len(data.splits["valid"])
    )
    model = make_model(config, data.preprocessor)
    weighs_validation = bool(config.class_weights) and run.pinned().get("weighs_validation", True)
    task = ClassifierTask(
        config, model, data, buckets, class_weights(config, data.preprocessor), weighs_validation
    )
    _log.info(f"{model.classes:,} classes; {config.describe_length(buckets.steps_per_epoch)}")
    return runs.train(task, config, run, task.inherited_params if config.init_from else None, on_log)


def class_weights(config: Config, preprocessor: Preprocessor) -> np.ndarray:
    """A weight for each class, with a mean of 1 over the training rows."""
    weights, counts = np.ones(len(preprocessor.labels)), preprocessor.label_counts
    for label, weight in config.weights_by_label():
        if label is None:
            weights /= counts
        elif label in preprocessor.labels:
            weights[preprocessor.labels.index(label)] *= weight
        else:
            known = listed(preprocessor.labels)
            raise UsageError(f"--class_weights: {shortened(label)} is no label; the labels are {known}")
    return (weights / np.average(weights, weights=counts)).astype(np.float32)
