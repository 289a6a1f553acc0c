"""Random changes to a batch of features `[B, T, F]`, each row's own, as pure functions of a key.

Each draw has the rows first, so that rows of padding for the devices change no other's.
"""

import jax
import jax.numpy as jnp

from seqjax.audio.features import MEL_BANDS

_TELEPHONE_BANDS = 47  # Those below 3.5 kHz.


def spec_augment(
    key: jax.Array,
    features: jax.Array,
    lengths: jax.Array,
    *,
    frequency_masks: int = 2,
    frequency_width: int = 14,
    time_masks: float = 3.0,
    time_width: int = 10,
) -> jax.Array:
    """SpecAugment (Park et al., 2019): zeroes random ranges of bands, and of frames.

    Centre the features first. A mask's width is uniform from 0 to the given one. A row has `time_masks` for
    every 100 frames, on average.
    """
    (rows, frames, bands), keys = features.shape, jax.random.split(key, 3)

    def covered(
        key: jax.Array, size: int, real: jax.Array, counts: jax.Array, most: int, width: int
    ) -> jax.Array:
        wide, far = jnp.unstack(jax.random.uniform(key, (rows, most, 1, 2)), axis=-1)
        widths = jnp.minimum(jnp.floor(wide * (width + 1)), real[:, None, None])
        places = jnp.arange(size)[None, None] - jnp.floor(far * (real[:, None, None] - widths + 1))
        is_used = jnp.arange(most)[None, :, None] < counts[:, None, None]
        return jnp.any(is_used & (places >= 0) & (places < widths), 1)

    full, counts = (
        jnp.ones(rows),
        jnp.floor(lengths * time_masks / 100 + jax.random.uniform(keys[0], (rows,))),
    )
    across = covered(keys[1], bands, full * bands, full * frequency_masks, frequency_masks, frequency_width)
    along = covered(keys[2], frames, lengths, counts, int(frames * time_masks / 100) + 1, time_width)
    return jnp.where(across[:, None] | along[..., None], 0, features)


def low_pass(key: jax.Array, features: jax.Array, share: float, silence: float) -> jax.Array:
    """In that `share` of the rows, the bands above a random one are `silence`, as at a lower sample rate."""
    chance, height = jnp.unstack(jax.random.uniform(key, (len(features), 1, 1, 2)), axis=-1)
    kept = _TELEPHONE_BANDS + height * (MEL_BANDS - _TELEPHONE_BANDS)
    return jnp.where((chance < share) & (jnp.arange(MEL_BANDS)[None, None] >= kept), silence, features)


def warp(
    key: jax.Array,
    features: jax.Array,
    lengths: jax.Array,
    shortest: jax.Array,
    *,
    tempo: float,
    pitch: float,
) -> tuple[jax.Array, jax.Array]:
    """Tempo and vocal tract length perturbation: the features and their new lengths.

    Time is stretched by a factor within `1 ± tempo`, and the axis of the bands by one within `1 ± pitch`.
    A row keeps at least its `shortest` frames, and no more than the batch holds.
    """
    (rows, frames, bands) = features.shape
    along, across = jax.random.uniform(key, (rows, 2), minval=-1).T
    stretched = jnp.clip(jnp.round(lengths * (1 + tempo * along)), shortest, frames).astype(jnp.int32)
    places = jnp.arange(frames)[None] * ((lengths - 1) / jnp.maximum(stretched - 1, 1))[:, None]
    places = jnp.minimum(places, lengths[:, None] - 1)
    below, above = (
        jnp.take_along_axis(features, f(places).astype(int)[..., None], 1) for f in (jnp.floor, jnp.ceil)
    )
    features = below + (places % 1)[..., None] * (above - below)
    sources = jnp.minimum(jnp.arange(bands)[None] * (1 + pitch * across[:, None]), bands - 1)
    shares = jax.nn.relu(1 - jnp.abs(jnp.arange(bands)[None, :, None] - sources[:, None]))
    return features @ shares, stretched
