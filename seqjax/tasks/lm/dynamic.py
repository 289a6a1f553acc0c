"""Dynamic evaluation (Krause et al., 2018): the model learns from each piece of a text once it is scored."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from seqjax import memory
from seqjax.cells.base import Carry, Params
from seqjax.data.text.tokenizer import TokenizedText
from seqjax.data.text.windows import ScoringBatch, scoring_windows
from seqjax.errors import Diverged
from seqjax.models.language_model import LanguageModel
from seqjax.settings import Section, Settings, setting
from seqjax.tasks.lm.scoring import metrics, score_window
from seqjax.training.metrics import Metrics

# The paper divides by each gradient's size on the training text, which a run does not keep.
_RMSPROP = optax.scale_by_rms(decay=0.999, eps=1e-4, eps_in_sqrt=False, bias_correction=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Switch(Settings):
    dynamic: bool = setting(
        False,
        "Dynamic evaluation: also score a language model while it adapts to the text that it has read.",
        section=Section.DYNAMIC,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicConfig(Settings):
    dynamic_length: int = setting(
        32,
        "Segment length of dynamic evaluation: tokens between updates.",
        at_least=1,
        at_most=2**16,
        section=Section.DYNAMIC,
    )
    dynamic_learning_rate: float = setting(1e-3, "RMSProp's learning rate in dynamic evaluation.", at_least=0)
    dynamic_decay: float = setting(
        0.01,
        "Decay rate of dynamic evaluation: the fraction by which each update moves back towards the "
        "trained weights.",
        at_least=0,
        at_most=1,
    )


def score(model: LanguageModel, params: Params, text: TokenizedText, config: DynamicConfig) -> Metrics:
    """Each document starts from the trained weights, which would otherwise hand on what was read."""
    score_and_adapt = memory.guarded(_score_and_adapt, "dynamic evaluation", "--dynamic_length")
    score_only = memory.guarded(score_window, "dynamic evaluation", "--dynamic_length")

    first = params, _RMSPROP.init(params), model.initial_carry(params, 1)

    def sums(tokens: np.ndarray) -> Iterator[jax.Array]:
        # An update uses its state up.
        state = first if len(tokens) < config.dynamic_length else jax.tree.map(jnp.copy, first)
        for batch in scoring_windows(tokens, text.start_id, 1, config.dynamic_length):
            if batch.mask.all():
                state, total = score_and_adapt(model, config, params, state, batch)
            else:  # The last window has nothing after it to learn for.
                _, total = score_only(model, state[0], state[2], batch)
            if not jnp.isfinite(total):
                rate = config.dynamic_learning_rate
                raise Diverged(f"dynamic evaluation diverged. Try a --dynamic_learning_rate below {rate:g}")
            yield total

    return metrics((total for tokens in text.documents() for total in sums(tokens)), text)


@functools.partial(jax.jit, static_argnames=("model", "config"), donate_argnames="state")
def _score_and_adapt(
    model: LanguageModel, config: DynamicConfig, trained: Params, state: Any, batch: ScoringBatch
) -> tuple[Any, jax.Array]:
    params, rmsprop, carry = state

    def loss(params: Params) -> tuple[jax.Array, Carry]:
        bound = model.bind({"params": params})
        last, states = bound.hidden_states(batch.inputs, carry)
        return bound.mean_loss(states, batch.targets), last

    (mean, carry), grads = jax.value_and_grad(loss, has_aux=True)(params)
    updates, rmsprop = _RMSPROP.update(optax.tree.conj(grads), rmsprop)
    params = jax.tree.map(
        lambda now, update, start: (
            now - config.dynamic_learning_rate * update + config.dynamic_decay * (start - now)
        ),
        *(params, updates, trained),
    )
    return (params, rmsprop, carry), mean * batch.targets.size
