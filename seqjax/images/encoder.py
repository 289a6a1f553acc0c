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
_CHANNELS = (32, 96)
_MAX_GRID = 4
_SHIFT = 1 / 16  # of the side, at most
# A convolution's weights are this much smaller than they act, which multiplies their learning rate by it.
_GAIN = 3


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
        (),
        "The channels of the strided convolutions that are trained from scratch. There is one at an "
        "--image_size of 16, two up to 64, and one more for each doubling. A longer list loses its first "
        "entries, and a shorter one repeats its last. Default: 32,96.",
        at_least=1,
        at_most=4096,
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
        sized = dataclasses.replace(self, image_channels=self.image_channels or _CHANNELS)
        return sized.or_else(image_size=64, augmentation="shift")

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
        # The key holds the weights, and a check would compile the network at each start.
        return rows.read_files(column, read, key, _recheck=not resnet).stacked()


class RegionEncoder(nn.Module):
    """Gives `[B, rows, columns, size]`, from bytes of RGB `[B, H, W, 3]` or from features `[B, h, w, C]`.

    A region is the sum of its features and an embedding of its place.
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
        return nn.LayerNorm()(nn.Dense(self.size)(x) + places[None])

    def _convolutions(self, x: jax.Array) -> jax.Array:
        """Strided ones until the picture is small, then a residual one, and max pooling."""

        def layer(patches: jax.Array, channels: int) -> jax.Array:
            start = nn.initializers.variance_scaling(2 / _GAIN**2, "fan_in", "truncated_normal")
            return nn.relu(_GAIN * nn.Dense(channels, kernel_init=start)(patches))

        halvings = math.ceil(math.log2(x.shape[1] / (2 * _MAX_GRID)))
        count = halvings - (is_pooled := halvings > 2)
        first, *later = *self.channels[-count:], *self.channels[-1:] * (count - len(self.channels))
        x = layer(_patches(x, 2) @ _whitening(), first)
        if is_pooled:  # A mean of rectified edges describes texture, and costs far less than a convolution.
            x = nn.avg_pool(x, (2, 2), (2, 2), "SAME")
        for channels in later:
            x = layer(_patches(x, 2), channels)
        return nn.max_pool(x + layer(_patches(x, 1), self.channels[-1]), (2, 2), (2, 2), "SAME")


def _whitening() -> np.ndarray:
    """A patch's DCT along its rows, columns and colours, scaled so that brightness does not swamp detail."""
    dct = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
    scales = np.array([[0.25, 2, 2], *[[4, 8, 8]] * 8]) * 0.7  # by spatial frequency, then grey or colour
    return (np.kron(np.kron(dct, dct), dct).T * scales.ravel()).astype(np.float32)


def _patches(x: jax.Array, stride: int) -> jax.Array:
    """Each 3 by 3 patch (im2col). XLA trains a convolution faster on several cores as this and one GEMM."""
    side = -(-x.shape[1] // stride)
    margin = (1, (side + 2 // stride) * stride - x.shape[1] - 1)
    # The gradient of a strided slice is slow, so the stride gets an axis of its own.
    padded = jnp.pad(x, [(0, 0), margin, margin, (0, 0)]).reshape(
        x.shape[0], *(side + 2 // stride, stride) * 2, -1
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
