"""The tokeniser and token table of a Hugging Face model."""

import json
from collections.abc import Iterable

import numpy as np

from seqjax.data.hub import WEIGHTS, fetch, require
from seqjax.data.text.row_tokenizer import RowTokenizer
from seqjax.errors import UsageError

_SHARD_INDEX = f"{WEIGHTS}.index.json"
_TABLE_NAMES = (
    "word_embeddings.weight",
    "wte.weight",
    "embed_tokens.weight",
    "tok_embeddings.weight",
    "embed_in.weight",
    "shared.weight",
    "embedding.weight",
    "embeddings",
)


def read_token_table(model: str, max_length: int) -> tuple[RowTokenizer, np.ndarray]:
    """From a folder, or by name from the hub. It reads only JSON and safetensors, which cannot run code."""
    import safetensors

    tokenizer = RowTokenizer.load(require(model, "tokenizer.json"), max_length)
    weights = fetch(model, WEIGHTS)
    if weights is None and (index := fetch(model, _SHARD_INDEX)):
        shards = json.loads(index.read_bytes())["weight_map"]
        weights = require(model, shards[_table_name(model, shards)])
    try:
        with safetensors.safe_open(weights or require(model, WEIGHTS), "numpy") as file:
            table = file.get_tensor(_table_name(model, file.keys())).astype(np.float32)
    except safetensors.SafetensorError as error:
        raise UsageError(f"--hub_model={model}: cannot read {weights}: {error}") from error
    size = len(tokenizer.tokens())
    if table.ndim != 2 or len(table) < size:
        raise UsageError(f"--hub_model={model}: it has {size:,} tokens and a table of shape {table.shape}")
    return tokenizer, table[:size]


def _table_name(model: str, names: Iterable[str]) -> str:
    for ending in _TABLE_NAMES:
        for name in names:
            if f".{name}".endswith(f".{ending}"):
                return name
    raise UsageError(f"--hub_model={model}: no weight's name ends in one of {', '.join(_TABLE_NAMES)}")
