"""The pre-norm residual block of Transformers and of today's recurrent models."""

import dataclasses
import math
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.layer import Carry, Context, Layer, Params, Runner, check_layer
from seqjax.cells.parts import add_bias, normal, rms_norm, scale, uniform
from seqjax.cells.shapes import check_size, check_switch
from seqjax.layers.fusing import pointwise


class MLPParams(NamedTuple):
    gain: jax.Array  # [H]
    w_gate: jax.Array  # [H, M]
    w_up: jax.Array  # [H, M]
    w_down: jax.Array  # [M, H]


class BlockParams(NamedTuple):
    gain: jax.Array  # [H]
    layer: Params
    mlp: MLPParams | None = None
    final_gain: jax.Array | None = None  # [H]
    w_input: jax.Array | None = None  # [D, H], if the two differ
    bias: jax.Array | None = None  # [H], likewise


@dataclasses.dataclass(frozen=True)
class Block(Layer):
    """`layer` and a gated MLP (SwiGLU), each behind an RMSNorm and within a residual connection.

        h = x + layer(RMSNorm(x))
        y = h + W_down (SiLU(W_gate n) ⊙ W_up n),  where n = RMSNorm(h)

    The MLP is `expansion` times as wide as `layer`'s output; 0 leaves it out. An input of another width is
    first projected to that width. `final_norm` normalises y, as the last block of a stack should.
    Its carry is that of `layer`.
    """

    layer: Layer
    expansion: float = 8 / 3
    final_norm: bool = False
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        check_layer("layer", self.layer)
        check_size(f"the output_size of {type(self.layer).__name__}", self.layer.output_size)
        check_switch("final_norm", self.final_norm)
        if not isinstance(self.expansion, numbers.Real) or not 0 <= self.expansion < math.inf:
            raise ValueError(f"expansion is {self.expansion!r}; expected 0 or more")
        if not self.epsilon > 0:  # Padding is zeros, whose norm would be NaN.
            raise ValueError(f"epsilon is {self.epsilon}; expected more than 0")

    @property
    def output_size(self) -> int:
        return self.layer.output_size

    @property
    def is_stochastic(self) -> bool:
        return self.layer.is_stochastic

    def init(self, key: jax.Array, input_size: int) -> BlockParams:
        check_size("input_size", input_size)
        size, keys = self.output_size, jax.random.split(key, 6)
        wide = math.ceil(round(self.expansion * size, 6))

        def gain() -> jax.Array:
            return jnp.ones(size, jnp.float32)

        params = BlockParams(gain(), self.layer.init(keys[0], size))
        if wide:
            w_gate, w_up = (uniform(key, (size, wide), size) for key in keys[1:3])
            params = params._replace(
                mlp=MLPParams(gain(), w_gate, w_up, uniform(keys[3], (wide, size), wide))
            )
        if input_size != size:
            # Without a bias, the norm would leave only the sign of a single feature.
            w_input, bias = (
                normal(keys[i], s, 1 / input_size) for i, s in ((4, (input_size, size)), (5, (size,)))
            )
            params = params._replace(w_input=w_input, bias=bias)
        return params._replace(final_gain=gain()) if self.final_norm else params

    def initial_carry(self, params: BlockParams, batch_shape: tuple[int, ...] = ()) -> Carry:
        return self.layer.initial_carry(params.layer, batch_shape)

    def apply_sequence(
        self, params: BlockParams, carry: Carry, xs: jax.Array, context: Context, run: Runner
    ) -> tuple[Carry, jax.Array]:
        if params.w_input is not None:
            xs = pointwise(run, self._project, (params.w_input, params.bias), xs)
        carry, ys = run(self.layer, params.layer, carry, pointwise(run, self._norm, params.gain, xs))
        return carry, pointwise(run, self._after, params._replace(layer=None), {"x": xs, "y": ys})

    def _project(self, params: tuple[jax.Array, jax.Array], x: jax.Array) -> jax.Array:
        return add_bias(x @ params[0], params[1])

    def _after(self, params: BlockParams, inputs: dict[str, jax.Array]) -> jax.Array:
        h = inputs["x"] + inputs["y"]
        if mlp := params.mlp:
            n = self._norm(mlp.gain, h)
            h += (jax.nn.silu(n @ mlp.w_gate) * (n @ mlp.w_up)) @ mlp.w_down
        return h if params.final_gain is None else self._norm(params.final_gain, h)

    def _norm(self, gain: jax.Array, x: jax.Array) -> jax.Array:
        return scale(rms_norm(x, self.epsilon), gain)
