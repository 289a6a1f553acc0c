"""What a text's scores are, whatever the model."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from seqjax.data.tokenizer import TokenizedText
from seqjax.training.task import Metrics

TOKENS_AT_ONCE = 2048


def metrics(sums: Iterable[Any], text: TokenizedText) -> Metrics:
    """From sums of losses in nats, which between them count every token once."""
    nats = math.fsum(map(float, sums))
    loss = nats / len(text.tokens)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    return {
        "loss": loss,
        "perplexity": perplexity,
        "bits_per_character": nats / math.log(2) / text.characters,
    }
