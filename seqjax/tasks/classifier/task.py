"""Training a classifier: its model, its loss and its scores."""

import dataclasses
import functools
import inspect
import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from seqjax.cells.base import Params
from seqjax.cells.lookup import Lookup
from seqjax.cells.precision import mixed_precision
from seqjax.data.batching import TrainingBuckets, scoring_batches
from seqjax.errors import UsageError, described, listed, shortened
from seqjax.layers import Bidirectional
from seqjax.models.classifier import Classifier, Inputs
from seqjax.models.heads import blended, fit_blend, log_probabilities, squared_hinge
from seqjax.pictures import to_png
from seqjax.tasks.base import BuiltInTask, check_batch
from seqjax.tasks.classifier import data
from seqjax.tasks.classifier.config import CLASS_METRICS, COMMAND, REGRESSION_METRICS, Config
from seqjax.tasks.classifier.inference import TrainedModel
from seqjax.tasks.classifier.preprocessor import Examples, Preprocessor
from seqjax.tasks.classifier.scoring import RegressionScores, Scores
from seqjax.tasks.lm.transfer import with_layers
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics
from seqjax.training.objective import Override
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_MAX_BLEND_ROWS = 4096
_USUAL_WIDTH = 512


class Batch(NamedTuple):
    inputs: Inputs
    labels: np.ndarray  # [B]: the classes' indices, or standardised numbers


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """A label or a number for each sequence. A batch is a `Batch`, and `outputs` applies the model to it.

    `make_model` may give any Linen module that maps `Inputs` to `[B, output_size]`, or with --ngrams to
    `[B, 2, output_size]`. If it has the parameters `deterministic` and `perturbation`, it gets them as
    `Classifier` does, for dropout and --adversarial. The state is the "blend": a weight for each head.
    """

    config: Config = Config()
    weighs_validation: bool = dataclasses.field(default=True, kw_only=True, compare=False, repr=False)

    command, trained_class = COMMAND, TrainedModel
    reported_metrics = ("loss", *CLASS_METRICS, *REGRESSION_METRICS)
    read_data = staticmethod(data.read_data)

    def prepare(self, run: RunDirectory) -> Self:
        config = (task := super().prepare(run)).config
        if config.adversarial and not _taken_by(task.model, perturbation=None):
            if self.config.adversarial:
                raise UsageError("--adversarial needs a model that takes a `perturbation` of its embeddings")
            config = dataclasses.replace(config, adversarial=0.0)
        weighs = bool(config.class_weights) and run.pinned().get("weighs_validation", True)
        return dataclasses.replace(task, config=config, weighs_validation=weighs)

    def restore(self, run: RunDirectory) -> Self:
        return dataclasses.replace(self, preprocessor=Preprocessor.load(run, self.config))

    @functools.cached_property
    def order(self) -> TrainingBuckets:
        config, lengths = self.config, self.splits["train"].sequences.lengths
        return TrainingBuckets(
            lengths, config.batch_size, config.seed, self.fixed_width, config.max_length or _USUAL_WIDTH
        )

    @property
    def fixed_width(self) -> int | None:
        """The steps of every batch, where each position has weights of its own."""
        return self.preprocessor.max_length if self.config.pooling == "concat" else None

    @property
    def output_size(self) -> int:
        """The number of classes, or 1 in regression."""
        return len(self.preprocessor.labels) or 1

    def default_config(self) -> Config:
        preprocessor, order = self.preprocessor, self.order
        vectors = preprocessor.pretrained if preprocessor.tokenizer else self.splits["train"].sequences.values
        check_batch(self.config, order.peak_width, vectors)
        config = self.config.with_training_defaults(
            order.steps_per_epoch, order.mean_width, len(self.splits["valid"])
        )
        scale = preprocessor.label_scale
        labels = (
            f"Labels of {scale.mean:.6g} ± {scale.std:.3g}"
            if scale
            else f"{len(self.class_weights):,} classes"
        )
        _log.info(f"{labels}; {config.describe_length(order.steps_per_epoch)}")
        return config

    def rows(self, rows: np.ndarray, width: int) -> Batch:
        examples, scale = self.splits["train"], self.preprocessor.label_scale
        labels = (
            scale.standardised(examples.labels[rows]).astype(np.float32) if scale else examples.labels[rows]
        )
        return Batch(self.preprocessor.inputs(examples, rows, width), labels)

    def count_tokens(self, index: int) -> int:
        return int(self.splits["train"].sequences.lengths[self.order.batch(index)[0]].sum())

    def make_model(self) -> Any:
        config, preprocessor = self.config, self.preprocessor
        assert config.pooling and config.dropout is not None and config.word_dropout is not None
        table_size = 0 if preprocessor.table_rows is None else int(preprocessor.table_rows.max()) + 1
        stack, hidden_sizes = None, config.hidden_sizes() if config.model == "mlp" else ()
        if config.model == "rnn":
            cells = config.make_cells()
            # Other cells' input weights are their own affair, so they get the one-hot vectors.
            if config.one_hot and config.has_standard_cell:
                cells[0] = Lookup(cells[0], table_size)  # type: ignore[arg-type]
            layers = [Bidirectional(cell) if config.bidirectional else cell for cell in cells]
            stack = config.make_stack(layers, config.dropout)
            # A hidden layer lets the other columns change what the sequence means.
            hidden_sizes = (config.hidden_size,) if config.numeric_columns or config.category_columns else ()
        return Classifier(
            classes=self.output_size,
            pooling=config.pooling,
            stack=stack,
            hidden_sizes=hidden_sizes,
            activation=config.activation,
            table_size=table_size,
            embedding_size=None if config.one_hot else self._embedding_size,
            category_counts=tuple(map(len, preprocessor.categories.values())),
            ngram_count=len(preprocessor.ngrams.keys) if preprocessor.ngrams else 0,
            reads_text=preprocessor.tokenizer is not None,
            dropout=config.dropout,
            word_dropout=config.word_dropout,
            implementation=config.implementation,
            dtype=config.dtype,
        )

    def init(self, key: jax.Array) -> Params:
        inputs = self.preprocessor.blank_inputs(self.fixed_width or 1)
        return self.model.init(key, inputs, **_taken_by(self.model, deterministic=True))["params"]

    def init_state(self, key: jax.Array) -> Any:
        return {"blend": jnp.full(self._heads, 1 / self._heads, jnp.float32)}

    def warm_start(self, params: Params, state: Any) -> tuple[Params, Any]:
        if not (source := self.prepared.language_model):
            return super().warm_start(params, state)
        # The preprocessor has scaled the embedding.
        scale = np.abs(source.token_vectors()[1]).max() / np.abs(self.preprocessor.pretrained).max()
        return with_layers(params, source, scale), state

    def outputs(
        self, params: Params, inputs: Inputs, key: jax.Array | None = None, perturbation: Any = None
    ) -> jax.Array:
        """Each head's logits or standardised number, as `[B, heads, output_size]`. `key` is for dropout."""
        found = _outputs(self.model, params, inputs, key, perturbation)
        if found.shape != (expected := (inputs.lengths.shape[0], self._heads, self.output_size)):
            raise UsageError(
                f"the model of {type(self).__name__}.make_model gave {described(found)} as its rows, heads "
                f"and outputs; expected {expected}"
            )
        return found

    def predict(self, params: Params, inputs: Inputs, state: Any) -> jax.Array:
        """Logits `[B, classes]`, or in regression numbers `[B]` in the labels' units."""
        outputs, scale = blended(self.outputs(params, inputs), state["blend"]), self.preprocessor.label_scale
        return scale.restored(outputs[:, 0]) if scale else outputs

    def loss(self, params: Params, batch: Batch, key: jax.Array | None) -> Any:
        """The network's cross-entropy plus any n-gram head's squared hinge loss, or their squared errors."""
        outputs = self.outputs(params, batch.inputs, key, self._perturbation(params, batch, key))
        losses, metrics = [self._network_loss(outputs[:, 0], batch.labels, self.config.label_smoothing)], {}
        if self.config.regression:
            losses += [(outputs[:, 1, 0] - batch.labels) ** 2] if self.config.ngrams else []
        else:
            losses += [squared_hinge(outputs[:, 1], batch.labels)] if self.config.ngrams else []
            losses = [jnp.take(self.class_weights, batch.labels) * each for each in losses]
            metrics["accuracy"] = outputs.sum(1).argmax(-1) == batch.labels
        if self.config.ngrams:
            metrics |= {"network_loss": losses[0], "ngram_loss": losses[1]}
        return sum(losses), metrics

    def validate(self, params: Params, state: Any, step: int) -> tuple[Any, Metrics]:
        examples, scale = self.splits["valid"], self.preprocessor.label_scale
        sample = np.arange(0, len(examples), math.ceil(len(examples) / _MAX_BLEND_ROWS))
        parts = list(self.batched_outputs(params, examples, sample))
        rows, outputs = map(np.concatenate, zip(*parts, strict=True))
        labels = examples.labels[rows]
        if not scale:
            state = {"blend": fit_blend(outputs, labels, self.class_weights[labels])}
        elif self.config.ngrams:
            state = {"blend": fit_blend(outputs, scale.standardised(labels), np.ones(len(labels)))}
        # Random weights score alike on any rows, so a sample will do.
        suffices = len(sample) == len(examples) or not (step or self.config.init_from)
        scores = self._scores(state, examples, parts if suffices else self.batched_outputs(params, examples))
        weighted = {"weighted_loss": scores.loss(self.class_weights)} if self.weighs_validation else {}
        return state, scores.metrics() | weighted

    def selection_metric(self, metrics: Metrics) -> float:
        """By the plain loss, an untrained model can beat one that has learned what the weights ask for."""
        if self.select_by == "mse":  # This ranks alike, and tiny labels cannot make it 0.
            return metrics["loss"]
        return super().selection_metric(metrics | {"loss": metrics.get("weighted_loss", metrics["loss"])})

    def evaluate(self, params: Params, state: Any, split: Examples) -> Metrics:
        return self._scores(state, split, self.batched_outputs(params, split)).metrics()

    def score(self, params: Params, state: Any, run: RunDirectory) -> dict[str, Metrics]:
        results = {}
        for name in [name for name in self.splits if name != "train"]:
            scores = self._scores(state, self.splits[name], self.batched_outputs(params, self.splits[name]))
            results[name] = scores.metrics() | (scores.baseline() if self.config.regression else {})
            if not self.config.regression:
                run.write(f"classes_{name}.txt", scores.table())
                run.write(f"confusion_{name}.png", to_png(scores.draw_confusion()))
            if name == "valid":  # A sweep's log must not show its trials' test scores.
                _log.info("On the validation split:\n%s", scores.table())
        return results

    def batched_outputs(
        self, params: Params, examples: Examples, rows: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some of `rows` (by default all) at a time, in no order, with their `outputs`."""
        preprocessor, rows = self.preprocessor, np.arange(len(examples)) if rows is None else rows
        lengths = examples.sequences.lengths[rows]
        batches = scoring_batches(lengths, preprocessor.max_length, bool(self.fixed_width))

        def inputs(batch: tuple[np.ndarray, int, int]) -> tuple[Inputs]:
            return (preprocessor.inputs(examples, rows[batch[0]], batch[2]),)

        model = self.model, self.config.dtype
        for (batch, real, _), outputs in map_batches(_apply, model, params, batches, inputs):
            yield rows[batch[:real]], np.asarray(outputs, np.float64)[:real]

    def answers(self, outputs: np.ndarray, state: Any) -> np.ndarray:
        """Log-probabilities `[rows, classes]`, or numbers `[rows]` in the labels' units, in float64."""
        blend, scale = np.asarray(state["blend"]), self.preprocessor.label_scale
        return scale.restored(blended(outputs, blend)[:, 0]) if scale else log_probabilities(outputs, blend)

    def empty_scores(self) -> Any:
        scale = self.preprocessor.label_scale
        return (
            RegressionScores(scale)
            if scale
            else Scores(self.preprocessor.labels, self.preprocessor.label_counts)
        )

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

    @property
    def _heads(self) -> int:
        return 2 if self.config.ngrams else 1

    @property
    def _embedding_size(self) -> int:
        pretrained = self.preprocessor.pretrained
        return self.config.embedding_size if pretrained is None else pretrained.shape[1]

    def _around_loss(
        self, own: Override, params: Params, batch: Any, key: jax.Array | None, weights: Any
    ) -> tuple[Any, ...]:
        config = self.config
        if config.class_weights and own.ignores("class_weights", ()):
            weights = weights * jnp.take(self.class_weights, batch.labels)
        if not (config.adversarial and own.ignores("adversarial", config.adversarial / 2)):
            return own.call(batch, key, weights)
        found = self._perturbation(params, batch, key)

        def outputs(params: Params, inputs: Inputs, key: Any = None, perturbation: Any = None) -> jax.Array:
            is_open = perturbation is None and inputs is batch.inputs
            return self.outputs(params, inputs, key, found if is_open else perturbation)

        return own.call(batch, key, weights, outputs=outputs)

    def _network_loss(self, outputs: jax.Array, labels: Any, smoothing: float) -> jax.Array:
        if self.config.regression:
            return (outputs[:, 0] - labels) ** 2
        targets = optax.smooth_labels(jax.nn.one_hot(labels, self.output_size), smoothing)
        return optax.softmax_cross_entropy(outputs, targets)

    def _perturbation(self, params: Params, batch: Batch, key: jax.Array | None) -> jax.Array | None:
        """Of adversarial training by the fast gradient method (Miyato et al., 2017)."""

        def loss(perturbation: jax.Array) -> jax.Array:
            outputs = self.outputs(jax.lax.stop_gradient(params), batch.inputs, key, perturbation)
            return self._network_loss(outputs[:, 0], batch.labels, 0.0).sum()

        if not self.config.adversarial:
            return None
        gradient = jax.grad(loss)(jnp.zeros((len(batch.labels), batch.inputs.width, self._embedding_size)))
        squares = jnp.sum(gradient**2, axis=(1, 2), keepdims=True)
        return self.config.adversarial * (gradient * jax.lax.rsqrt(squares + 1e-20))

    def _scores(self, state: Any, examples: Examples, parts: Iterable[tuple[np.ndarray, np.ndarray]]) -> Any:
        scores = self.empty_scores()
        for rows, outputs in parts:
            scores.add(self.answers(outputs, state), examples.labels[rows])
        return scores


def _taken_by(model: Any, **options: Any) -> dict[str, Any]:
    """Those that the model has parameters for."""
    parameters = inspect.signature(model.__call__).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def _outputs(model: Any, params: Params, inputs: Inputs, key: Any = None, perturbation: Any = None) -> Any:
    options = _taken_by(model, perturbation=perturbation, deterministic=key is None)
    found = model.apply({"params": params}, inputs, rngs=None if key is None else {"dropout": key}, **options)
    return found if found.ndim > 2 else found.reshape(len(found), 1, -1)


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: tuple[Any, str], params: Params, inputs: Inputs) -> jax.Array:
    with mixed_precision(model[1]):
        return _outputs(model[0], params, inputs)
