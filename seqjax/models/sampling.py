"""Sampling from a language model, as one compiled loop if it is a network."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry
from seqjax.cells.shapes import where_rows
from seqjax.kernels.dispatch import split_off_weights
from seqjax.models.backbones import RecurrentBackbone
from seqjax.models.language_model import LanguageModel
from seqjax.models.ngram import KneserNey
from seqjax.settings import MAX_SEED, Section, Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingConfig(Settings):
    length: int = setting(
        500, "Tokens to generate after the prompt.", at_least=1, at_most=1_000_000, section=Section.DECODING
    )
    num_samples: int = setting(1, "Samples to generate.", at_least=1, at_most=10_000)
    temperature: float = setting(
        0.8, "Softmax temperature, which divides the logits; 0 is greedy decoding.", at_least=0, at_most=10**6
    )
    top_k: int = setting(0, "Top-k sampling: keep this many of the likeliest tokens; 0 for all.", at_least=0)
    top_p: float = setting(
        1.0,
        "Nucleus (top-p) sampling: keep the smallest set of tokens with this total probability.",
        above=0,
        at_most=1,
    )
    seed: int = setting(0, "The random seed for sampling.", at_least=0, at_most=MAX_SEED)


class DocumentEnds(NamedTuple):
    """A finite automaton over tokens, which finds the ends of documents."""

    is_end: Any  # [states, V]
    following: Any  # [states, V]
    state: Any  # after the prompt


def choose_token(key: jax.Array, logits: jax.Array, config: SamplingConfig) -> jax.Array:
    """Draws from `logits` of shape `[V]`, after temperature, then top-k, then top-p."""
    if config.temperature < jnp.finfo(jnp.float32).tiny:
        return jnp.argmax(logits)
    allowed = logits > -jnp.inf
    logits = jnp.where(allowed, (logits - logits.max()) / config.temperature, -jnp.inf)
    if not config.top_k and config.top_p == 1:
        return jax.random.categorical(key, logits)
    logits, tokens = jax.lax.top_k(logits, min(config.top_k or len(logits), len(logits)))
    if config.top_p < 1:
        probabilities = jax.nn.softmax(logits)
        reached = jnp.cumsum(probabilities) - probabilities >= config.top_p
        logits = jnp.where(reached.at[0].set(False), -jnp.inf, logits)
    return tokens[jax.random.categorical(key, logits)]


@functools.partial(jax.jit, static_argnames=("model", "config", "banned_id"))
def sample(
    model: LanguageModel,
    params: Any,
    prompt: jax.Array,
    config: SamplingConfig,
    banned_id: int | None,
    ends: DocumentEnds | None = None,
) -> jax.Array:
    """Continues `prompt`, which has at least one token. Returns `[num_samples, length]`.

    After each of the `ends`, the model starts afresh from the prompt's first token.
    """
    variables, count = {"params": params}, config.num_samples
    carry, _ = model.apply(variables, prompt[None, :-1], method=model.hidden_states)
    # A key for each sample, so that asking for more samples leaves the first ones as they were.
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(config.seed), jnp.arange(count))

    start = jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), (carry, prompt[-1:]))
    prepare, read = split_off_weights(functools.partial(_read_token, model), params, start, (count,))
    weights = prepare(params)

    def step(states: Any, time: jax.Array) -> tuple[Any, jax.Array]:
        state, matched = states
        carry, logits = read(weights, state)
        if banned_id is not None:
            logits = logits.at[:, banned_id].set(-jnp.inf)
        tokens = jax.vmap(lambda key, row: choose_token(jax.random.fold_in(key, time), row, config))(
            keys, logits
        )
        state = carry, tokens.astype(prompt.dtype)
        if ends:
            fresh = model.initial_carry(params, count), jnp.repeat(prompt[:1], count)
            state = where_rows(ends.is_end[matched, tokens], fresh, state)
            matched = ends.following[matched, tokens]
        return (state, matched), tokens

    matched = jnp.full(count, ends.state, jnp.int32) if ends else None
    return jax.lax.scan(step, (start, matched), jnp.arange(config.length))[1].T


def sample_ngram(
    model: KneserNey, prompt: np.ndarray, config: SamplingConfig, banned_id: int | None
) -> np.ndarray:
    """Continues `prompt`. Returns `[num_samples, length]`."""
    rows = np.tile(np.pad(prompt, (0, config.length)), (config.num_samples, 1))
    for index, row in enumerate(rows):
        for end in range(len(prompt), len(row)):
            logits = np.log(model.distribution(row[:end]))
            if banned_id is not None:
                logits[banned_id] = -np.inf
            row[end] = _choose(logits, index, end - len(prompt), config)
    return rows[:, len(prompt) :]


@functools.partial(jax.jit, static_argnames="config")
def _choose(logits: jax.Array, index: jax.Array, time: jax.Array, config: SamplingConfig) -> jax.Array:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(config.seed), index), time)
    return choose_token(key, logits, config)


def _read_token(model: LanguageModel, params: Any, state: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
    carry, tokens = state
    if isinstance(getattr(model, "reader", None), RecurrentBackbone):  # Tracing sees through the plain loop.
        model = model.clone(reader=model.reader.clone(implementation="reference"))
    result: Any = model.apply({"params": params}, tokens[:, None], carry)
    return result[0], result[1][:, 0]
