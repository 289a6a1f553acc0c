"""From a picture to a grid of regions, by a small convolutional network or from a ResNet's features."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from seqjax.data import hub
from seqjax.data.batching import LazyRows
from seqjax.errors import UsageError
from seqjax.images.files import read_picture
from seqjax.images.resnet import ResNet
from seqjax.settings import Section, Settings, setting

if TYPE_CHECKING:
    from seqjax.tasks.table import Rows

_RESNET_FILE = "resnet.safetensors"
# Raise it when the same file would give other arrays.
_CACHE_VERSION = 1
_CHANNELS = (16, 32, 64)
_MAX_GRID = 4
_SHIFT = 1 / 16  # of the side, at most


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageConfig(Settings):
    """The flags of a task that reads pictures, and what follows from them."""

    hub_model: str | None = setting(
        None,
        "A pretrained ResNet of timm that encodes the pictures, and is not trained: a name on the Hugging "
        "Face hub, such as timm/resnet18.a1_in1k, or a folder. Default: a small network, trained from "
        "scratch.",
        section=Section.PICTURES,
    )
    image_size: int | None = setting(
        None,
        "The side of the square that pictures are scaled to. Default: 64, or 224 with --hub_model.",
        at_least=16,
        at_most=1024,
    )
    image_channels: tuple[int, ...] = setting(
        _CHANNELS,
        "The channels of the strided convolutions that are trained from scratch. A large --image_size "
        "repeats the last, and a small one leaves out the first.",
        at_least=1,
        at_most=4096,
        required=True,
    )
    augmentation: str | None = setting(
        None,
        "Random changes to training pictures. shift moves them by up to a sixteenth, flip also mirrors them, "
        "and rotate also turns them by right angles. Default: shift, or none with --hub_model.",
        choices=("none", "shift", "flip", "rotate"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "hub_model", hub.located(self.hub_model))
        if self.hub_model and self.augmentation not in (None, "none"):
            raise UsageError(
                f"--augmentation={self.augmentation} needs pixels, and --hub_model caches features"
            )

    def with_image_defaults(self) -> Self:
        if self.hub_model:
            return self.or_else(image_size=224, augmentation="none")
        return self.or_else(image_size=64, augmentation="shift")

    def image_assets(self) -> dict[str, bytes]:
        """What a run stores, so that it needs the hub only once."""
        return {_RESNET_FILE: ResNet.from_hub(self.hub_model).to_bytes()} if self.hub_model else {}

    def encode_images(self, rows: "Rows", column: str, assets: Mapping[str, bytes]) -> LazyRows:
        """Each row's pixels, or its ResNet features, for a `RegionEncoder`."""
        size, stored = self.image_size or 64, assets.get(_RESNET_FILE)
        resnet = ResNet.from_bytes(stored) if stored else None

        def read(path: Path) -> np.ndarray:
            pixels = read_picture(path, size)
            return np.asarray(resnet(pixels[None]))[0].astype(np.float16) if resnet else pixels

        key = _CACHE_VERSION, size, stored and hashlib.sha256(stored).hexdigest()
        return rows.read_files(column, read, key).stacked()


class RegionEncoder(nn.Module):
    """Gives `[B, rows, columns, size]`, from bytes of RGB `[B, H, W, 3]` or from features `[B, h, w, C]`.

    A region is the sum of its own features, their maximum over the picture, and an embedding of its place.
    Unless `deterministic`, `augmentation` draws on the "dropout" stream.
    """

    size: int
    augmentation: str | None = None
    channels: tuple[int, ...] = _CHANNELS

    @nn.compact
    def __call__(self, images: jax.Array, deterministic: bool = True) -> jax.Array:
        if images.dtype == np.uint8:
            if not deterministic and self.augmentation not in (None, "none"):
                images = _augmented(self.make_rng("dropout"), images, self.augmentation)
            x = self._convolutions(jnp.asarray(images, jnp.float32) / 64 - 2)
        else:
            x = nn.LayerNorm()(jnp.asarray(images, jnp.float32))
        places = self.param("places", nn.initializers.normal(0.1), (*x.shape[1:3], self.size))
        # Gradients reach a small object through the maximum long before attention has found it.
        # That of `max` is 0 / 0 where XLA computes x again with other rounding, so the places are looked up.
        flat = x.reshape(len(x), 1, -1, x.shape[-1])
        context = nn.Dense(self.size, use_bias=False)(
            jnp.take_along_axis(flat, flat.argmax(2, keepdims=True), 2)
        )
        return nn.LayerNorm()(nn.Dense(self.size)(x) + context + places[None])

    def _convolutions(self, x: jax.Array) -> jax.Array:
        """Strided ones until the picture is small, then a residual one, and max pooling."""

        def layer(x: jax.Array, channels: int, stride: int) -> jax.Array:
            return nn.relu(nn.Dense(channels, kernel_init=nn.initializers.he_normal())(_patches(x, stride)))

        halvings = math.ceil(math.log2(x.shape[1] / (2 * _MAX_GRID)))
        for channels in (*self.channels[-halvings:], *self.channels[-1:] * (halvings - len(self.channels))):
            x = layer(x, channels, 2)
        return nn.max_pool(x + layer(x, self.channels[-1], 1), (2, 2), (2, 2), "SAME")


def _patches(x: jax.Array, stride: int) -> jax.Array:
    """Each 3 by 3 patch (im2col). XLA trains a convolution faster on several cores as this and one GEMM."""
    side = -(-x.shape[1] // stride)
    margin = (1, (side + 2 // stride) * stride - x.shape[1] - 1)
    # The gradient of a strided slice is slow, so the stride gets an axis of its own.
    padded = jnp.pad(x, [(0, 0), margin, margin, (0, 0)]).reshape(
        len(x), *(side + 2 // stride, stride) * 2, -1
    )
    places = [divmod(offset, stride) for offset in range(3)]
    shifted = [padded[:, i : i + side, di, j : j + side, dj] for i, di in places for j, dj in places]
    return jnp.concatenate(shifted, -1)


def _augmented(key: jax.Array, images: jax.Array, kind: str | None) -> jax.Array:
    rows, side = images.shape[:2]
    most, (shift_key, turn_key) = round(side * _SHIFT), jax.random.split(key)
    # With the rows first, rows of padding for the devices change no other's draws.
    shifts = jax.random.randint(shift_key, (rows, 2, 1), -most, most + 1).swapaxes(0, 1)
    down, right = jnp.clip(jnp.arange(side)[None, None] + shifts, 0, side - 1)
    mirrored, upturned, transposed = jax.random.bernoulli(turn_key, shape=(rows, 3, 1)).swapaxes(0, 1)
    right = right if kind == "shift" else jnp.where(mirrored, right[:, ::-1], right)
    if kind == "rotate":
        down = jnp.where(upturned, down[:, ::-1], down)
        images = jnp.where(transposed[..., None, None], images.swapaxes(1, 2), images)
    return jax.vmap(lambda image, down, right: image[down[:, None], right[None]])(images, down, right)
