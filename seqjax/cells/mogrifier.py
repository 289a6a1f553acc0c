"""The Mogrifier LSTM. It needs nothing of seqjax but `Cell`, so it may be copied as a start."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import Cell


class Params(NamedTuple):
    """Gates in the order i, f, g, o."""

    w_input: jax.Array  # [D, 4H]
    w_hidden: jax.Array  # [H, 4H]
    bias: jax.Array  # [4H]
    # For each round, the factors of Q [H, D] or of R [D, H], in turn.
    rounds: tuple[tuple[jax.Array, ...], ...]


class Carry(NamedTuple):
    h: jax.Array  # [..., H]
    c: jax.Array  # [..., H]


@dataclasses.dataclass(frozen=True)
class MogrifierLSTM(Cell):
    """The LSTM of Melis, Kočiský and Blunsom (2020). Before each step, x and h₋₁ gate each other in turn:

        x ← 2 σ(Q h₋₁) ⊙ x        in rounds 1, 3, ...
        h₋₁ ← 2 σ(R x) ⊙ h₋₁      in rounds 2, 4, ...

    Each round has its own matrix, which is a product of two of that `rank` unless `rank` is 0.
    """

    hidden_size: int
    rounds: int = 5
    rank: int = 0

    def __post_init__(self) -> None:
        if min(self.rounds, self.rank) < 0:
            raise ValueError(f"rounds is {self.rounds} and rank is {self.rank}; expected at least 0")

    def init(self, key: jax.Array, input_size: int) -> Params:
        size, keys = self.hidden_size, iter(jax.random.split(key, 2 + 2 * self.rounds))

        def draw(rows: int, columns: int) -> jax.Array:
            return jax.nn.initializers.glorot_uniform()(next(keys), (rows, columns), jnp.float32)

        def factors(rows: int, columns: int) -> tuple[jax.Array, ...]:
            return (draw(rows, self.rank), draw(self.rank, columns)) if self.rank else (draw(rows, columns),)

        shapes = (size, input_size), (input_size, size)
        return Params(
            w_input=draw(input_size, 4 * size),
            w_hidden=draw(size, 4 * size),
            bias=jnp.repeat(jnp.array([0, 1, 0, 0], jnp.float32), size),
            rounds=tuple(factors(*shapes[index % 2]) for index in range(self.rounds)),
        )

    def initial_carry(self, params: Params, batch_shape: tuple[int, ...] = ()) -> Carry:
        return Carry(*(jnp.zeros((*batch_shape, self.hidden_size), params.bias.dtype) for _ in range(2)))

    def project(self, params: Params, x: jax.Array) -> jax.Array:
        # Even the input's product has to wait for the carry.
        return x

    def step(self, params: Params, carry: Carry, projected: jax.Array) -> tuple[Carry, jax.Array]:
        i, f, g, o = self._preactivations(params, carry, projected)
        c = jax.nn.sigmoid(f) * carry.c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return Carry(h, c), h

    def gates(self, params: Params, carry: Carry, projected: jax.Array) -> dict[str, jax.Array]:
        i, f, _, o = map(jax.nn.sigmoid, self._preactivations(params, carry, projected))
        return {"input": i, "forget": f, "output": o}

    def _preactivations(self, params: Params, carry: Carry, projected: jax.Array) -> list[jax.Array]:
        x, h = projected, carry.h
        for index, factors in enumerate(params.rounds):
            preactivations = x if index % 2 else h
            for factor in factors:
                preactivations = preactivations @ factor
            gate = 2 * jax.nn.sigmoid(preactivations)
            x, h = (x, gate * h) if index % 2 else (gate * x, h)
        preactivations = x @ params.w_input + h @ params.w_hidden
        return jnp.split(preactivations + jnp.broadcast_to(params.bias, preactivations.shape), 4, axis=-1)
