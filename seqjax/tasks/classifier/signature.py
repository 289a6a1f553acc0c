"""A classifier as it is exported: all that follows tokenising is in the function."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.lookup import take_rows
from seqjax.interop import Signature
from seqjax.models.classifier import Inputs

if TYPE_CHECKING:
    from seqjax.tasks.classifier.inference import TrainedModel

# A key has 64 bits, and JAX's integers have 32. So keys are added and compared as four digits in this base.
_BASE = 2**16


def signature(trained: "TrainedModel") -> Signature:
    preprocessor, predict = trained.preprocessor, functools.partial(trained.as_function(), trained.params)
    steps, scale = "tokens" if preprocessor.tokenizer else "vectors", preprocessor.step_scale

    def function(given: dict[str, jax.Array]) -> dict[str, jax.Array]:
        xs, lengths = given[steps], jnp.minimum(given["lengths"], preprocessor.max_length)
        if width := trained.task.fixed_width:
            xs = jnp.take(xs, np.arange(width), axis=1, mode="clip")
        is_real = jnp.arange(xs.shape[1])[None] < lengths[:, None]
        inputs = Inputs(lengths)
        if count := len(preprocessor.categories):
            inputs = inputs._replace(categories=given["categories"].reshape(xs.shape[0], count))
        if scale:
            inputs = inputs._replace(vectors=jnp.where(is_real[..., None], scale(xs), 0))
        else:
            xs, rows, vectors = jnp.where(is_real, xs, 0), preprocessor.table_rows, preprocessor.pretrained
            inputs = inputs._replace(
                tokens=None if rows is None else _rows(rows, xs),
                vectors=None if vectors is None else take_rows(vectors, xs),
                ngrams=preprocessor.ngrams and _ngrams(preprocessor, xs, lengths),
            )
        if (numbers := given.get("numbers")) is not None:
            parts = [preprocessor.number_scale(numbers), jnp.isnan(numbers).astype(np.float32)]
            inputs = inputs._replace(numbers=jnp.concatenate(parts, 1))
        found = predict(inputs)
        if preprocessor.label_scale:
            return {"prediction": found}
        return {"probabilities": jax.nn.softmax(found), "logits": found}

    example: dict[str, Any] = {
        steps: np.zeros((1, 1, len(scale.mean)), np.float32) if scale else np.zeros((1, 1), np.int32),
        "lengths": np.ones(1, np.int32),
    }
    if columns := preprocessor.numeric_columns:
        example["numbers"] = np.zeros((1, len(columns)), np.float32)
    if preprocessor.categories:
        example["categories"] = np.zeros((1, len(preprocessor.categories)), np.int32)
    return Signature(function, example, facts={"max_length": preprocessor.max_length})


def _ngrams(preprocessor: Any, tokens: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What `TfidfNgrams` gives, in JAX."""
    tfidf, width = preprocessor.ngrams, tokens.shape[1]
    terms, known = _digits(tfidf.terms(len(preprocessor.tokenizer.tokens()))), _digits(tfidf.keys)
    padded, parts = jnp.pad(tokens, [(0, 0), (0, tfidf.order)]), []
    for last in range(tfidf.order):
        sums = sum(_rows(terms[last - n], padded[:, n : n + width]) for n in range(last + 1))
        parts.append(jnp.where((jnp.arange(width)[None] + last < lengths[:, None])[..., None], sums, 0))
    digits = list(jnp.unstack(jnp.concatenate(parts, 1), axis=-1))
    for place in range(3):
        digits[place + 1] += digits[place] // _BASE
    keys = jnp.stack(digits, -1) % _BASE

    def compared(indices: jax.Array) -> jax.Array:
        """Has the sign of the keys less the known ones at these indices."""
        return jnp.sum(jnp.sign(keys - _rows(known, indices)) * np.array([[[1, 2, 4, 8]]]), -1)

    def bisect(indices: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        further = jnp.minimum(indices + step, len(known) - 1)
        return jnp.where(compared(further) >= 0, further, indices), None

    steps = 2 ** jnp.arange(len(known).bit_length())
    indices = jax.lax.scan(bisect, jnp.zeros_like(digits[0]), steps, reverse=True)[0]
    indices = jnp.sort(jnp.where(compared(indices) == 0, indices, 0), 1)
    is_repeated = indices == jnp.pad(indices[:, :-1], [(0, 0), (1, 0)])
    weights = jnp.where(is_repeated, 0, _rows(tfidf.idf, indices))
    return indices, weights / jnp.maximum(jnp.linalg.norm(weights, axis=1, keepdims=True), 1)


def _digits(keys: np.ndarray) -> np.ndarray:
    """The lowest first."""
    return keys.astype("<u8")[..., None].view("<u2").astype(np.int32)


def _rows(table: np.ndarray, indices: jax.Array) -> jax.Array:
    return jnp.take(table, indices, axis=0, mode="clip")
