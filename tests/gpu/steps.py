"""Steps and shardings that the GPU kernel is both interpreted and compiled on."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from tests.kernels.random_steps import Drawn

GROUPS = [
    ("exact gelu", "softplus", "elu", "phase", "powers", "custom vjp"),
    ("softmax", "centre", "one hot", "scalar"),
    ("norm of heads", "softmax over heads", "halves", "repeat"),
    ("block-diagonal", "low rank", "on the left", "late gain"),
]


def drawn(names):
    """Its heads have 35 units. What comes before the step is for XLA."""
    lines = [
        line for index, name in enumerate(names) for line in [(name, 2 * index, 2 * index + 3), ("add", 0, 1)]
    ]
    return Drawn(70, (("permute", 0, 0), ("inverses", 0, 0), ("logsumexp", 0, 0)), tuple(lines))


@dataclasses.dataclass(frozen=True)
class Counting(seqjax.Elman):
    """Its carry has a count from -2, and a flag."""

    def initial_carry(self, params, batch_shape=()):
        h = super().initial_carry(params, batch_shape)
        return h, jnp.full(batch_shape, -2, np.int32), jnp.zeros(h.shape, bool)

    def step(self, params, carry, projected):
        h, count, was_high = carry
        h, _ = super().step(params, h * (count % 3 + count // 2)[..., None], projected)
        count = count * 2 - 1 + (5 * h[..., 0] + 0.5).astype(np.int32)
        return (jnp.where(was_high, -h, h), count, h > 0.11), (h, count)


def shardings(cell, devices):
    """A gradient, its context, and the shardings of its parameters and inputs: for each of JAX's ways."""

    def loss(params, xs):
        return (seqjax.unroll(cell, params, xs, implementation="fused")[1] ** 2).sum()

    def by_hand(names):
        def total(params, xs):
            return jax.lax.psum(loss(params, xs), names)

        return jax.shard_map(
            total, in_specs=(jax.P(), jax.P(names)), out_specs=jax.P(), axis_names=set(names)
        )

    auto, explicit = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
    for kind, function in (
        (auto, loss),
        (explicit, loss),
        (auto, by_hand(("a", "b"))),
        (auto, by_hand(("a",))),
    ):
        mesh = jax.sharding.Mesh(np.reshape(devices, (2, 2)), ("a", "b"), axis_types=(kind, kind))
        is_plain = kind == auto and function is loss
        context = contextlib.nullcontext() if is_plain else jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
        layout = tuple(jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P(("a", "b"))))
        yield jax.grad(function, (0, 1)), context, layout
