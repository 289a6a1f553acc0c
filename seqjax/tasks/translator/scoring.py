"""A translator's losses, translations and metrics."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.batching import Ragged, scoring_batches, scoring_width
from seqjax.memory import check_fits
from seqjax.models.beam_search import SearchResult, beam_search
from seqjax.models.translator import Inputs, Translator
from seqjax.tasks.translator.bleu import bleu_and_chrf, has_sacrebleu, references_by_source
from seqjax.tasks.translator.config import MAX_LENGTH, Config
from seqjax.tasks.translator.pairs import Pairs
from seqjax.tasks.translator.preprocessor import Examples, Preprocessor
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics

_SEARCH_BATCH_STEPS = 512


def likelihood(model: Translator, params: Params, examples: Examples) -> Metrics:
    """Over the target tokens, under teacher forcing."""
    targets = examples.targets
    assert targets
    lengths, nats = np.maximum(examples.sources.lengths, targets.lengths), 0.0

    def inputs(batch: tuple[np.ndarray, int, int]) -> tuple[Inputs]:
        rows, _, width = batch
        target_width = width if model.source_vocab_size else int(scoring_width(targets.lengths[rows].max()))
        return (examples.inputs(rows, _source_width(examples, width), target_width),)

    for (_, real, _), losses in map_batches(
        _losses, model, params, scoring_batches(lengths, MAX_LENGTH), inputs
    ):
        nats += np.asarray(losses, np.float64)[:real].sum()
    loss = float(nats / targets.lengths.sum())
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_character": float((nats + examples.spelling) / math.log(2) / examples.characters),
        "unknown_share": examples.unknown_tokens / len(targets.values),
    }


def check_search(model: Translator, config: Config) -> None:
    """Each hypothesis holds logits, their log-softmax and its totals."""
    assert config.beam_size
    rows = _SEARCH_BATCH_STEPS // int(scoring_width(np.zeros(())))
    size = rows * config.beam_size * 3 * model.target_vocab_size * 4
    check_fits(size, f"a search among {model.target_vocab_size:,} tokens", "--beam_size")


def search(
    model: Translator, params: Params, preprocessor: Preprocessor, examples: Examples, config: Config
) -> list[np.ndarray]:
    """The tokens of each source's translation, without the end token."""
    check_search(model, config)
    lengths, found = examples.sources.lengths, dict[int, np.ndarray]()

    def inputs(batch: tuple[np.ndarray, int, int]) -> tuple[Any, ...]:
        rows, _, width = batch
        limits = preprocessor.limits(np.append(lengths[rows], [width]), config.max_length)
        options = config.beam_size, int(limits[-1]), config.length_penalty
        return examples.inputs(rows, _source_width(examples, width)), limits[:-1], *options

    batches = scoring_batches(lengths, MAX_LENGTH, steps=_SEARCH_BATCH_STEPS)
    for (rows, real, _), (tokens, counts, _) in map_batches(_search, model, params, batches, inputs):
        found |= {row: tokens[index, : counts[index] - 1] for index, row in enumerate(rows[:real])}
    return [found[row] for row in range(len(lengths))]


def score(
    model: Translator,
    params: Params,
    preprocessor: Preprocessor,
    examples: Examples,
    pairs: Pairs,
    config: Config,
) -> dict[str, Any]:
    """`examples` are the `pairs`, encoded. The translations are those that `predict` gives."""
    metrics = likelihood(model, params, examples)
    if not has_sacrebleu() or not math.isfinite(metrics["loss"]):
        return metrics
    references = references_by_source(pairs)
    rows = np.array(list(references))
    sources = Ragged(examples.sources.joined(rows), examples.sources.lengths[rows])
    found = zip(rows, search(model, params, preprocessor, Examples(sources), config), strict=True)
    translations = [preprocessor.decode(ids) if len(pairs.sources[row]) else "" for row, ids in found]
    return metrics | bleu_and_chrf(translations, list(references.values()), config.bleu_tokenizer)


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
    def call(method: str) -> functools.partial:
        return functools.partial(model.apply, {"params": params}, method=method)

    step = functools.partial(call("step"), call("encode")(inputs))
    carry = call("initial_carry")((len(limits), beams))
    return beam_search(
        step, carry, limits, beams=beams, width=width, end_id=model.end_id, length_penalty=penalty
    )
