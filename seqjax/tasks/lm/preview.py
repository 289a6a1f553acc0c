"""A short sample from a causal network that is still training.

It is drawn on the host, a token at a time, since `generate`'s loop takes longer to compile than it saves.
"""

import functools
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.models.sampling import SamplingConfig

_LENGTH = 200


def preview(
    model: Any, params: Params, tokenizer: Tokenizer, ends: tuple[np.ndarray, np.ndarray] | None
) -> str:
    """The random numbers are the same each time. `ends` is from `Documents.automaton`."""
    rng, temperature = np.random.default_rng(0), SamplingConfig().temperature
    start = np.int32(tokenizer.start_id), model.initial_carry(params, 1)
    (token, carry), matched, ids = start, 0, []
    for _ in range(_LENGTH):
        carry, logits = _read(model, params, token, carry)
        scores = np.asarray(logits, float) / temperature + rng.gumbel(size=logits.shape)
        if tokenizer.unknown_id is not None:
            scores[tokenizer.unknown_id] = -np.inf
        token = np.int32(scores.argmax())
        ids.append(int(token))
        if ends:
            is_end, matched = (table[matched, token] for table in ends)
            token, carry = start if is_end else (token, carry)
    return tokenizer.continuation("", ids)


@functools.partial(jax.jit, static_argnames="model")
def _read(model: Any, params: Params, token: jax.Array, carry: Carry) -> tuple[Carry, jax.Array]:
    bound = model.bind({"params": params})
    carry, states = bound.hidden_states(token[None, None], carry)
    return carry, bound.logits(states)[0, 0]
