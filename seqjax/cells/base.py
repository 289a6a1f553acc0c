"""What every cell is: hyperparameters, and four pure methods."""

import abc
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells import shapes

Params: TypeAlias = Any
Carry: TypeAlias = Any


class Cell(abc.ABC):
    """A recurrent cell. Subclass it as a frozen dataclass whose first field is `hidden_size`.

    A cell holds no arrays. Its parameters and carry are pytrees, and each array of the carry starts with the
    batch axes. All methods take any number of batch axes, or none.

    A cell may add `linear_form(params, projected) -> (decay, drive)`, two trees like its carry, if the next
    carry is `decay * carry + drive`, element by element. `unroll` can then run it in logarithmic depth.
    It may also add `gates(params, carry, projected)`, a dict of that step's gates `[..., H]`, for `analyze`.
    """

    hidden_size: int

    @property
    def output_size(self) -> int:
        """The number of features in each step's output."""
        return self.hidden_size

    @abc.abstractmethod
    def init(self, key: jax.Array, input_size: int) -> Params:
        """Draws parameters for inputs of `input_size` features."""

    @abc.abstractmethod
    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        """The state before a sequence's first step."""

    @abc.abstractmethod
    def project(self, params: Params, x: jax.Array) -> Any:
        """The part of a step that needs no carry. `unroll` may do it for many steps at once."""

    @abc.abstractmethod
    def step(self, params: Params, carry: Carry, projected: Any) -> tuple[Carry, jax.Array]:
        """The rest of a step: returns the next carry and the output."""

    def __call__(self, params: Params, carry: Carry, x: ArrayLike) -> tuple[Carry, jax.Array]:
        """One step on `x` of shape `[..., D]`, in the order that `lax.scan` expects."""
        x = jnp.asarray(x)
        if x.ndim == 0:
            raise ValueError("x has shape (); expected [..., D], with a last axis of features")
        shapes.check_params(self, params, "x", x.shape[-1])
        shapes.check_carry(carry, self.initial_carry(params, x.shape[:-1]))
        return self.step(params, carry, self.project(params, x))
