"""A recurrent network that continues series."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.cells.base import Carry
from seqjax.cells.serialising import register_tuples
from seqjax.interop.linen import Recurrent
from seqjax.layers import Stack
from seqjax.models.base import Network

_MAX_CATEGORY_FEATURES = 8
# In the training split's standard deviations.
_MIN_SCALE = 0.03
_PLAIN_WINDOW = 24


class Inputs(NamedTuple):
    """Standardised history, as `[B, T, columns]`."""

    targets: Any  # NaN where missing
    covariates: Any  # likewise
    categories: Any  # 0 where missing or unknown
    # Those that are known in advance, which go on over the horizon: [B, T + horizon, columns].
    future_covariates: Any
    future_categories: Any


register_tuples(__name__)


def features(numbers: jax.Array, codes: jax.Array, tables: Sequence[jax.Array]) -> jax.Array:
    """Each step's covariates, whether they are missing, and its categories' embeddings."""
    parts = [jnp.nan_to_num(numbers), jnp.isnan(numbers).astype(numbers.dtype)]
    for index, table in enumerate(tables):
        code = codes[..., index]
        parts.append(jnp.where(code[..., None] > 0, jnp.take(table, code - 1, axis=0), 0))
    return jnp.concatenate(parts, -1)


def window_statistics(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and standard deviation of each series in `[B, T, C]`, as `[B, 1, C]`; else 0 and 1."""
    seen = ~jnp.isnan(values)
    count = seen.sum(1, keepdims=True)
    mean = jnp.sum(values, 1, keepdims=True, where=seen) / jnp.maximum(count, 1)
    variance = jnp.sum((values - mean) ** 2, 1, keepdims=True, where=seen) / jnp.maximum(count, 1)
    return mean, jnp.where(count > 1, jnp.sqrt(variance + _MIN_SCALE**2), 1)


def forward_fill(values: jax.Array, first: ArrayLike = 0.0) -> jax.Array:
    """`[B, T, C]`, with each missing value replaced by the last before it, or failing that by `first`."""
    steps = jnp.where(jnp.isnan(values), 0, jnp.arange(values.shape[1])[None, :, None])
    latest = jnp.take_along_axis(values, jax.lax.cummax(steps, 1), 1)
    return jnp.where(jnp.isnan(latest), first, latest)


def linear_gain(lookback: int) -> float:
    """Adam moves every weight by about the rate, so without this a longer window's map would move further."""
    return min(1, _PLAIN_WINDOW / lookback)


class Forecaster(Network):
    """Channel-independent: each target is read by itself, a patch at a time, with shared weights.

    That follows SegRNN (Lin et al., 2023). Covariates join every target's patches. The network's output is
    added to a linear map of the window.

    The linear effects of future covariates are taken from the window, and added to the forecast. A small
    decoder adds what depends on the series, at each step of the horizon, as in TiDE (Das et al., 2023).
    """

    stack: Stack
    horizon: int
    patch_length: int
    embedding_size: int
    normalization: str = "last"
    rescale: bool = False
    stepwise: bool = False
    linear_path: bool = True
    mix_targets: bool = False
    category_counts: tuple[int, ...] = ()
    future_category_counts: tuple[int, ...] = ()
    dropout: float = 0.0
    implementation: str = "auto"

    @nn.compact
    def __call__(self, inputs: Inputs, deterministic: bool = True) -> jax.Array:
        """`[B, horizon, targets]`"""
        _, lookback, count = inputs.targets.shape
        tables = self._tables("future_category", self.future_category_counts)
        known, targets = features(inputs.future_covariates, inputs.future_categories, tables), inputs.targets
        if known.shape[-1]:
            effects = nn.Dense(count, use_bias=False, kernel_init=nn.initializers.zeros, name="effects")(
                known
            )
            targets -= effects[:, :lookback]
        values, shift, scale = self.normalised(targets)
        # From here on, each target is a row of its own: [B, C, T].
        values, missing = values.swapaxes(1, 2), jnp.isnan(inputs.targets).swapaxes(1, 2)

        size, width = self.embedding_size, self.patch_length if self.stepwise else self.horizon
        embedding = self.param("embedding", nn.initializers.lecun_normal(), (self.patch_length, size))
        identities = self.param("identities", nn.initializers.normal(0.1), (values.shape[1], size))[None]
        head = self.param("head", nn.initializers.normal(0.01), (self.stack.output_size, width))
        head_bias = self.param("head_bias", nn.initializers.zeros, (width,))[None, None]

        gaps = nn.Dense(size, use_bias=False, kernel_init=nn.initializers.zeros, name="gaps")
        xs = self._patches(values[..., None]) @ embedding + identities[:, :, None]
        xs += gaps(self._patches(missing[..., None].astype(xs.dtype)))
        xs = nn.relu(xs + self._context(inputs, (targets - shift) / scale, known[:, :lookback]))
        recurrent = Recurrent(self.stack, name="recurrent")
        carry, ys = recurrent(xs, deterministic=deterministic, implementation=self.implementation)
        kept = nn.Dropout(self.dropout, deterministic=deterministic)(jnp.ones_like(ys[..., -1, :]))
        outputs = (kept * ys[..., -1, :]) @ head + head_bias

        if self.stepwise:
            weights: Any = recurrent.get_variable("params", "weights")
            # The cells' noise goes on over the horizon, and the dropout between them does not.
            stack, steps = Stack(self.stack.layers, residual=self.stack.residual), (self.horizon - 1) // width
            is_noisy = stack.is_stochastic and not deterministic
            keys = jax.random.split(self.make_rng("dropout"), steps) if is_noisy else None

            def advance(
                state: tuple[Carry, jax.Array], key: Any
            ) -> tuple[tuple[Carry, jax.Array], jax.Array]:
                carry, y = stack(weights, state[0], nn.relu(state[1] @ embedding + identities), key=key)
                patch = (kept * y) @ head + head_bias
                return (carry, patch), patch

            _, later = jax.lax.scan(advance, (carry, outputs), keys, length=steps)
            patches = jnp.moveaxis(jnp.concatenate([outputs[None], later]), 0, 2)
            outputs = patches.reshape(*values.shape[:2], -1)[..., : self.horizon]
        if self.linear_path:
            linear = nn.Dense(self.horizon, kernel_init=nn.initializers.zeros, name="linear")
            outputs += linear(values) * linear_gain(values.shape[-1])
        if known.shape[-1]:
            outputs += self._decoded(kept * ys[..., -1, :], known[:, lookback:])
            shift += effects[:, lookback:]
        return outputs.swapaxes(1, 2) * scale + shift

    @nn.nowrap
    def normalised(self, targets: jax.Array) -> tuple[jax.Array, jax.Array | float, jax.Array | float]:
        """Instance normalisation: the forward-filled windows, and the shift and scale that were removed."""
        mean, std = window_statistics(targets)
        known = forward_fill(targets, mean)
        shifts: dict[str, jax.Array | float] = {"none": 0.0, "last": known[:, -1:], "mean": mean}
        shift = shifts[self.normalization]
        scale = std if self.rescale else 1.0
        return (known - shift) / scale, shift, scale

    def _patches(self, steps: jax.Array) -> jax.Array:
        """From `[..., T, F]` to `[..., patches, patch_length * F]`. The last patch ends on the last step."""
        padding = [(0, 0)] * (steps.ndim - 2) + [(-steps.shape[-2] % self.patch_length, 0), (0, 0)]
        return jnp.pad(steps, padding).reshape(*steps.shape[:-2], -1, self.patch_length * steps.shape[-1])

    def _tables(self, name: str, counts: Sequence[int]) -> list[jax.Array]:
        shapes = [(count, min(count, _MAX_CATEGORY_FEATURES)) for count in counts]
        return [
            self.param(f"{name}_{i}", nn.initializers.normal(1.0), shape) for i, shape in enumerate(shapes)
        ]

    def _decoded(self, state: jax.Array, ahead: jax.Array) -> jax.Array:
        """From the state `[B, C, H]` and the features `[B, horizon, F]` to `[B, C, horizon]`."""
        hidden = nn.Dense(self.embedding_size, name="decoder_state")(state)[:, :, None]
        hidden += nn.Dense(self.embedding_size, use_bias=False, name="decoder_steps")(ahead)[:, None]
        return nn.relu(hidden) @ self.param(
            "decoder_head", nn.initializers.normal(0.01), (self.embedding_size,)
        )

    def _context(self, inputs: Inputs, targets: jax.Array, known: jax.Array) -> jax.Array | float:
        """What the other columns add to each patch's embedding."""
        numbers = jnp.concatenate([inputs.covariates, targets], -1) if self.mix_targets else inputs.covariates
        past = features(numbers, inputs.categories, self._tables("category", self.category_counts))
        if not (steps := jnp.concatenate([past, known], -1)).shape[-1]:
            return 0.0
        return nn.Dense(self.embedding_size, use_bias=False, name="context")(self._patches(steps))[:, None]
