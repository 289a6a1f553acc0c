"""A seqjax layer as a Flax Linen module."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells.base import Carry, Params
from seqjax.layers import Layer, dropout
from seqjax.scan import unroll


class Recurrent(nn.Module):
    """Runs `layer` over whole sequences, and holds its parameters under the name "weights"."""

    layer: Layer

    @nn.compact
    def __call__(
        self,
        xs: ArrayLike,
        carry: Carry | None = None,
        *,
        deterministic: bool = True,
        weight_dropout: float = 0.0,
        **options: Any,
    ) -> tuple[Carry, jax.Array]:
        """Takes `unroll`'s options. Unless `deterministic`, dropout draws on the "dropout" stream.

        `weight_dropout` is DropConnect on the recurrent weights, with one mask for all steps and rows.
        """
        params = self.param("weights", self.layer.init, jnp.shape(xs)[-1])
        key = None if deterministic else self.make_rng("dropout")
        if weight_dropout and not deterministic:
            params = _drop_connections(self.make_rng("dropout"), params, weight_dropout)
        return unroll(self.layer, params, xs, carry, key=key, **options)


def _drop_connections(key: jax.Array, params: Params, rate: float) -> Params:
    leaves, structure = jax.tree.flatten_with_path(params)
    recurrent = [jax.tree_util.keystr(path[-1:], simple=True) == "w_hidden" for path, _ in leaves]
    if not any(recurrent):
        raise ValueError("weight_dropout needs recurrent weights, and the layer has none named w_hidden")
    return jax.tree.unflatten(
        structure,
        [
            dropout(jax.random.fold_in(key, index), leaf, rate) if recurrent[index] else leaf
            for index, (_, leaf) in enumerate(leaves)
        ],
    )
