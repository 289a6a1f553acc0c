"""The part of a layer that treats each step by itself, such as a projection or an MLP."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from seqjax.cells.inputs import Inputs, Sizes
from seqjax.cells.layer import Context, Layer, Params, Runner


def pointwise(run: Runner, method: Any, params: Params, xs: Inputs) -> Any:
    """`method(params, xs)`, for a layer's method that takes any batch axes. A CPU runs it in the kernel.

    There its values stay in the cache, which about halves its time.
    """
    return run(_Pointwise(method.__func__, (method.__self__,)), params, (), xs)[1]


@dataclasses.dataclass(frozen=True)
class _Pointwise(Layer):
    """Its caller makes its parameters."""

    function: Callable[..., Any]
    owner: tuple[Any]

    output_size, is_causal, is_stochastic, fuses_whole = 0, True, False, True

    def init(self, key: jax.Array, input_size: Sizes) -> Params:
        raise NotImplementedError

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> tuple[()]:
        return ()

    def apply_sequence(self, params: Params, carry: Any, xs: Inputs, context: Context, run: Runner) -> Any:
        return (), self.function(*self.owner, params, xs)
