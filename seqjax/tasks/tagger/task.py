"""A tagger's batches, model, loss and scores."""

import dataclasses
import functools
import itertools
import logging
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.cells.precision import mixed_precision
from seqjax.data.batching import TrainingBuckets, scoring_batches
from seqjax.data.text.spans import are_span_tags, span_scores
from seqjax.layers import Bidirectional
from seqjax.models.tagger import Inputs, Tagger
from seqjax.tasks.base import BuiltInTask, check_batch
from seqjax.tasks.lm import transfer
from seqjax.tasks.tagger import data, pretrained
from seqjax.tasks.tagger.config import COMMAND, Config
from seqjax.tasks.tagger.inference import TrainedModel
from seqjax.tasks.tagger.preprocessor import MAX_WIDTH, Examples, Preprocessor
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_USUAL_WIDTH = 256
# Nearly all sentences are scored at one of two widths, since each width takes a second to compile.
_SHORT, _LONG = 32, 128


class Batch(NamedTuple):
    inputs: Inputs
    tags: Any  # [B, T]


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """A tag for each word. A batch holds the model's `inputs` and the ids of the `tags`.

    Another model is a Flax module with the `__call__`, `losses` and `best_tags` of `models.tagger.Tagger`,
    which a subclass of that inherits. The scores come from the model, so they compare whatever `loss` is.
    """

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
        config, widths = self.config, self.splits["train"].widths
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
        examples = self.splits["train"]
        return Batch(self.preprocessor.inputs(examples, rows, width), examples.tags.padded(rows, width))

    def count_tokens(self, index: int) -> int:
        return int(self.splits["train"].forms.lengths[self.order.batch(index)[0]].sum())

    def make_model(self) -> Tagger:
        config, preprocessor = self.config, self.preprocessor
        layers = [Bidirectional(cell) if config.bidirectional else cell for cell in config.make_cells()]
        return Tagger(
            tags=len(preprocessor.tags),
            stack=config.make_stack(layers, config.dropout),
            vocab_size=len(preprocessor.words),
            embedding_size=config.embedding_size,
            character_count=len(preprocessor.characters) + 1,
            character_cell=config.make_cell(config.character_size) if config.character_size else None,
            crf=bool(config.crf),
            dropout=config.dropout,
            word_dropout=config.word_dropout,
            implementation=config.implementation,
            dtype=config.dtype,
        )

    def init(self, key: jax.Array) -> Params:
        inputs = self.preprocessor.inputs(self.preprocessor.encode([[]]), np.zeros(1, int), 1)
        return self.model.init(key, inputs)["params"]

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

    def evaluate(self, params: Params, state: Any, split: Examples) -> Metrics:
        assert split.tags and split.written_tags
        (predicted, nats), true = self.tag(params, split), split.written_tags
        pairs = zip(itertools.chain(*true), itertools.chain(*predicted), strict=True)
        metrics = {
            "loss": nats / max(1, int(np.count_nonzero(split.tags.values >= 0))),
            "accuracy": sum(theirs == ours for theirs, ours in pairs) / len(split.tags.values),
        }
        return metrics | (span_scores(true, predicted) if are_span_tags(self.preprocessor.tags) else {})

    def tag(self, params: Params, examples: Examples) -> tuple[list[list[str]], float]:
        """Each sentence's best tags, and the summed loss of its true ones, if it has any."""
        lengths, names = examples.forms.lengths, np.array(self.preprocessor.tags, object)
        found, nats = dict[int, list[str]](), 0.0
        widths = np.maximum(examples.widths, np.where(examples.widths > _SHORT, _LONG, _SHORT))
        all_known = examples.tags is None or bool((examples.tags.values >= 0).all())

        def inputs(batch: tuple[np.ndarray, int, int]) -> tuple[Inputs, np.ndarray | None, bool]:
            rows, _, width = batch
            true = examples.tags.padded(rows, width) if examples.tags else None
            return self.preprocessor.inputs(examples, rows, width), true, all_known

        batches = scoring_batches(widths, MAX_WIDTH)
        with mixed_precision(self.config.dtype):  # Another model may not set it by itself.
            for (rows, real, _), (best, losses) in map_batches(_apply, self.model, params, batches, inputs):
                found |= {row: names[best[i, : lengths[row]]].tolist() for i, row in enumerate(rows[:real])}
                nats += 0.0 if losses is None else float(losses[:real].sum(dtype=np.float64))
        return [found[row] for row in range(len(lengths))], nats


@functools.partial(jax.jit, static_argnames=("model", "all_known"))
def _apply(
    model: Tagger, params: Params, inputs: Inputs, tags: jax.Array | None, all_known: bool
) -> tuple[jax.Array, jax.Array | None]:
    bound = model.bind({"params": params})
    logits = bound(inputs)
    losses = None if tags is None else bound.losses(logits, inputs.lengths, tags, all_known)
    return bound.best_tags(logits, inputs.lengths), losses
