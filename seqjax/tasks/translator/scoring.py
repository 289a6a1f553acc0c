"""A translator's losses, translations and metrics."""

import functools
import importlib.util
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.buckets import scoring_batches, scoring_width
from seqjax.models import softmax
from seqjax.models.search import Found, beam_search
from seqjax.models.translator import Inputs, Translator
from seqjax.tasks.translator.config import MAX_LENGTH, Config
from seqjax.tasks.translator.encoder import Encoder, Examples
from seqjax.training.task import Metrics

NO_SACREBLEU = "BLEU and chrF need sacrebleu, which seqjax's translate extra brings: pip install sacrebleu"

_STEPS_IN_A_SEARCH = 512


def has_sacrebleu() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


def likelihood(model: Translator, params: Params, examples: Examples) -> Metrics:
    """Over the target tokens, each given the true ones before it."""
    assert examples.targets
    lengths, nats = np.maximum(examples.sources.lengths, examples.targets.lengths), 0.0
    for rows, real, width in scoring_batches(lengths, MAX_LENGTH):
        target_width = (
            width if model.source_vocab_size else int(scoring_width(examples.targets.lengths[rows].max()))
        )
        losses = _losses(model, params, examples.inputs(rows, _source_width(examples, width), target_width))
        nats += np.asarray(losses, np.float64)[:real].sum()
    loss = float(nats / examples.targets.lengths.sum())
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_character": float(nats / math.log(2) / examples.characters),
    }


def search(
    model: Translator, params: Params, encoder: Encoder, examples: Examples, config: Config
) -> list[np.ndarray]:
    """The tokens of each source's translation, without the end token."""
    lengths, found = examples.sources.lengths, dict[int, np.ndarray]()
    for rows, real, width in scoring_batches(lengths, MAX_LENGTH, steps=_STEPS_IN_A_SEARCH):
        inputs = examples.inputs(rows, _source_width(examples, width))
        limits = encoder.limits(np.append(lengths[rows], width), config.max_length)
        options = config.beam_size, int(limits[-1]), config.length_penalty
        tokens, counts, _ = jax.device_get(_search(model, params, inputs, limits[:-1], *options))
        found |= {row: tokens[index, : counts[index] - 1] for index, row in enumerate(rows[:real])}
    return [found[row] for row in range(len(lengths))]


def overlap(translations: Sequence[str], references: Sequence[str], tokenizer: str | None) -> Metrics:
    """Corpus BLEU and chrF, from 0 to 100."""
    from sacrebleu.metrics import BLEU, CHRF

    scorers = {"bleu": BLEU(tokenize=tokenizer, force=True), "chrf": CHRF()}
    return {name: scorer.corpus_score(translations, [references]).score for name, scorer in scorers.items()}


def score(
    model: Translator,
    params: Params,
    encoder: Encoder,
    examples: Examples,
    references: Sequence[str],
    config: Config,
) -> Metrics:
    metrics = likelihood(model, params, examples)
    if not has_sacrebleu() or not math.isfinite(metrics["loss"]):
        return metrics
    translations = list(map(encoder.decode, search(model, params, encoder, examples, config)))
    return metrics | overlap(translations, references, config.bleu_tokenizer)


def _source_width(examples: Examples, width: int) -> int:
    are_single_vectors = examples.sources.values.ndim == 2 and examples.sources.lengths.max() <= 1
    return 1 if are_single_vectors else width


@functools.partial(jax.jit, static_argnames="model")
def _losses(model: Translator, params: Params, inputs: Inputs) -> jax.Array:
    bound = model.bind({"params": params})
    losses = softmax.token_losses(bound.output(), bound.teach(inputs)[0], inputs.target, model.implementation)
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
) -> Found:
    def call(method: str) -> functools.partial:
        return functools.partial(model.apply, {"params": params}, method=method)

    step = functools.partial(call("step"), call("encode")(inputs))
    carry = call("initial_carry")((len(limits), beams))
    return beam_search(
        step, carry, limits, beams=beams, width=width, end_id=model.end_id, length_penalty=penalty
    )
