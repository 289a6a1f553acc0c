"""Layers in series."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.inputs import Inputs, Sizes
from seqjax.cells.layer import Carry, Context, Layer, Params, Runner, check_layer
from seqjax.cells.shapes import check_switch


def dropout(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Zeroes each element with probability `rate`, and scales the others to keep the mean."""
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


@dataclasses.dataclass(frozen=True, init=False)
class Stack(Layer):
    """Layers in series, with `dropout` between them. Parameters and carry are tuples, bottom layer first.

    If `residual`, each layer but the first adds its input, from before dropout, to its output.
    """

    layers: tuple[Layer, ...]
    dropout: float
    residual: bool

    def __init__(self, layers: Sequence[Layer], dropout: float = 0.0, residual: bool = False) -> None:
        object.__setattr__(self, "layers", tuple(layers))
        object.__setattr__(self, "dropout", dropout)
        object.__setattr__(self, "residual", residual)
        if not self.layers:
            raise ValueError("layers is empty; expected at least one layer")
        for index, layer in enumerate(self.layers):
            check_layer(f"layers[{index}]", layer)
        check_switch("residual", residual)
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}; expected at least 0 and below 1")
        if residual and any(layer.output_size != self.output_size for layer in self.layers):
            sizes = [layer.output_size for layer in self.layers]
            raise ValueError(f"the layers' output sizes are {sizes}; residual connections need one size")

    @property
    def output_size(self) -> Sizes:
        return self.layers[-1].output_size

    @property
    def is_causal(self) -> bool:
        return all(layer.is_causal for layer in self.layers)

    @property
    def is_stochastic(self) -> bool:
        return self.dropout > 0 or any(layer.is_stochastic for layer in self.layers)

    @property
    def handles_padding_and_reverse(self) -> bool:
        return True

    def init(self, key: jax.Array, input_size: Sizes) -> tuple[Params, ...]:
        sizes = [input_size, *(layer.output_size for layer in self.layers)]
        keys = jax.random.split(key, len(self.layers))
        return tuple(layer.init(keys[index], sizes[index]) for index, layer in enumerate(self.layers))

    def initial_carry(self, params: Sequence[Params], batch_shape: tuple[int, ...] = ()) -> tuple[Carry, ...]:
        return tuple(
            layer.initial_carry(p, batch_shape) for layer, p in zip(self.layers, params, strict=True)
        )

    def apply_sequence(
        self, params: Sequence[Params], carry: Sequence[Carry], xs: Inputs, context: Context, run: Runner
    ) -> tuple[tuple[Carry, ...], Any]:
        carries = []
        for index, layer in enumerate(self.layers):
            dropped, keys = xs, None
            if context.keys is not None:
                dropped, keys = jax.vmap(functools.partial(self._enter, index))(xs, context.keys)
            after, ys = run(layer, params[index], carry[index], dropped, keys=keys)
            xs = self.leave(index, xs, ys)
            carries.append(after)
        return tuple(carries), xs

    def leave(self, index: int, x: Inputs, y: Any) -> Any:
        """What layer `index` hands on, from its input and its output."""
        return jax.tree.map(jnp.add, x, y) if index and self.residual else y

    def _enter(self, index: int, x: Inputs, key: jax.Array) -> tuple[Inputs, jax.Array]:
        """Drops out one step's input to layer `index`; also returns the key for that layer's own use."""
        drop_key, inner_key = jax.random.split(jax.random.fold_in(key, index))
        if not (index and self.dropout):
            return x, inner_key
        arrays, structure = jax.tree.flatten(x)
        keys = [drop_key] if len(arrays) == 1 else jax.random.split(drop_key, len(arrays))
        dropped = [dropout(key, array, self.dropout) for key, array in zip(keys, arrays, strict=True)]
        return jax.tree.unflatten(structure, dropped), inner_key
