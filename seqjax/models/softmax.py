"""The softmax output layer's loss, a chunk of tokens at a time, so that no batch's logits are held whole.

A target that is negative or too large has a loss of NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.lookup import take_rows
from seqjax.cells.parts import add_bias
from seqjax.cells.precision import default_precision
from seqjax.kernels import dispatch
from seqjax.kernels.fused import softmax as fused_softmax

# A CPU is fastest with logits that stay in its cache. An accelerator needs large products and few launches.
_MAX_LOGITS_ON_A_CPU = 2**22
_MAX_LOGITS_ON_AN_ACCELERATOR = 2**27
_MIN_TOKENS_IN_A_CHUNK = 64


class Output(NamedTuple):
    table: jax.Array  # [V, D]
    bias: jax.Array  # [V]

    def logits(self, states: jax.Array) -> jax.Array:
        return add_bias(jnp.einsum("...d,vd->...v", states, self.table), self.bias)


def token_losses(output: Output, states: jax.Array, targets: jax.Array, implementation: str) -> jax.Array:
    """Each target's loss in nats, from `states` of shape `[..., D]`. It has no gradient."""
    arrays = jax.lax.stop_gradient((states.reshape(-1, states.shape[-1]), *output))
    return _cross_entropy(*arrays, targets.ravel(), None, implementation)[0].reshape(targets.shape)


def mean_loss(
    output: Output, states: jax.Array, targets: jax.Array, implementation: str, weights: Any = None
) -> jax.Array:
    """The mean of `token_losses`. `weights` are the shares of the rows, which are by default equal.

    Its first derivatives come out of the same pass over the logits.
    """
    shares = element_weights(targets.shape, weights)
    return weighted_loss(output, states, targets, shares, implementation)


def element_weights(shape: tuple[int, ...], weights: Any) -> jax.Array:
    """Each element's share of a mean in which the rows have these shares, or else equal ones."""
    if are_equal(weights):
        return jnp.full(shape, 1 / max(1, math.prod(shape)), jnp.float32)
    # Shares that are known now are rounded only once, so that rows of padding change no other's weight.
    weights = weights.astype(float) / weights.sum(dtype=float) if isinstance(weights, np.ndarray) else weights
    shares = weights.reshape(-1, *[1] * len(shape[1:])) / math.prod(shape[1:])
    return jnp.full(shape, shares, jnp.float32)


def are_equal(weights: Any) -> bool:
    return weights is None or (isinstance(weights, np.ndarray) and bool((weights == weights[0]).all()))


def weighted_loss(
    output: Output, states: jax.Array, targets: jax.Array, weights: jax.Array, implementation: str
) -> jax.Array:
    """The sum of `token_losses`, each times its weight."""
    states, weights = states.reshape(-1, states.shape[-1]), weights.astype(jnp.result_type(weights, float))
    return _weighted_loss(
        states, *output, targets.ravel(), weights.ravel(), implementation, default_precision()
    )


def smoothing_term(output: Output, states: jax.Array, targets: jax.Array) -> jax.Array:
    """What each loss gains if its target is spread evenly over all words. It needs no softmax."""
    table = take_rows(output.table, targets) - output.table.mean(0)[None, None]
    return jnp.sum(states * table, -1) + take_rows(output.bias, targets) - output.bias.mean()


def sample_words(
    key: jax.Array, output: Output, targets: jax.Array, count: int, rows: int | None = None
) -> tuple[Output, jax.Array]:
    """A layer of the targets and at least `count` other words, and the targets' places in it.

    The others are a priority sample (Duffield, Lund and Thorup, 2007) that favours low ids, which are the
    frequent words. Each one's bias is raised by its odds against being drawn, so that the softmax's
    denominator is estimated without bias. Any rows past `rows` repeat earlier ones.
    """
    words, kept = (
        len(output.table),
        math.prod(targets.shape if rows is None else (rows, *targets.shape[1:])) + count,
    )
    if kept >= words:
        return output, targets
    # Counted, because devices can add their counts up without gathering the targets.
    counts = jnp.zeros(words, jnp.int32).at[targets].add(1)
    weights = jnp.where(counts > 0, jnp.inf, (jnp.arange(words) + 10.0) ** -0.75)
    priorities, chosen = jax.lax.top_k(weights / (1 - jax.random.uniform(key, (words,))), kept + 1)
    threshold, chosen = priorities[-1], chosen[:-1]
    bias = output.bias[chosen] - jnp.log(jnp.minimum(1, weights[chosen] / threshold))
    places = jnp.zeros(words, jnp.int32).at[chosen].set(jnp.arange(kept, dtype=jnp.int32))
    return Output(output.table[chosen], bias), jnp.where(_is_outside(targets, words), -1, places[targets])


@functools.partial(jax.custom_jvp, nondiff_argnums=(5, 6))
def _weighted_loss(
    states: jax.Array,
    table: jax.Array,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    implementation: str,
    precision: str | None,
) -> jax.Array:
    return jnp.sum(weights * _cross_entropy(states, table, bias, targets, None, implementation)[0])


@_weighted_loss.defjvp
def _weighted_loss_jvp(
    implementation: str,
    precision: str | None,
    primals: tuple[jax.Array, ...],
    tangents: tuple[jax.Array, ...],
) -> tuple[jax.Array, jax.Array]:
    with jax.default_matmul_precision(precision):  # This rule may be traced after the caller has left it.
        losses, *grads = _on_each_device(primals, implementation)
    slopes = [jnp.sum(grad * tangent) for grad, tangent in zip(grads, tangents[:3], strict=True)]
    return jnp.sum(primals[-1] * losses), sum(slopes, jnp.sum(tangents[-1] * losses))


def _on_each_device(arguments: tuple[jax.Array, ...], implementation: str) -> list[jax.Array]:
    """`_cross_entropy`, whose chunks and kernel would otherwise make every device gather all the tokens."""
    axes = jax.sharding.get_abstract_mesh().auto_axes

    def own_tokens(states: Any, table: Any, bias: Any, targets: Any, weights: Any) -> list[jax.Array]:
        losses, d_states, *d_output = _cross_entropy(states, table, bias, targets, weights, implementation)
        return [losses, d_states, *(jax.lax.psum(d_output, axes) if axes else d_output)]

    if not axes:
        return own_tokens(*arguments)
    split, whole = jax.P(axes), jax.P()
    given, found = (split, whole, whole, split, split), [split, split, whole, whole]
    return jax.shard_map(own_tokens, in_specs=given, out_specs=found, check_vma=False)(*arguments)


def _cross_entropy(
    states: jax.Array,
    table: jax.Array,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array | None,
    implementation: str,
) -> list[jax.Array]:
    """Each token's loss and, given `weights`, the weighted sum's gradients to the first three arguments."""
    on_a_cpu: Callable[..., list[jax.Array]] = functools.partial(_in_chunks, _MAX_LOGITS_ON_A_CPU)
    if dispatch.fuses_softmax(states, table, bias, implementation):
        on_a_cpu = fused_softmax.cross_entropy
    outside = _is_outside(targets, len(table))
    weights = None if weights is None else jnp.where(outside, jnp.nan, weights)
    losses, *grads = jax.lax.platform_dependent(
        *(states, table, bias, jnp.where(outside, 0, targets), weights),
        cpu=on_a_cpu,
        default=functools.partial(_in_chunks, _MAX_LOGITS_ON_AN_ACCELERATOR),
    )
    return [jnp.where(outside, jnp.nan, losses), *grads]


def _is_outside(targets: jax.Array, words: int) -> jax.Array:
    targets = targets.astype(jnp.int32)  # A narrower type may not hold `words`.
    return (targets < 0) | (targets >= words)


def _in_chunks(
    max_logits: int,
    states: jax.Array,
    table: jax.Array,
    bias: jax.Array,
    targets: jax.Array,
    weights: jax.Array | None,
) -> list[jax.Array]:
    count = len(states)
    chunks = -(-count // max(_MIN_TOKENS_IN_A_CHUNK, max_logits // len(table)))

    def split(x: jax.Array) -> jax.Array:
        padding = [(0, -count % chunks)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(chunks, -1, *x.shape[1:])

    def join(x: jax.Array) -> jax.Array:
        return x.reshape(-1, *x.shape[2:])[:count]

    def chunk(
        sums: list[jax.Array], inputs: tuple[jax.Array, ...]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        states, targets, weights = inputs
        logits = Output(table, bias).logits(states)
        logits -= logits.max(1, keepdims=True)
        normalizers = jnp.log(jnp.exp(logits).sum(1, keepdims=True))
        losses = (normalizers - jnp.take_along_axis(logits, targets[:, None], 1))[:, 0]
        if weights is None:
            return sums, [losses]
        d_logits = weights[:, None] * (jnp.exp(logits - normalizers) - jax.nn.one_hot(targets, len(table)))
        return [sums[0] + d_logits.T @ states, sums[1] + d_logits.sum(0)], [losses, d_logits @ table]

    zeros = [] if weights is None else [jnp.zeros_like(table), jnp.zeros_like(bias)]
    sums, rows = jax.lax.scan(chunk, zeros, jax.tree.map(split, (states, targets, weights)))
    return [*map(join, rows), *sums]
