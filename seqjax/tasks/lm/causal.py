"""A causal language model's score on a text."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.base import Carry, Params
from seqjax.data.text.tokenizer import TokenizedText
from seqjax.data.text.windows import ScoringBatch, scoring_windows
from seqjax.models.language_model import LanguageModel
from seqjax.tasks.lm.scoring import SCORING_BATCH_TOKENS, metrics
from seqjax.training.evaluation import device_count, map_batches
from seqjax.training.metrics import Metrics


def score(model: LanguageModel, params: Params, text: TokenizedText, streams: int = 1) -> Metrics:
    """Metrics over every token. Several streams are faster than one, and see less context at their starts."""
    # The streams are divided among the devices. Rows that fill up the last group count for nothing.
    rows = -(-streams // device_count())
    groups = np.arange(-(-streams // rows) * rows).reshape(-1, rows)

    def inputs(window: ScoringBatch, carries: list[Carry], group: int) -> tuple[Carry, ScoringBatch]:
        own = ScoringBatch(*(array[groups[group] % streams] for array in window))
        return carries[group], own._replace(mask=own.mask & (groups[group] < streams)[:, None])

    def sums() -> Iterator[np.ndarray]:
        carries = [jax.device_get(model.initial_carry(params, rows))] * len(groups)
        for window in scoring_windows(text.tokens, text.start_id, streams, SCORING_BATCH_TOKENS // rows):
            of_group = functools.partial(inputs, window, carries)
            for group, (carry, total) in map_batches(
                score_window, model, params, range(len(groups)), of_group
            ):
                carries[group] = carry
                yield total

    return metrics(sums(), text)


@functools.partial(jax.jit, static_argnames="model")
def score_window(
    model: LanguageModel, params: Params, carry: Carry, batch: ScoringBatch
) -> tuple[Carry, jax.Array]:
    bound = model.bind({"params": params})
    carry, states = bound.hidden_states(batch.inputs, carry)
    return carry, jnp.sum(bound.losses(states, batch.targets), where=batch.mask)
