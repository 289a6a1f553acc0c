"""Layers made of layers. Like cells they hold no arrays; `unroll` runs them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.shapes import check_params


def dropout(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Zeroes each element with probability `rate`, and scales the others to keep the mean."""
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


@dataclasses.dataclass(frozen=True, init=False)
class Stack:
    """Layers in series, with `dropout` between them. Parameters and carry are tuples, bottom layer first.

    If `residual`, each layer but the first adds its input, from before dropout, to its output.
    """

    layers: tuple["Layer", ...]
    dropout: float
    residual: bool

    def __init__(self, layers: Sequence["Layer"], dropout: float = 0.0, residual: bool = False) -> None:
        object.__setattr__(self, "layers", tuple(layers))
        object.__setattr__(self, "dropout", dropout)
        object.__setattr__(self, "residual", residual)
        if not self.layers:
            raise ValueError("layers is empty; expected at least one layer")
        for index, layer in enumerate(self.layers):
            check_layer(f"layers[{index}]", layer)
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}; expected at least 0 and below 1")
        if residual and len(set(sizes := [layer.output_size for layer in self.layers])) > 1:
            raise ValueError(f"the layers' output sizes are {sizes}; residual connections need one size")

    @property
    def output_size(self) -> int:
        return self.layers[-1].output_size

    def init(self, key: jax.Array, input_size: int) -> tuple[Params, ...]:
        sizes = [input_size, *(layer.output_size for layer in self.layers)]
        keys = jax.random.split(key, len(self.layers))
        return tuple(layer.init(keys[index], sizes[index]) for index, layer in enumerate(self.layers))

    def initial_carry(self, params: Sequence[Params], batch_shape: tuple[int, ...] = ()) -> tuple[Carry, ...]:
        return tuple(
            layer.initial_carry(p, batch_shape) for layer, p in zip(self.layers, params, strict=True)
        )

    def __call__(
        self, params: Sequence[Params], carry: Sequence[Carry], x: ArrayLike, *, key: jax.Array | None = None
    ) -> tuple[tuple[Carry, ...], jax.Array]:
        """One step through every layer. `key` turns dropout on."""
        for name, parts in (("params", params), ("carry", carry)):
            if len(parts) != len(self.layers):
                raise ValueError(f"{name} has {len(parts)} parts; expected {len(self.layers)}, one a layer")
        y, carries = jnp.asarray(x), []
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Bidirectional):
                raise TypeError("a Bidirectional layer needs the whole sequence; run this stack with unroll")
            x, inner_key = (y, None) if key is None else self.enter(index, y, key)
            options = {"key": inner_key} if isinstance(layer, Stack) else {}
            layer_carry, output = layer(params[index], carry[index], x, **options)
            y = self.leave(index, y, output)
            carries.append(layer_carry)
        return tuple(carries), y

    def enter(self, index: int, x: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Drops out one step's input to layer `index`; also returns the key for that layer's own use."""
        drop_key, inner_key = jax.random.split(jax.random.fold_in(key, index))
        return (dropout(drop_key, x, self.dropout) if index and self.dropout else x), inner_key

    def leave(self, index: int, x: jax.Array, y: jax.Array) -> jax.Array:
        """What layer `index` hands on, from its input and its output."""
        return x + y if index and self.residual else y


class Directions(NamedTuple):
    """The parameters or the carry of a `Bidirectional` layer."""

    forward: Any
    backward: Any


@dataclasses.dataclass(frozen=True, init=False)
class Bidirectional:
    """One layer in each direction, with outputs concatenated, forward first.

    `backward` defaults to a layer like `forward`, with parameters of its own.
    """

    forward: "Layer"
    backward: "Layer"

    def __init__(self, forward: "Layer", backward: "Layer | None" = None) -> None:
        object.__setattr__(self, "forward", forward)
        object.__setattr__(self, "backward", forward if backward is None else backward)
        check_layer("forward", self.forward)
        check_layer("backward", self.backward)

    @property
    def output_size(self) -> int:
        return self.forward.output_size + self.backward.output_size

    def init(self, key: jax.Array, input_size: int) -> Directions:
        forward_key, backward_key = jax.random.split(key)
        return Directions(
            self.forward.init(forward_key, input_size), self.backward.init(backward_key, input_size)
        )

    def initial_carry(self, params: Directions, batch_shape: tuple[int, ...] = ()) -> Directions:
        return Directions(
            self.forward.initial_carry(params.forward, batch_shape),
            self.backward.initial_carry(params.backward, batch_shape),
        )


Layer: TypeAlias = Cell | Stack | Bidirectional


def check_layer(name: str, layer: object) -> None:
    if not isinstance(layer, Layer):
        raise TypeError(f"{name} is {layer!r}; expected an instance of Cell, Stack or Bidirectional")


def check_steppable(name: str, layer: Layer) -> None:
    check_layer(name, layer)
    if not is_one_way(layer):
        raise TypeError(f"{name} has a Bidirectional layer, which needs the whole sequence")


def has_dropout(layer: Layer) -> bool:
    if isinstance(layer, Bidirectional):
        return has_dropout(layer.forward) or has_dropout(layer.backward)
    return isinstance(layer, Stack) and (layer.dropout > 0 or any(map(has_dropout, layer.layers)))


def input_size_of(layer: Layer, params: Params) -> int:
    """The number of input features that `params` were made for, found among their own sizes."""
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(params)]
    lengths = [length for shape in shapes for length in shape]
    # A cell may also keep the weights for its input and its state in one matrix.
    for size in dict.fromkeys([*lengths, *(a - b for a in lengths for b in lengths if a > b)]):
        with contextlib.suppress(ValueError):
            check_params(layer, params, "inputs", size)
            return size
    raise ValueError(f"params has arrays of shapes {shapes}; expected what init gives for {layer}")


def is_one_way(layer: Layer) -> bool:
    """Whether the layer can run a piece of a sequence without seeing the rest."""
    if isinstance(layer, Stack):
        return all(map(is_one_way, layer.layers))
    return isinstance(layer, Cell)
