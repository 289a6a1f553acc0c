"""A tagger as it is exported. It takes each word's letters in a row of their own, which is easy to fill."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.lookup import take_rows
from seqjax.interop import Signature
from seqjax.models.tagger import Inputs

if TYPE_CHECKING:
    from seqjax.tasks.tagger.inference import TrainedModel


def signature(trained: "TrainedModel") -> Signature:
    preprocessor, table = trained.preprocessor, trained.preprocessor.vectors

    def function(given: dict[str, jax.Array]) -> dict[str, jax.Array]:
        spelled = jax.vmap(_end_to_end, (0, None))(given["characters"], preprocessor.word_length)
        vectors = None if table is None else take_rows(table, given["vector_words"])
        inputs = Inputs(given["lengths"], given["words"], *spelled, vectors)
        logits = trained.as_function()(trained.params, inputs)
        # A CRF loops over the steps after the first, and JAX exports no loop that may have none.
        padded = jnp.pad(logits, [(0, 0), (0, 1), (0, 0)])
        tags = trained.task.bound(trained.params).best_tags(padded, inputs.lengths)
        return {"tags": tags[:, :-1], "logits": logits}

    shapes = {"words": (1, 2), "lengths": (1,), "characters": (1, 2, 3), "vector_words": (1, 2)}
    return Signature(function, {name: np.zeros(shape, np.int32) for name, shape in shapes.items()})


def _end_to_end(letters: jax.Array, word_length: int | None) -> tuple[jax.Array, jax.Array]:
    """From a sentence's `[T, L]`, with -1 after each word, to its `characters` and `word_ends`."""
    counts = (letters >= 0).sum(1, keepdims=True)
    sizes = jnp.full_like(counts, word_length) if word_length else jnp.maximum(counts, 1)
    ends, slots = jnp.cumsum(sizes, 0), jnp.arange(word_length or letters.shape[1])[None]
    room = letters.shape[0] * slots.shape[1]
    places = jnp.where(slots < sizes, ends - sizes + slots, room)

    def spelled(indices: jax.Array) -> jax.Array:
        ids = jnp.take_along_axis(letters, indices, 1, mode="clip") + 1
        return (
            jnp.zeros(room, ids.dtype)
            .at[places]
            .set(ids * ((indices >= 0) & (indices < counts)), mode="drop")
        )

    return jnp.stack([spelled(counts - sizes + slots), spelled(sizes - 1 - slots)]), ends[:, 0] - 1
