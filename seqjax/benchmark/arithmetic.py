"""The multiply-adds that a layer's equations ask for, whatever an implementation does besides."""

import math
from typing import Any

import jax
import numpy as np

from seqjax.cells.layer import Layer, sublayers
from seqjax.layers import Attention
from seqjax.layers.mamba import SSMParams


def weight_products(params: Any) -> int:
    """For one step: one for each entry of a matrix, or of a stack of matrices."""
    total = 0
    for part in jax.tree.leaves(params, lambda part: isinstance(part, SSMParams)):
        if isinstance(part, SSMParams):  # Its decays have two axes, and are no product's weights.
            total += weight_products([*part]) - part.log_a.size
        elif part.ndim > 1:
            total += part.size
    return total


def attention_products(layer: Layer, reach: np.ndarray) -> int:
    """For all real steps, from each one's place in its sequence. A visible key has a score and a value."""
    if not isinstance(layer, Attention):
        return sum(attention_products(each, reach) for each in sublayers(layer))
    return 2 * math.prod(layer.head_shape) * int(np.minimum(reach, layer.window).sum())
