"""Masked language modelling: the corruption of BERT (Devlin et al., 2019), and a text's score."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.text.tokenizer import TokenizedText
from seqjax.models.language_model import LanguageModel
from seqjax.tasks.lm.scoring import SCORING_BATCH_TOKENS, metrics
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics

# Of the tokens to predict, most become the mask token, some a random token, and the rest stay as they are.
_MASK_FRACTION, _RANDOM_FRACTION = 0.8, 0.1
# Scoring masks every seventh token at once, which is about as many as training does by default.
_SPACING = 7


def corrupt(key: jax.Array, tokens: jax.Array, rate: float, vocab_size: int) -> tuple[jax.Array, jax.Array]:
    """The corrupted `tokens` `[B, T]`, and the positions `[B, rate * T]` to predict."""
    place_key, kind_key, swap_key = jax.random.split(key, 3)
    # Here and below, top_k and put_along_axis would make each device gather the whole batch.
    positions = jnp.argsort(-jax.random.uniform(place_key, tokens.shape))[
        :, : max(1, round(rate * tokens.shape[1]))
    ]
    kind, swapped = (
        jax.random.uniform(kind_key, positions.shape),
        jax.random.randint(swap_key, positions.shape, 0, vocab_size),
    )
    corrupted = jnp.where(
        kind < _MASK_FRACTION + _RANDOM_FRACTION, swapped, jnp.take_along_axis(tokens, positions, 1)
    )
    corrupted = jnp.where(kind < _MASK_FRACTION, vocab_size, corrupted).astype(tokens.dtype)
    return jax.vmap(lambda row, positions, corrupted: row.at[positions].set(corrupted))(
        tokens, positions, corrupted
    ), positions


def score(model: LanguageModel, params: Params, text: TokenizedText, length: int) -> Metrics:
    """Pseudo-likelihood metrics over every token, each masked once in its own window of `length`."""
    rows = max(1, SCORING_BATCH_TOKENS // length)

    def inputs(first: int) -> tuple[np.ndarray, np.ndarray]:
        real = text.tokens[first : first + rows * length]
        tokens = np.pad(real.astype(np.int32), (0, rows * length - len(real))).reshape(rows, length)
        return tokens, np.clip(len(real) - length * np.arange(rows), 0, length)

    found = map_batches(_score_windows, model, params, range(0, len(text.tokens), rows * length), inputs)
    return metrics((total for _, total in found), text)


@functools.partial(jax.jit, static_argnames="model")
def _score_windows(model: LanguageModel, params: Params, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    steps = jnp.arange(tokens.shape[1])[None]

    def read(kept: jax.Array, turn: jax.Array) -> tuple[jax.Array, None]:
        hidden = steps % _SPACING == turn
        corrupted = jnp.where(hidden, model.vocab_size, tokens)
        _, states = model.bind({"params": params}).hidden_states(corrupted, lengths=lengths)
        return jnp.where(hidden[..., None], states, kept), None

    empty = jnp.zeros((*tokens.shape, model.reader.output_size), jnp.float32)
    states, _ = jax.lax.scan(read, empty, jnp.arange(_SPACING))
    return jnp.sum(model.bind({"params": params}).losses(states, tokens), where=steps < lengths[:, None])
