"""Transfer learning: copying a language model's recurrent layers to a model of another task."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.layers import Directions
from seqjax.models.backbones import RecurrentBackbone
from seqjax.models.language_model import LanguageModel
from seqjax.tasks.lm.inference import TrainedModel


def with_layers(params: Params, source: TrainedModel, input_scale: float = 1.0) -> Params:
    """Fresh `params`, but for the "recurrent" layers, which then compute what the language model's do.

    A direction that the language model lacks stays fresh. Inputs that it lacks are ignored at first.
    """
    assert isinstance(source.model, LanguageModel)
    if "recurrent" not in params or not isinstance(source.model.reader, RecurrentBackbone):
        return params
    pairs = zip(
        params["recurrent"]["weights"], source.model.reader.weights(source.params["reader"]), strict=True
    )
    take = _adapted if source.config.has_standard_cell else _projected if source.config.block else _unchanged
    layers = [
        _taken(take, ours, theirs, 1.0 if index else input_scale)
        for index, (ours, theirs) in enumerate(pairs)
    ]
    return params | {"recurrent": {"weights": tuple(layers)}}


def takes_second_direction(source: TrainedModel) -> bool:
    """Whether a causal model's upper layers can be given inputs that are twice as wide."""
    config = source.config
    if config.block:  # One that is as wide as its input has no place for the projection that it had.
        return all(2 * below != size for below, size in itertools.pairwise(config.hidden_sizes()))
    return config.has_standard_cell or len(config.make_cells()) == 1


def _taken(take: Callable[..., Params], ours: Params, theirs: Params, input_scale: float) -> Params:
    if isinstance(theirs, Directions):
        return Directions(*(take(*pair, input_scale) for pair in zip(ours, theirs, strict=True)))
    if isinstance(ours, Directions):
        return ours._replace(forward=take(ours.forward, theirs, input_scale))
    return take(ours, theirs, input_scale)


def _unchanged(ours: Params, theirs: Params, input_scale: float) -> Params:
    if [*map(jnp.shape, jax.tree.leaves(ours))] != [*map(jnp.shape, jax.tree.leaves(theirs))]:
        raise UsageError("this cell's upper layers cannot take in a second direction. Give --nobidirectional")
    return theirs


def _projected(ours: Params, theirs: Params, input_scale: float) -> Params:
    """A block that had no projection of its input gets one that changes nothing."""
    if ours.w_input is None:
        if theirs.w_input is not None:
            raise UsageError(
                "--init_from: a block's input is as wide as the block here, and was not in the language "
                "model. Give --nobidirectional, or a tagger another --embedding_size"
            )
        return theirs
    if theirs.w_input is None:
        theirs = theirs._replace(w_input=jnp.eye(len(ours.bias)), bias=jnp.zeros_like(ours.bias))
    return _adapted(ours, theirs, input_scale)


def _adapted(ours: Params, theirs: Params, input_scale: float) -> Params:
    missing = len(ours.w_input) - len(theirs.w_input)
    return theirs._replace(w_input=jnp.pad(input_scale * theirs.w_input, [(0, missing), (0, 0)]))
