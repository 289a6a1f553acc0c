"""Training a tagger."""

import dataclasses
import logging
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.batching import TrainingBuckets
from seqjax.models.padding import mean_of_rows
from seqjax.models.tagger import Inputs, Tagger
from seqjax.tasks.batching import check_batch, own_rows
from seqjax.tasks.lm import transfer
from seqjax.tasks.preflight import open_run
from seqjax.tasks.tagger import pretrained, scoring, trained
from seqjax.tasks.tagger.config import COMMAND, Config
from seqjax.tasks.tagger.preparation import Data, prepare
from seqjax.training import run as runs
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics, Source, selection_metric_by

_log = logging.getLogger(__name__)

_USUAL_WIDTH = 256


class Batch(NamedTuple):
    inputs: Inputs
    tags: Any  # [B, T]


@dataclasses.dataclass(frozen=True, eq=False)
class TaggerTask:
    config: Config
    model: Tagger
    data: Data
    buckets: TrainingBuckets
    command: str = COMMAND

    @property
    def sources(self) -> dict[str, Source]:
        return self.data.sources

    def describe_data(self) -> dict[str, Any]:
        split = self.data.sentences
        words = {name: sum(map(len, each.words)) for name, each in split.rows.items()}
        return split.describe() | {"words": words, "schema": dataclasses.asdict(split.rows["train"].schema)}

    def assets(self) -> dict[str, str | bytes]:
        return self.data.preprocessor.files() | self.data.sentences.files

    def init(self, key: jax.Array) -> tuple[Params, Carry]:
        return self.data.preprocessor.init_params(self.model, key), ()

    def inherited_params(self, initial: Params) -> Params:
        if (source := self.data.language_model) is None:
            return trained.load(str(self.config.init_from)).params
        return transfer.with_layers(initial, source) if pretrained.gives_layers(source) else initial

    def batch(self, index: int, rows: np.ndarray) -> Batch:
        examples, (drawn, width) = self.data.splits["train"], self.buckets.batch(index)
        assert examples.tags
        rows = own_rows(drawn, rows, self.config)
        return Batch(self.data.preprocessor.inputs(examples, rows, width), examples.tags.padded(rows, width))

    def count_tokens(self, index: int) -> int:
        return int(self.data.splits["train"].forms.lengths[self.buckets.batch(index)[0]].sum())

    def loss(self, params: Params, carry: Carry, batch: Batch, key: jax.Array) -> tuple[jax.Array, Carry]:
        bound, lengths = self.model.bind({"params": params}, rngs={"dropout": key}), batch.inputs.lengths
        losses = bound.losses(bound(batch.inputs, deterministic=False), lengths, batch.tags, all_known=True)
        rows = self.buckets.sizes[batch.tags.shape[1]]
        return mean_of_rows(losses, rows) / mean_of_rows(lengths.astype(jnp.float32), rows), carry

    def validate(self, params: Params) -> tuple[Params, Metrics]:
        return params, self._score(params, "valid")

    def selection_metric(self, metrics: Metrics) -> float:
        return selection_metric_by(str(self.config.select_by), metrics)

    def score(self, params: Params, run: RunDirectory) -> dict[str, Metrics]:
        return {split: self._score(params, split) for split in self.data.splits if split != "train"}

    def _score(self, params: Params, split: str) -> Metrics:
        data = self.data
        return scoring.score(
            self.model, params, data.preprocessor, data.splits[split], data.sentences.rows[split].tags
        )


def train(
    config: Config, workdir: str | os.PathLike[str] | None = None, *, on_log: runs.OnLog = None
) -> dict[str, Any]:
    """Trains a tagger in `workdir`, or resumes the run there, and returns its result."""
    run = open_run(config, workdir, COMMAND)
    data, config = prepare(config, run)
    widths, usual_width = data.splits["train"].widths, config.max_length or _USUAL_WIDTH
    buckets = TrainingBuckets(widths, config.batch_size, config.seed, usual_width=usual_width)
    check_batch(config, buckets.peak_width, data.preprocessor.vectors)
    config = config.with_training_defaults(buckets.steps_per_epoch, buckets.mean_width)
    _log.info(f"{len(data.preprocessor.tags):,} tags; {config.describe_length(buckets.steps_per_epoch)}")
    task = TaggerTask(config, data.preprocessor.make_model(config), data, buckets)
    return runs.train(task, config, run, task.inherited_params if config.init_from else None, on_log)
