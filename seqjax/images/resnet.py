"""A pretrained ResNet in timm's layout, for features."""

import functools
import itertools
import json
import re
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.data import hub
from seqjax.errors import UsageError

# Other variants have the same names for their weights, and compute something else.
_ARCHITECTURES = re.compile(r"(wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d")
_BATCH_NORM_EPSILON = 1e-5

_Weights = Mapping[str, jax.Array]


class ResNet:
    """The layers below the pooling (He et al., 2016), with batch normalisation folded into the kernels."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = dict(arrays)

    @classmethod
    def from_hub(cls, model: str) -> Self:
        """From a name on the Hugging Face hub, or a folder with config.json and model.safetensors."""
        import safetensors.numpy

        try:
            config = json.loads(hub.require(model, "config.json").read_bytes())
            if not _ARCHITECTURES.fullmatch(name := str(config.get("architecture", "not in timm's layout"))):
                raise UsageError(
                    f"--hub_model={model} is {name}; expected a plain ResNet, ResNeXt or Wide ResNet of "
                    "timm, such as timm/resnet18.a1_in1k"
                )
            stored = safetensors.numpy.load_file(hub.require(model, hub.WEIGHTS))
            arrays = {key: np.array(config["pretrained_cfg"][key], np.float32) for key in ("mean", "std")}
            for key in (key for key, array in stored.items() if array.ndim == 4):
                arrays |= _folded(stored, key.removesuffix(".weight"))
            jax.eval_shape(_features, arrays, jax.ShapeDtypeStruct((1, 32, 32, 3), np.uint8))
        except UsageError:
            raise
        except (KeyError, ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"--hub_model={model} is not a whole ResNet of timm: {cause}") from error
        return cls(arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        import safetensors.numpy

        return cls(safetensors.numpy.load(content))

    def to_bytes(self) -> bytes:
        import safetensors.numpy

        return safetensors.numpy.save(self._arrays)

    def __call__(self, pixels: ArrayLike) -> jax.Array:
        """From bytes of RGB `[B, H, W, 3]` to features `[B, H / 32, W / 32, C]`."""
        return _features(self._weights, pixels)

    @functools.cached_property
    def _weights(self) -> _Weights:
        with jax.ensure_compile_time_eval():
            return jax.device_put(self._arrays)


def _folded(stored: Mapping[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
    gain, bias, mean, variance = (
        stored[f"{norm}.{part}"].astype(float) for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain /= np.sqrt(variance + _BATCH_NORM_EPSILON)
    kernel = stored[f"{name}.weight"].astype(float).transpose(2, 3, 1, 0) * gain
    return {
        name: np.ascontiguousarray(kernel, np.float32),
        f"{name}.bias": (bias - mean * gain).astype(np.float32),
    }


@jax.jit
def _features(weights: _Weights, pixels: jax.Array) -> jax.Array:
    def convolve(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel = weights[name]
        y = jax.lax.conv_general_dilated(
            x,
            kernel,
            (stride, stride),
            [(len(kernel) // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1] // kernel.shape[2],
            precision="highest",  # Cached features must not depend on the run that made them.
        )
        return y + weights[f"{name}.bias"][None, None, None]

    x = (pixels / 255 - weights["mean"][None, None, None]) / weights["std"][None, None, None]
    x = jax.nn.relu(convolve("conv1", x, 2))
    x = jax.lax.reduce_window(
        x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    for stage in range(1, 5):
        for index in itertools.count():
            if index and f"layer{stage}.{index}.conv1" not in weights:
                break
            block, stride = f"layer{stage}.{index}", 2 if stage > 1 and not index else 1
            # A bottleneck has three convolutions, and its stride in the second.
            y, strides = x, (1, stride, 1) if f"{block}.conv3" in weights else (stride, 1)
            for number, each in enumerate(strides, 1):
                y = convolve(f"{block}.conv{number}", jax.nn.relu(y), each)
            if (shortcut := f"{block}.downsample.0") in weights:
                x = convolve(shortcut, x, stride)
            x = jax.nn.relu(x + y)
    return x
