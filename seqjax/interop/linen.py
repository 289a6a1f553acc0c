"""A seqjax layer as a Flax Linen module."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells.base import Carry
from seqjax.layers import Layer
from seqjax.scan import unroll


class Recurrent(nn.Module):
    """Runs `layer` over whole sequences, and holds its parameters under the name "weights"."""

    layer: Layer

    @nn.compact
    def __call__(
        self, xs: ArrayLike, carry: Carry | None = None, *, deterministic: bool = True, **options: Any
    ) -> tuple[Carry, jax.Array]:
        """Takes `unroll`'s options. Unless `deterministic`, dropout draws on the "dropout" stream."""
        params = self.param("weights", self.layer.init, jnp.shape(xs)[-1])
        key = None if deterministic else self.make_rng("dropout")
        return unroll(self.layer, params, xs, carry, key=key, **options)
