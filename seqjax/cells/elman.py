"""The simple recurrent cell."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from seqjax.cells.gates import GatedCell, GateParams, init_gates

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"tanh": jnp.tanh, "relu": jax.nn.relu}


@dataclasses.dataclass(frozen=True)
class Elman(GatedCell):
    """Elman's cell (1990), with `activation` "tanh" or "relu".

    h = activation(b + W h₋₁ + U x)
    """

    activation: str = "tanh"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {self.activation!r}; expected one of {', '.join(_ACTIVATIONS)}")

    def init(self, key: jax.Array, input_size: int) -> GateParams:
        return init_gates(key, input_size, self.hidden_size, gates=1)

    def step(self, params: GateParams, carry: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = _ACTIVATIONS[self.activation](projected + self._matmul(carry, params.w_hidden))
        return h, h
