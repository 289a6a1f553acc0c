"""Under "auto", memory does not grow as the number of steps times a matrix state."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import seqjax
from tests.marks import slow_but


@dataclasses.dataclass(frozen=True)
class FastWeights(seqjax.Cell):
    """A user's cell, which declares nothing about its matrix. If it `sorts`, it stays on the scan."""

    hidden_size: int
    sorts: bool = False

    def init(self, key, input_size):
        return jnp.ones((input_size, self.hidden_size))

    def initial_carry(self, params, batch_shape=()):
        return jnp.zeros((*batch_shape, self.hidden_size, self.hidden_size))

    def project(self, params, x):
        return x @ params

    def step(self, params, carry, projected):
        state = jnp.tanh(carry + projected[..., None] * projected[..., None, :])
        return state, jnp.sort(state.sum(-1)) if self.sorts else state.sum(-1)


LAYERS = {
    "mamba": (seqjax.Mamba(256), 16 * 512),
    "gated-deltanet": (seqjax.GatedDeltaNet(256), 4 * 64 * 64),
    "mlstm": (seqjax.MLSTM(256), 8 * 64 * 64),
    "own": (FastWeights(96), 96 * 96),
    "own-on-the-scan": (FastWeights(96, sorts=True), 96 * 96),
}


@pytest.mark.parametrize("name", slow_but(list(LAYERS)))
def test_a_gradient_needs_a_fraction_of_all_steps_states(name):
    (layer, state), batch, steps = LAYERS[name], 8, 4096
    params = jax.eval_shape(lambda: layer.init(jax.random.key(0), 256))
    xs = jax.ShapeDtypeStruct((batch, steps, 256), jnp.float32)
    gradient = jax.grad(lambda params, xs: jnp.sum(seqjax.unroll(layer, params, xs)[1] ** 2))
    temporary = jax.jit(gradient).lower(params, xs).compile().memory_analysis().temp_size_in_bytes
    assert temporary < batch * steps * state * 4 / 3
