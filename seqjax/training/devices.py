"""Choosing where, and how precisely, a command computes."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from seqjax import __version__
from seqjax.errors import UsageError
from seqjax.kernels.tuning import usable_cores
from seqjax.settings import Section, Settings, setting

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")
_DETERMINISTIC = "xla_gpu_deterministic_ops"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceConfig(Settings):
    platform: str | None = setting(
        None,
        "The kind of device to run on. Default: an accelerator if JAX finds one.",
        choices=("cpu", "gpu", "tpu"),
        defines_result=False,
        section=Section.DEVICES,
    )
    matmul_precision: str = setting(
        "default",
        "Precision of float32 matmuls on accelerators: highest is full float32; the others may use TF32 or "
        "bfloat16 for speed.",
        choices=("default", "high", "highest"),
    )
    deterministic: bool = setting(
        False,
        "On a GPU, use only deterministic operations, so that results reproduce bit for bit. Other devices "
        "always do.",
        defines_result=False,
    )


def request_determinism() -> None:
    """For every program of the process, if JAX has not started. XLA reads its flags only once."""
    from jax._src.xla_bridge import backends_are_initialized

    # Later, the flag would only mislabel programs in the compilation cache.
    flags, flag = os.environ.get("XLA_FLAGS", ""), f"--{_DETERMINISTIC}=true"
    if not backends_are_initialized() and not flags.endswith(flag):
        os.environ["XLA_FLAGS"] = f"{flags} {flag}".lstrip()


def determinism_options(config: DeviceConfig) -> dict[str, Any]:
    """For a run's own programs, in a Python program that has used JAX before `request_determinism`."""
    return {_DETERMINISTIC: True} if config.deterministic else {}


def find_device(config: DeviceConfig) -> Any:
    """This process's first device of the chosen kind."""
    if config.deterministic:
        request_determinism()
    try:
        return jax.local_devices(backend=config.platform)[0]
    except RuntimeError as error:
        if config.platform is None:
            raise
        raise UsageError(
            f"--platform={config.platform}: JAX finds no such device here, only {jax.default_backend()}. "
            "Accelerators need seqjax's cuda or tpu extra"
        ) from error


@contextlib.contextmanager
def on_device(config: DeviceConfig) -> Iterator[Any]:
    """Makes the chosen device and precision JAX's defaults for a while, and yields the device."""
    device = find_device(config)
    with jax.default_device(device), jax.default_matmul_precision(config.matmul_precision):
        yield device


def float64_device() -> Any:
    """The host's CPU, since a TPU has no float64. If JAX_PLATFORMS leaves that out, a GPU will do."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    if (device := jax.local_devices()[0]).platform == "tpu":
        raise UsageError("this needs float64, which a TPU lacks. Add cpu to JAX_PLATFORMS, as in tpu,cpu")
    return device


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Turns float64 on, and makes a device that has it the default. Inputs should be NumPy's arrays."""
    with jax.enable_x64(), jax.default_device(float64_device()):
        yield


def describe_machine(devices: Sequence[Any]) -> dict[str, Any]:
    """The hardware and software behind a result."""
    versions = {"python": platform.python_version(), "seqjax": __version__}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return {
        "device_count": len(devices),
        "process_count": len({device.process_index for device in devices}),
        "devices": [
            {
                "platform": device.platform,
                "kind": _processor() if device.platform == "cpu" else device.device_kind,
            }
            for device in devices
        ],
        "host": {"system": platform.system(), "architecture": platform.machine(), "cores": usable_cores()},
        "versions": versions,
    }


def processor_fingerprint() -> str:
    """What XLA's machine code depends on. It divides its loops by the number of cores."""
    return f"{platform.machine()} {_processor()} {_cpu_info('flags|Features')} {usable_cores()}"


def _processor() -> str:
    return _cpu_info("model name") or platform.processor() or "cpu"


def _cpu_info(field: str) -> str | None:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^(?:{field})\s*: (.+)", info.read_text(), re.M) if info.exists() else None
    return found[1] if found else None
