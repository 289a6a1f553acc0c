"""Layers as a user would write them for --cell."""

import dataclasses

import jax
import jax.numpy as jnp

import seqjax


@dataclasses.dataclass(frozen=True)
class Smoothed(seqjax.Layer):
    """A cell and then a convolution."""

    hidden_size: int
    gain: float = 1.0

    @property
    def stack(self):
        return seqjax.Stack([seqjax.MinGRU(self.hidden_size), seqjax.CausalConv(self.hidden_size, 2)])

    @property
    def output_size(self):
        return self.hidden_size

    def init(self, key, input_size):
        return self.stack.init(key, input_size)

    def initial_carry(self, params, batch_shape=()):
        return self.stack.initial_carry(params, batch_shape)

    def apply_sequence(self, params, carry, xs, context, run):
        return run(self.stack, params, carry, self.gain * xs)


class Peeking(Smoothed):
    is_causal = False

    def apply_sequence(self, params, carry, xs, context, run):
        return run(self.stack, params, carry, xs, reverse=True)


@dataclasses.dataclass(frozen=True)
class Fading(seqjax.MatrixCell):
    """Gated linear attention, with one head."""

    hidden_size: int

    def init(self, key, input_size):
        return jax.random.normal(key, (input_size, 4 * self.hidden_size)) / input_size**0.5

    def initial_carry(self, params, batch_shape=()):
        return jnp.zeros((*batch_shape, 1, self.hidden_size, self.hidden_size), params.dtype)

    def project(self, params, x):
        return x @ params

    def matrix_form(self, params, projected):
        q, k, v, gate = jnp.split(projected[..., None, :], 4, -1)
        return seqjax.MatrixForm(q, k, v, jax.nn.log_sigmoid(gate))
