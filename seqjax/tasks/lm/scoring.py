"""Scoring a text with a language model."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.tokenizer import TokenizedText
from seqjax.data.windows import ScoringBatch, scoring_windows
from seqjax.models.language_model import LanguageModel
from seqjax.training.task import Metrics

_MOST_ROWS = 2048
_MOST_LOGITS = 2**23


def score(model: LanguageModel, params: Params, text: TokenizedText, streams: int = 1) -> Metrics:
    """Metrics over every token. Several streams are faster than one, and see less context at their starts."""
    rows = max(1, min(_MOST_ROWS, _MOST_LOGITS // model.vocab_size))
    carry, sums = model.initial_carry(params, streams), []
    for batch in scoring_windows(text.tokens, text.start_id, streams, max(1, rows // streams)):
        carry, total = _score_window(model, params, carry, batch)
        sums.append(total)
    nats = math.fsum(jax.device_get(sums))
    loss = nats / len(text.tokens)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    return {
        "loss": loss,
        "perplexity": perplexity,
        "bits_per_character": nats / math.log(2) / text.characters,
    }


@functools.partial(jax.jit, static_argnames="model")
def _score_window(
    model: LanguageModel, params: Params, carry: Carry, batch: ScoringBatch
) -> tuple[Carry, jax.Array]:
    carry, losses = model.bind({"params": params}).losses(batch.inputs, batch.targets, carry)
    return carry, jnp.sum(losses, where=batch.real)
