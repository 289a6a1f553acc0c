"""A tagger's tags, and the metrics that follow from them."""

import functools
import itertools
import logging
from collections.abc import Sequence

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.batching import scoring_batches
from seqjax.errors import listed
from seqjax.models.tagger import Inputs, Tagger
from seqjax.tasks.tagger.preprocessor import MAX_WIDTH, Examples, Preprocessor
from seqjax.tasks.tagger.sentences import Sentences
from seqjax.tasks.tagger.spans import are_span_tags, span_scores
from seqjax.training.evaluation import map_batches
from seqjax.training.metrics import Metrics

_log = logging.getLogger(__name__)

# Nearly all sentences are padded to one of two widths, since each width takes a second to compile.
_SHORT, _USUAL = 32, 128


def tag(
    model: Tagger, params: Params, preprocessor: Preprocessor, examples: Examples
) -> tuple[list[list[str]], float]:
    """Each sentence's best tags, and the summed loss of its true ones, if it has any."""
    lengths, names = examples.forms.lengths, np.array(preprocessor.tags, object)
    found, nats = dict[int, list[str]](), 0.0
    widths = np.maximum(examples.widths, np.where(examples.widths > _SHORT, _USUAL, _SHORT))
    all_known = examples.tags is None or bool((examples.tags.values >= 0).all())

    def inputs(batch: tuple[np.ndarray, int, int]) -> tuple[Inputs, np.ndarray | None, bool]:
        rows, _, width = batch
        true = examples.tags.padded(rows, width) if examples.tags else None
        return preprocessor.inputs(examples, rows, width), true, all_known

    batches = scoring_batches(widths, MAX_WIDTH)
    for (rows, real, _), (best, losses) in map_batches(_apply, model, params, batches, inputs):
        found |= {row: names[best[index, : lengths[row]]].tolist() for index, row in enumerate(rows[:real])}
        nats += 0.0 if losses is None else float(losses[:real].sum(dtype=np.float64))
    return [found[row] for row in range(len(lengths))], nats


def score(
    model: Tagger,
    params: Params,
    preprocessor: Preprocessor,
    examples: Examples,
    true: Sequence[Sequence[str]],
) -> Metrics:
    assert examples.tags
    predicted, nats = tag(model, params, preprocessor, examples)
    pairs = zip(itertools.chain(*true), itertools.chain(*predicted), strict=True)
    metrics = {
        "loss": nats / max(1, int(np.count_nonzero(examples.tags.values >= 0))),
        "accuracy": sum(theirs == ours for theirs, ours in pairs) / len(examples.tags.values),
    }
    return metrics | (span_scores(true, predicted) if are_span_tags(preprocessor.tags) else {})


def warn_of_new_tags(sentences: Sentences, preprocessor: Preprocessor) -> None:
    known = set(preprocessor.tags)
    if new := [tag for tags in sentences.tags for tag in tags if tag not in known]:
        _log.warning(
            f"{sentences.name}: {len(new):,} words have tags that training lacks "
            f"({listed(sorted(set(new)), 5)}). They count as errors, and are left out of the loss."
        )


@functools.partial(jax.jit, static_argnames=("model", "all_known"))
def _apply(
    model: Tagger, params: Params, inputs: Inputs, tags: jax.Array | None, all_known: bool
) -> tuple[jax.Array, jax.Array | None]:
    bound = model.bind({"params": params})
    logits = bound(inputs)
    losses = None if tags is None else bound.losses(logits, inputs.lengths, tags, all_known)
    return bound.best_tags(logits, inputs.lengths), losses
