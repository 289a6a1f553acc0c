"""The tokeniser and token table of a Hugging Face model."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from seqjax.data.text.row_tokenizer import RowTokenizer
from seqjax.errors import UsageError

_WEIGHTS = "model.safetensors"
_SHARD_INDEX = f"{_WEIGHTS}.index.json"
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
    try:
        import huggingface_hub  # noqa: F401
        import safetensors
    except ImportError as error:
        raise UsageError(f"--hub_model needs {error.name}, which seqjax's hub extra brings") from error

    tokenizer = RowTokenizer.load(_require(model, "tokenizer.json"), max_length)
    weights = _fetch(model, _WEIGHTS)
    if weights is None and (index := _fetch(model, _SHARD_INDEX)):
        shards = json.loads(index.read_bytes())["weight_map"]
        weights = _require(model, shards[_table_name(model, shards)])
    try:
        with safetensors.safe_open(weights or _require(model, _WEIGHTS), "numpy") as file:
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


def _require(model: str, name: str) -> Path:
    if (path := _fetch(model, name)) is None:
        raise UsageError(f"--hub_model={model} has no {name}")
    return path


def _fetch(model: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    if (folder := Path(model).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    try:
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The client passes on its HTTP library's errors, among others.
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"--hub_model={model} is not a folder, and fetching it failed ({cause}). "
            f"Check the name, or give a folder that holds tokenizer.json and {_WEIGHTS}"
        ) from error
