"""A cell as a user would write it, with parameters in a dict and a learned first state."""

import dataclasses

import jax
import jax.numpy as jnp

import seqjax


@dataclasses.dataclass(frozen=True)
class Leaky(seqjax.Cell):
    hidden_size: int
    leak: float = 0.5

    def init(self, key, input_size):
        size, (u, w) = self.hidden_size, jax.random.split(key)
        weights = {"u": jax.random.normal(u, (input_size, size)), "w": jax.random.normal(w, (size, size))}
        return jax.tree.map(lambda x: x / len(x) ** 0.5, weights) | {"start": jnp.zeros(size)}

    def initial_carry(self, params, batch_shape=()):
        return jnp.broadcast_to(params["start"], (*batch_shape, self.hidden_size))

    def project(self, params, x):
        return x @ params["u"]

    def step(self, params, carry, projected):
        h = carry + self.leak * (jnp.tanh(projected + carry @ params["w"]) - carry)
        return h, h


@dataclasses.dataclass(frozen=True)
class Rotating(seqjax.Cell):
    """An Elman cell with complex weights and a complex carry."""

    hidden_size: int

    @property
    def output_size(self):
        return 2 * self.hidden_size

    def init(self, key, input_size):
        size, (u, w) = self.hidden_size, jax.random.split(key)
        return {
            "u": jax.random.normal(u, (input_size, size), jnp.complex64) / input_size**0.5,
            "w_hidden": jax.random.normal(w, (size, size), jnp.complex64) / size**0.5,
        }

    def initial_carry(self, params, batch_shape=()):
        return jnp.zeros((*batch_shape, self.hidden_size), params["u"].dtype)

    def project(self, params, x):
        return x @ params["u"]

    def step(self, params, carry, projected):
        z = projected + carry @ params["w_hidden"]
        h = z / jnp.sqrt(1 + (z * z.conj()).real)
        return h, jnp.concatenate([h.real, h.imag], -1)


@dataclasses.dataclass(frozen=True)
class Timed(seqjax.Cell):
    """A linear cell that decays by the time since the last step. It takes a dict, and gives one."""

    hidden_size: int

    @property
    def output_size(self):
        return {"x": self.hidden_size, "dt": 1}

    def init(self, key, input_size):
        size, (u, v) = self.hidden_size, jax.random.split(key)
        return {
            "u": jax.random.normal(u, (input_size["x"], size)),
            "v": jax.random.normal(v, (input_size["dt"], size)),
        }

    def initial_carry(self, params, batch_shape=()):
        return jnp.zeros((*batch_shape, self.hidden_size))

    def project(self, params, x):
        return jnp.exp(-((x["dt"] @ params["v"]) ** 2)), x["x"] @ params["u"]

    def linear_form(self, params, projected):
        return projected

    def step(self, params, carry, projected):
        h = projected[0] * carry + projected[1]
        return h, {"x": jnp.tanh(h), "dt": projected[0].mean(-1, keepdims=True)}


@dataclasses.dataclass(frozen=True)
class Scored(Leaky):
    """Its output is a pair, of which one has no feature axis."""

    def step(self, params, carry, projected):
        h, _ = super().step(params, carry, projected)
        return h, (h, h.sum(-1))


@dataclasses.dataclass(frozen=True)
class Sorting(seqjax.MinGRU):
    """Sorting its units keeps it off the fused kernel."""

    def step(self, params, carry, projected):
        h, _ = super().step(params, carry, projected)
        return h, jnp.sort(h)
