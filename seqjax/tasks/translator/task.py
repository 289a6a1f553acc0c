"""A translator's batches, model, loss, search and scores."""

import dataclasses
import functools
import logging
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from seqjax.cells.base import Params
from seqjax.data.batching import Ragged, scoring_batches, scoring_width
from seqjax.data.text import bleu
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.decoding import SearchConfig, SearchResult, decode
from seqjax.memory import check_fits, tree_bytes
from seqjax.models import softmax
from seqjax.models.translator import Inputs, Translator
from seqjax.tasks.base import BuiltInTask, check_batch
from seqjax.tasks.translator import data
from seqjax.tasks.translator.config import COMMAND, MAX_LENGTH, Config
from seqjax.tasks.translator.inference import TrainedModel
from seqjax.tasks.translator.preprocessor import Examples, Preprocessor
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics
from seqjax.training.run_directory import RunDirectory

_log = logging.getLogger(__name__)

_SEARCH_BATCH_STEPS = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Task(BuiltInTask):
    """Sequence to sequence. A batch is the model's `Inputs`: sources, targets and their lengths.

    Another model is a subclass of `models.translator.Translator`, or a `Network` with its public methods,
    `end_id` and `attention`. The scores come from the model, so they compare whatever `loss` is.
    """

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
    def order(self) -> data.PairBuckets:
        return data.PairBuckets(self.splits["train"], self.config)

    def default_config(self) -> Config:
        steps = self.splits["train"].examples.sources.values
        check_batch(self.config, self.order.peak_width, steps if steps.ndim > 1 else None)
        config = self.config.with_training_defaults(self.order.steps_per_epoch, self.order.mean_width)
        _log.info(config.describe_length(self.order.steps_per_epoch))
        self._check_search(config.beam_size)
        return config

    def rows(self, rows: np.ndarray, width: int) -> Inputs:
        train = self.splits["train"]
        return train.examples.inputs(train.rows[rows], *self.order.pair_widths[width])

    def count_tokens(self, index: int) -> int:
        train = self.splits["train"]
        return int(train.examples.targets.lengths[train.rows[self.order.batch(index)[0]]].sum())

    def make_model(self) -> Translator:
        config, source, target = self.config, self.preprocessor.source, self.preprocessor.target
        config.make_stack(config.make_cells())  # It checks that --residual suits the sizes.
        return Translator(
            cells=tuple(config.make_cells()),
            source_vocab_size=source.vocab_size if isinstance(source, Tokenizer) else 0,
            target_vocab_size=target.vocab_size,
            end_id=target.start_id,
            embedding_size=config.embedding_size,
            attention=config.attention,
            residual=config.residual,
            dropout=config.dropout,
            implementation=config.implementation,
            dtype=config.dtype,
        )

    def init(self, key: jax.Array) -> Params:
        source = self.preprocessor.source
        examples = self.preprocessor.encode(
            "", ["" if isinstance(source, Tokenizer) else source.mean[None]], [""]
        )
        return self.model.init(key, examples.inputs(np.zeros(1, int), 1, 1))["params"]

    def predict(self, params: Params, inputs: Inputs) -> jax.Array:
        """Logits `[B, T, V]`, for each target token given those before it."""
        return self.bound(params)(inputs)

    def row_weights(self, batch: Inputs) -> Any:
        return batch.target_lengths

    def loss(self, params: Params, batch: Inputs, key: jax.Array | None) -> Any:
        """Each pair's nats a token. The logged "loss" has no smoothing, so it compares with validation's."""
        bound = self.bound(params, key)
        states, output = bound.teacher_forcing(batch, deterministic=key is None)[0], bound.output()
        nats = optax.softmax_cross_entropy_with_integer_labels(output.logits(states), batch.target)
        smoothed = nats + self.config.label_smoothing * softmax.smoothing_term(output, states, batch.target)
        return jnp.sum(_shares(batch) * smoothed, 1), {"loss": jnp.sum(_shares(batch) * nats, 1)}

    def batch_loss(self, params: Params, batch: Inputs, key: jax.Array | None, weights: Any) -> Any:
        """The mean of `loss`, without holding all the logits. It is used unless a subclass changes that."""
        bound, shares = self.bound(params, key), weights[:, None] * _shares(batch)
        states, output = bound.teacher_forcing(batch, deterministic=key is None)[0], bound.output()
        loss = softmax.weighted_loss(output, states, batch.target, shares, self.config.implementation)
        smoothing = jnp.sum(shares * softmax.smoothing_term(output, states, batch.target))
        return loss + self.config.label_smoothing * smoothing, {"loss": loss}

    def validate(self, params: Params, state: Any, step: int) -> tuple[Any, Metrics]:
        """Searching is slow, so it is greedy, and done only if it selects the checkpoint."""
        if self.select_by == "loss":
            return state, self._likelihood(params, self.splits["valid"].examples)
        return state, self.evaluate(params, state, self.splits["valid"], SearchConfig(beam_size=1))

    def evaluate(
        self, params: Params, state: Any, split: data.Encoded, search: SearchConfig | None = None
    ) -> Metrics:
        """The translations are those that `predict` gives."""
        examples, pairs, _ = split
        metrics = self._likelihood(params, examples)
        if not bleu.has_sacrebleu() or not math.isfinite(metrics["loss"]):
            return metrics
        references = bleu.references_by_source(pairs)
        rows = np.array(list(references))
        sources = Ragged(examples.sources.joined(rows), examples.sources.lengths[rows])
        found = zip(rows, self.search(params, Examples(sources), search), strict=True)
        texts = [self.preprocessor.decode(ids) if len(pairs.sources[row]) else "" for row, ids in found]
        return metrics | bleu.bleu_and_chrf(texts, list(references.values()), self.config.bleu_tokenizer)

    def search(self, params: Params, examples: Examples, search: SearchConfig | None) -> list[np.ndarray]:
        """The tokens of each source's translation, without the end token."""
        own = {name: getattr(self.config, name) for name in SearchConfig().as_dict()}
        search = (search or SearchConfig()).or_else(**own)
        carry = jax.eval_shape(lambda: self.bound(params).initial_carry((1, 1)))
        self._check_search(search.beam_size, tree_bytes(carry))
        lengths, found = examples.sources.lengths, dict[int, np.ndarray]()

        def inputs(batch: tuple[np.ndarray, int, int]) -> tuple[Any, ...]:
            rows, _, width = batch
            limits = self.preprocessor.limits(np.append(lengths[rows], [width]), self.config.max_length)
            options = search.beam_size, int(limits[-1]), search.length_penalty
            return examples.inputs(rows, _source_width(examples, width)), limits[:-1], *options

        batches = scoring_batches(lengths, MAX_LENGTH, steps=_SEARCH_BATCH_STEPS)
        for (rows, real, _), (tokens, counts, _) in map_batches(_search, self.model, params, batches, inputs):
            found |= {row: tokens[index, : counts[index] - 1] for index, row in enumerate(rows[:real])}
        return [found[row] for row in range(len(lengths))]

    def _check_search(self, beam_size: Any, carry_bytes: int = 0) -> None:
        """Each hypothesis holds logits, their log-softmax and its totals, and a carry that is copied."""
        rows = _SEARCH_BATCH_STEPS // int(scoring_width(np.zeros(())))
        tokens = self.preprocessor.target.vocab_size
        size = rows * beam_size * (3 * tokens * 4 + 2 * carry_bytes)
        check_fits(size, f"a search among {tokens:,} tokens", "--beam_size")

    def _likelihood(self, params: Params, examples: Examples) -> Metrics:
        """Over the target tokens, under teacher forcing."""
        sources, targets = examples.sources, examples.targets
        assert targets

        def inputs(batch: tuple[np.ndarray, int, int]) -> tuple[Inputs]:
            rows, _, width = batch
            target_width = width if sources.values.ndim == 1 else scoring_width(targets.lengths[rows].max())
            return (examples.inputs(rows, _source_width(examples, width), int(target_width)),)

        batches = scoring_batches(np.maximum(sources.lengths, targets.lengths), MAX_LENGTH)
        found = map_batches(_losses, self.model, params, batches, inputs)
        nats = sum(np.asarray(losses, np.float64)[:real].sum() for (_, real, _), losses in found)
        loss = float(nats / targets.lengths.sum())
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "bits_per_character": float((nats + examples.spelling) / math.log(2) / examples.characters),
            "unknown_share": examples.unknown_tokens / len(targets.values),
        }


def _shares(batch: Inputs) -> jax.Array:
    """`[B, T]`: each target token's share of its row."""
    lengths = batch.target_lengths[:, None]
    return (jnp.arange(batch.target.shape[1])[None] < lengths) / jnp.maximum(lengths, 1)


def _source_width(examples: Examples, width: int) -> int:
    are_single_vectors = examples.sources.values.ndim == 2 and examples.sources.lengths.max() <= 1
    return 1 if are_single_vectors else width


@functools.partial(jax.jit, static_argnames="model")
def _losses(model: Translator, params: Params, inputs: Inputs) -> jax.Array:
    losses = model.bind({"params": params}).losses(inputs)
    return jnp.where(jnp.arange(losses.shape[1])[None] < inputs.target_lengths[:, None], losses, 0)


@functools.partial(jax.jit, static_argnames=("model", "beams", "width"))
def _search(
    model: Translator,
    params: Params,
    inputs: Inputs,
    limits: jax.Array,
    beams: int,
    width: int,
    penalty: float,
) -> SearchResult:
    memory = model.bind({"params": params}).encode(inputs)
    return decode(model, params, memory, limits, beams=beams, width=width, length_penalty=penalty)
