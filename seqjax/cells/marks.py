"""Marks on parameters, by which a trace of a model shows an optimiser what they are.

A mark is `checkpoint_name`, which changes no value. So parameters stay plain arrays, in any container.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from seqjax.cells.inputs import Inputs, feature_sizes

NO_DECAY, IN_A_LAYER = "seqjax.no_decay", "seqjax.in_a_layer"

# True in a trace that is only read, and never run. Layers then mark their parameters, and use no kernel.
inspecting = jax.make_user_context(False)

_Tree = TypeVar("_Tree")


def no_decay(params: _Tree) -> _Tree:
    """Declares, within an `init`, that training applies no weight decay to this array or tree of arrays."""
    return checkpoint_name(params, NO_DECAY) if inspecting.value else params


def marked(layer: Any, params: _Tree, inputs: Inputs) -> _Tree:
    """Each array is joined to its like from `layer.init`, whose marks so reach loaded or redrawn weights."""
    if not inspecting.value:
        return params
    leaves, structure = jax.tree.flatten(params)
    fresh = jax.tree.leaves(layer.init(jax.random.key(0), feature_sizes(inputs)))
    joined = (
        jnp.where(True, x, jnp.astype(y, jnp.result_type(x))) for x, y in zip(leaves, fresh, strict=True)
    )
    return checkpoint_name(jax.tree.unflatten(structure, joined), IN_A_LAYER)
