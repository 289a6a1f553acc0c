"""Parts of a layer that a CPU's kernel runs whole, so that their values stay in the cache."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.inputs import Inputs, Sizes, leading_shape
from seqjax.cells.layer import Carry, Context, Layer, Params, Runner
from seqjax.kernels.interface import Types


def pointwise(run: Runner, method: Any, params: Params, xs: Inputs) -> Any:
    """`method(params, xs)`, for a layer's method that treats each step by itself, such as an MLP."""
    return run(Part(method.__func__, (method.__self__,), None), params, (), xs)[1]


def stepwise(run: Runner, method: Any, params: Params, carry: Carry, xs: Inputs) -> tuple[Carry, Any]:
    """Runs a layer's method that is like `apply_sequence`, with a carry that starts at zero."""
    types = Types.of(carry, len(leading_shape(xs)) - 1)
    return run(Part(method.__func__, (method.__self__,), types), params, carry, xs)


@dataclasses.dataclass(frozen=True)
class Part(Layer):
    """A bound method would equal only those of the very same layer, so it is kept in two pieces."""

    function: Callable[..., Any]
    owner: tuple[Layer]
    carry: Types | None  # of one row

    is_causal, fuses_whole = True, True

    @property
    def is_stochastic(self) -> bool:
        return self.carry is not None and self.owner[0].is_stochastic

    @property
    def output_size(self) -> Sizes:
        return self.owner[0].output_size

    def init(self, key: jax.Array, input_size: Sizes) -> Params:
        raise NotImplementedError("its owner makes its parameters")

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        return (
            jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.carry.tree(*batch_shape))
            if self.carry
            else ()
        )

    def apply_sequence(self, params: Params, carry: Carry, xs: Inputs, context: Context, run: Runner) -> Any:
        if self.carry:
            return self.function(*self.owner, params, carry, xs, context, run)
        return (), self.function(*self.owner, params, xs)
