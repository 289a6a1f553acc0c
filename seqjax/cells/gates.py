"""What the built-in cells share: every gate's weights side by side in one matrix."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from seqjax.cells import shapes
from seqjax.cells.base import Carry, Cell, Params
from seqjax.cells.parts import add_bias
from seqjax.cells.precision import mixed


class GateParams(NamedTuple):
    """The weights of `G` gates, in PyTorch's gate order."""

    w_input: jax.Array  # [D, G * H]
    w_hidden: jax.Array  # [H, G * H]
    bias: jax.Array  # [G * H]


def init_gates(key: jax.Array, input_size: int, hidden_size: int, gates: int) -> GateParams:
    """Glorot-uniform input weights and orthogonal recurrent weights, gate by gate; zero biases."""
    shapes.check_size("input_size", input_size)
    input_key, hidden_key = jax.random.split(key)
    limit = (6 / (input_size + hidden_size)) ** 0.5
    w_input = jax.random.uniform(input_key, (input_size, gates * hidden_size), jnp.float32, -limit, limit)
    blocks = _orthogonalize(jax.random.normal(hidden_key, (gates, hidden_size, hidden_size), jnp.float32))
    return GateParams(w_input, jnp.concatenate(blocks, axis=1), jnp.zeros(gates * hidden_size, jnp.float32))


@dataclasses.dataclass(frozen=True)
class GatedCell(Cell):
    """A cell whose input enters through one affine map.

    `dtype` is the type that matrix products round their operands to. Sums, gates, the carry and the outputs
    keep the parameters' type. With float32 parameters, bfloat16 is `mixed_precision` for this cell alone.
    """

    hidden_size: int
    dtype: DTypeLike | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        shapes.check_size("hidden_size", self.hidden_size)
        if self.dtype is not None:
            if not jnp.issubdtype(self.dtype, jnp.floating):
                raise ValueError(f"dtype is {self.dtype!r}; expected a floating-point type")
            # One spelling, so that equal cells share a compiled function.
            object.__setattr__(self, "dtype", jnp.dtype(self.dtype))

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        return jnp.zeros((*batch_shape, self.hidden_size), jnp.result_type(params.w_hidden))

    def project(self, params: Params, x: jax.Array) -> jax.Array:
        return add_bias(self._matmul(x, params.w_input), params.bias)

    def _matmul(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        weights = jnp.asarray(weights)
        dtype = weights.dtype if self.dtype is None else self.dtype
        if (dtype, weights.dtype) == (jnp.bfloat16, jnp.float32):
            return jnp.dot(x.astype(weights.dtype), weights, precision=mixed())
        return jnp.dot(x.astype(dtype), weights.astype(dtype), preferred_element_type=weights.dtype)


# On a CPU, a batched QR holds a thread of XLA's pool while it waits for others. Several at once can deadlock,
# so matrices are factored one at a time, under a caller's `vmap` too.
@jax.vmap
@jax.custom_batching.sequential_vmap
def _orthogonalize(matrix: jax.Array) -> jax.Array:
    q, r = jnp.linalg.qr(matrix)
    return q * jnp.sign(jnp.diagonal(r))[None]
