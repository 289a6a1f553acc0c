"""The Kalman filter."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell


class KalmanParams(NamedTuple):
    transition: jax.Array  # A, [H, H]
    observation: jax.Array  # C, [D, H]
    state_noise: jax.Array  # the covariance of w, [H, H]
    observation_noise: jax.Array  # the variances of v, [D]
    initial_covariance: jax.Array  # of the first state, whose mean is 0


class KalmanCarry(NamedTuple):
    """What is known of the next state, and how likely the inputs so far were."""

    mean: jax.Array  # [..., H]
    covariance: jax.Array  # [..., H, H]
    log_likelihood: jax.Array  # [...]


@dataclasses.dataclass(frozen=True)
class KalmanFilter(Cell):
    """Filters a linear Gaussian state-space model. The output is the mean of the next state.

        h = A h₋₁ + w
        x = C h + v

    An input of NaN is not observed.
    """

    hidden_size: int

    def init(self, key: jax.Array, input_size: int) -> KalmanParams:
        eye = jnp.eye(self.hidden_size, dtype=jnp.float32)
        observation = jax.random.normal(key, (input_size, self.hidden_size), jnp.float32)
        return KalmanParams(0.9 * eye, observation, 0.1 * eye, jnp.ones(input_size, jnp.float32), eye)

    def initial_carry(self, params: KalmanParams, batch_shape: tuple[int, ...] = ()) -> KalmanCarry:
        size, dtype = self.hidden_size, jnp.result_type(params.transition)
        covariance = jnp.broadcast_to(params.initial_covariance, (*batch_shape, size, size))
        return KalmanCarry(jnp.zeros((*batch_shape, size), dtype), covariance, jnp.zeros(batch_shape, dtype))

    def project(self, params: KalmanParams, x: jax.Array) -> jax.Array:
        return x

    # Rounding could leave a covariance that is not positive definite.
    @jax.default_matmul_precision("highest")
    def step(
        self, params: KalmanParams, carry: KalmanCarry, projected: jax.Array
    ) -> tuple[KalmanCarry, jax.Array]:
        # The noises in v are independent, so the inputs are observed one by one, and no matrix is inverted.
        for index, (row, noise) in enumerate(zip(params.observation, params.observation_noise, strict=True)):
            carry = _observe(carry, projected[..., index], row, noise)
        a = params.transition
        mean, covariance = carry.mean @ a.T, jnp.einsum("ij,...jk,lk->...il", a, carry.covariance, a)
        covariance = (covariance + covariance.mT) / 2 + jnp.broadcast_to(params.state_noise, covariance.shape)
        return KalmanCarry(mean, covariance, carry.log_likelihood), mean


def _observe(belief: KalmanCarry, x: jax.Array, row: jax.Array, noise: jax.Array) -> KalmanCarry:
    seen, expected, cross_covariance = ~jnp.isnan(x), belief.mean @ row, belief.covariance @ row
    innovation_variance, innovation = cross_covariance @ row + noise, jnp.where(seen, x, expected) - expected
    gain = jnp.where(seen, 1 / innovation_variance, 0)[..., None] * cross_covariance
    log_density = -(jnp.log(2 * jnp.pi * innovation_variance) + innovation**2 / innovation_variance) / 2
    return KalmanCarry(
        belief.mean + gain * innovation[..., None],
        belief.covariance - gain[..., :, None] * cross_covariance[..., None, :],
        belief.log_likelihood + jnp.where(seen, log_density, 0),
    )
