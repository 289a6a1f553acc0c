"""Sampling from a language model, in a compiled loop if it is a network.

A product rounds differently in batches of different sizes, and that could change a draw. So a batch has the
same size whatever is asked for, and a row that is free takes the next sample.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry
from seqjax.cells.shapes import where_rows
from seqjax.errors import UsageError
from seqjax.kernels import tuning
from seqjax.kernels.dispatch import split_off_weights
from seqjax.models.backbones import RecurrentBackbone
from seqjax.models.language_model import LanguageModel
from seqjax.models.ngram import KneserNey
from seqjax.settings import MAX_SEED, Section, Settings, setting

# Few enough that one sample alone takes little longer than it would in a batch of one.
_ROWS_ON_A_CPU, _ROWS_ON_AN_ACCELERATOR = 8, 128
# A prompt's whole windows are read at once, and the rest of it a step at a time.
_WINDOW = 64
_MAX_STEPS, _STEPS_BETWEEN_CHECKS = 512, 16
_FEW_WORDS = 256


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
    stop: str | None = setting(
        None,
        r"Stop sequence: a sample ends just before this text. On the command line, \n is a line break, \t a "
        r"tab and \\ a backslash.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop == "":
            raise UsageError("stop is empty; expected the text that ends a sample, or None")


@dataclasses.dataclass(eq=False)
class Sample:
    """One to draw. The samplers fill in its `tokens`."""

    prompt: np.ndarray  # at least one token
    seeds: np.ndarray  # uint32, from which all its randomness comes
    # Given the tokens so far and how many of them are new, whether the sample may end.
    has_stopped: Callable[[list[int], int], bool] | None = None
    matched: int = 0  # the state of `DocumentEnds` after the prompt
    tokens: list[int] = dataclasses.field(default_factory=list)

    def extend(self, tokens: list[int], length: int) -> bool:
        """Adds tokens, and says whether it is complete."""
        self.tokens += tokens[: length - len(self.tokens)]
        return len(self.tokens) == length or bool(
            self.has_stopped and self.has_stopped(self.tokens, len(tokens))
        )


class DocumentEnds(NamedTuple):
    """A finite automaton over tokens, which finds the ends of documents."""

    is_end: Any  # [states, V]
    following: Any  # [states, V]
    start_id: Any  # which the model reads first in a document


class _Rows(NamedTuple):
    """The state of the samples in a batch."""

    carry: Carry
    token: Any  # the next to read
    time: Any  # how many have been drawn, or minus the number that the prompt still gives
    matched: Any
    prompt: Any  # [rows, _WINDOW]: its end, so that a negative time is an index
    seeds: Any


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


def batch_size() -> int:
    return _ROWS_ON_A_CPU if tuning.default_platform() == "cpu" else _ROWS_ON_AN_ACCELERATOR


def sample(
    model: LanguageModel,
    params: Any,
    samples: Iterable[Sample],
    config: SamplingConfig,
    banned_id: int | None,
    ends: DocumentEnds | None = None,
) -> Iterator[Sample]:
    """Yields the samples in order, once drawn. After each of the `ends`, the model starts afresh."""
    size, samples, length, rule = batch_size(), iter(samples), config.length, _rule(config)
    params, ends = jax.tree.map(jnp.asarray, (params, ends))
    initial = jax.device_get(model.initial_carry(params, 1))
    waiting: collections.deque[Sample] = collections.deque()
    active: dict[int, Sample] = {}
    rows: Any = None
    while True:
        for row, new in zip([row for row in range(size) if row not in active], samples, strict=False):
            if not waiting or waiting[-1].prompt is not new.prompt:
                start = _read_prompt(model, params, initial, new)
            start = start._replace(seeds=new.seeds[None])
            rows = rows or jax.tree.map(lambda x: np.repeat(x, size, 0), start)
            for batch, own in zip(*map(jax.tree.leaves, (rows, start)), strict=True):
                batch[row] = own[0]
            active[row] = new
            waiting.append(new)
        if not active:
            return
        rows.time[[row not in active for row in range(size)]] = length
        times = rows.time.tolist()
        steps = min(length - times[row] for row in active)
        steps = min(steps, _STEPS_BETWEEN_CHECKS if config.stop else _MAX_STEPS)
        found = _advance(model, rule, banned_id, params, rows, ends, length, steps)
        rows, tokens = jax.tree.map(np.array, found)
        active = {
            row: each
            for row, each in active.items()
            if not each.extend(tokens[max(0, -times[row]) : steps, row].tolist(), length)
        }
        while waiting and waiting[0] not in active.values():
            yield waiting.popleft()


def sample_ngram(
    model: KneserNey, samples: Iterable[Sample], config: SamplingConfig, banned_id: int | None
) -> Iterator[Sample]:
    rule = _rule(config)
    for each in samples:
        history = each.prompt
        for time in itertools.count():
            logits = np.log(model.distribution(history))
            if banned_id is not None:
                logits[banned_id] = -np.inf
            token = int(_draw(each.seeds, time, logits, rule))
            history = np.append(history[-len(model.levels) :], token)
            if each.extend([token], config.length):
                break
        yield each


def _rule(config: SamplingConfig) -> SamplingConfig:
    """The settings that are compiled in. The others need no new program."""
    return SamplingConfig(temperature=config.temperature, top_k=config.top_k, top_p=config.top_p)


@functools.partial(jax.jit, static_argnames="rule")
def _draw(seeds: jax.Array, time: jax.Array, logits: jax.Array, rule: SamplingConfig) -> jax.Array:
    key = jax.random.fold_in(jax.random.wrap_key_data(seeds, impl="threefry2x32"), time)
    return choose_token(key, logits, rule).astype(jnp.int32)


def _read_prompt(model: LanguageModel, params: Any, carry: Carry, sample: Sample) -> _Rows:
    """A batch of one row."""
    prompt = sample.prompt.astype(np.int32)[None]
    read, rest = (prompt.size - 1) // _WINDOW * _WINDOW, (prompt.size - 1) % _WINDOW
    for first in range(0, read, _WINDOW):
        carry = _read_window(model, params, carry, prompt[:, first : first + _WINDOW])
    end = np.zeros((1, _WINDOW), np.int32)
    end[:, -rest - 1 :] = prompt[:, read:]
    time, matched = np.array([[-rest], [sample.matched]], np.int32)
    return _Rows(jax.device_get(carry), prompt[:, read], time, matched, end, sample.seeds[None])


@functools.partial(jax.jit, static_argnames="model")
def _read_window(model: LanguageModel, params: Any, carry: Carry, tokens: jax.Array) -> Carry:
    return model.bind({"params": params}).hidden_states(tokens, carry)[0]


@functools.partial(jax.jit, static_argnames=("model", "rule", "banned_id"))
def _advance(
    model: LanguageModel,
    rule: SamplingConfig,
    banned_id: int | None,
    params: Any,
    rows: _Rows,
    ends: DocumentEnds | None,
    length: jax.Array,
    steps: jax.Array,
) -> tuple[_Rows, jax.Array]:
    """The rows after `steps` more steps, and in `[steps, rows]` of an array the tokens that those gave."""
    size = len(rows.token)
    prepare, read = split_off_weights(
        functools.partial(_read_token, model), params, (rows.carry, rows.token), (size,)
    )
    weights = prepare(params)

    def draw(row: tuple[jax.Array, ...]) -> jax.Array:
        seeds, time, logits, prompt = row
        if banned_id is not None:
            logits = logits.at[banned_id].set(-jnp.inf)
        is_drawn = (time >= 0) & (time < length)
        return jax.lax.cond(
            is_drawn, lambda: _draw(seeds, time, logits, rule), lambda: prompt[time % _WINDOW]
        )

    def step(index: jax.Array, state: tuple[_Rows, jax.Array]) -> tuple[_Rows, jax.Array]:
        rows, found = state
        carry, logits = read(weights, (rows.carry, rows.token))
        # Taking a row at a time, a CPU skips those that are free. That pays if the vocabulary is large.
        tokens = jax.lax.platform_dependent(
            (rows.seeds, rows.time, logits, rows.prompt),
            cpu=functools.partial(jax.lax.map, draw) if logits.shape[1] > _FEW_WORDS else jax.vmap(draw),
            default=jax.vmap(draw),
        )
        new = rows._replace(carry=carry, token=tokens, time=rows.time + 1)
        if ends:
            new = new._replace(
                matched=jnp.where(rows.time < 0, rows.matched, ends.following[rows.matched, tokens])
            )
            fresh = new._replace(
                carry=model.initial_carry(params, size), token=jnp.full_like(tokens, ends.start_id)
            )
            new = where_rows((rows.time >= 0) & ends.is_end[rows.matched, tokens], fresh, new)
        return new, found.at[index].set(tokens)

    return jax.lax.fori_loop(0, steps, step, (rows, jnp.zeros((_MAX_STEPS, size), jnp.int32)))


def _read_token(model: LanguageModel, params: Any, state: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
    carry, tokens = state
    if isinstance(getattr(model, "reader", None), RecurrentBackbone):  # Tracing sees through the plain loop.
        model = model.clone(reader=model.reader.clone(implementation="reference"))
    result: Any = model.apply({"params": params}, tokens[:, None], carry)
    return result[0], result[1][:, 0]
