"""How fast a network generates, in the sampler of `generate`."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.models.sampling import Sample, SamplingConfig, batch_size, sample

_ROUNDS = 5


def generated_tokens_per_second(model: Any, params: Params, tokenizer: Tokenizer) -> float:
    """For a full batch of samples without a prompt, under the default settings."""
    config, params, start = SamplingConfig(), jax.device_put(params), np.array([tokenizer.start_id])

    def speed() -> float:
        samples = [Sample(start, np.array([0, row], np.uint32)) for row in range(batch_size())]
        began = time.perf_counter()
        tokens = sum(
            len(each.tokens) for each in sample(model, params, samples, config, tokenizer.unknown_id)
        )
        return tokens / (time.perf_counter() - began)

    speed()  # It compiles.
    return statistics.median(speed() for _ in range(_ROUNDS))
