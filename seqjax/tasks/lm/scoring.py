"""What a text's scores are, whatever the model."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from seqjax.data.text.tokenizer import TokenizedText
from seqjax.training.metrics import Metrics

SCORING_BATCH_TOKENS = 2048


def metrics(sums: Iterable[Any], text: TokenizedText) -> Metrics:
    """From sums of losses in nats, which between them count every token once."""
    return from_loss(math.fsum(map(float, sums)) / len(text.tokens), text)


def from_loss(loss: float, text: TokenizedText) -> Metrics:
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    return {
        "loss": loss,
        "perplexity": perplexity,
        "bits_per_character": (loss * len(text.tokens) + text.spelling) / math.log(2) / text.characters,
        "unknown_share": text.unknown_tokens / len(text.tokens),
    }
