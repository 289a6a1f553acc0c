"""Compiling for a GPU that is not there.

XLA's GPU compiler needs only JAX's CUDA plugin, NVIDIA's `ptxas`, and the card's limits. It cannot time
anything, so it takes its default kernel for each product where a real card would try several.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from seqjax.errors import UsageError

# XLA's `GpuTargetConfigProto`, with the limits that NVIDIA publishes for the SXM card.
TARGETS = {
    "h100": """
        platform_name: "CUDA"
        device_description_str: "NVIDIA H100 80GB HBM3"
        dnn_version_info { major: 9 }
        gpu_device_info {
          cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
          core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
        }
    """,
}
_SKIP_LIBRARY_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"


def missing() -> str | None:
    """What must be installed before anything can be compiled."""
    wanted, (cuda, found) = importlib.metadata.version("jaxlib"), _plugin()
    if found != wanted:
        state = "it is not installed" if found is None else f"{found} is installed"
        return (
            f"it needs JAX's CUDA plugin in jaxlib's version, {wanted}, and {state}. On Linux, install "
            f"seqjax's gpu-compiler extra, or run `pip install 'jax[cuda{cuda}-local]' nvidia-cuda-nvcc`. "
            "Either goes back to the newest JAX that has a plugin"
        )
    if _toolkit() is None:
        package = "nvidia-cuda-nvcc" if cuda == 13 else f"nvidia-cuda-nvcc-cu{cuda}"
        return f"it needs NVIDIA's ptxas. Run `pip install {package}`, or name a CUDA toolkit in $CUDA_ROOT"
    return None


def check_installed(target: str) -> None:
    if reason := missing():
        raise UsageError(f"cannot compile for an {target}: {reason}")


@functools.cache
def devices(target: str = "h100", count: int = 1) -> list[Any]:
    """Devices that can be compiled for, and that run nothing."""
    check_installed(target)
    describe = functools.partial(
        topologies.get_topology_desc, "", "cuda", target_config=TARGETS[target], topology=f"1x1x{count}"
    )
    with _without_library_check():
        try:
            return describe().devices
        except NotImplementedError:  # JAX has started already, and its check dropped the plugin.
            importlib.import_module(f"jax_plugins.xla_cuda{_plugin()[0]}").initialize()
            return describe().devices


def lower(function: Callable[..., Any], *arguments: Any, target: str = "h100") -> jax.stages.Lowered:
    """Of `arguments`, only shapes and types count. A `ShapeDtypeStruct` may be sharded over `devices`."""
    sharding = jax.sharding.make_single_device_sharding(devices(target)[0])

    def abstract(x: Any) -> jax.ShapeDtypeStruct:
        if isinstance(x, jax.ShapeDtypeStruct) and x.sharding is not None:
            return x
        like = jax.typeof(x)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, weak_type=like.weak_type)

    jitted: Any = function if hasattr(function, "lower") else jax.jit(function)
    return jitted.trace(*jax.tree.map(abstract, arguments)).lower(lowering_platforms=("cuda",))


def compile_for(function: Callable[..., Any], *arguments: Any, target: str = "h100") -> jax.stages.Compiled:
    """The result has `as_text` and `memory_analysis`, and cannot be called."""
    lowered = lower(function, *arguments, target=target)
    options: dict[str, Any] = {
        "xla_gpu_autotune_level": 0,
        "xla_gpu_cuda_data_dir": str(_toolkit()),
        "xla_backend_optimization_level": 3,  # The default, whatever XLA_FLAGS has for the CPU.
        "xla_llvm_disable_expensive_passes": False,
    }
    # JAX can store such a program, but not load it again.
    with _without_compilation_cache():
        return lowered.compile(options)


def _plugin() -> tuple[int, str | None]:
    """CUDA's major version, and the plugin's."""
    for cuda in (13, 12):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return cuda, importlib.metadata.version(f"jax-cuda{cuda}-pjrt")
    return 13, None


def _toolkit() -> Path | None:
    """A folder with `ptxas` and the device's maths library."""
    folders = [os.environ.get("CUDA_ROOT")]
    with contextlib.suppress(ImportError):
        folders += importlib.import_module(
            "nvidia.cu13" if _plugin()[0] == 13 else "nvidia.cuda_nvcc"
        ).__path__
    on_path = shutil.which("ptxas")
    folders += [os.environ.get("CUDA_HOME"), on_path and str(Path(on_path).resolve().parents[1])]
    found = map(Path, filter(None, [*folders, "/usr/local/cuda"]))
    return next((f for f in found if (f / "bin/ptxas").exists() and (f / "nvvm/libdevice").exists()), None)


@contextlib.contextmanager
def _without_library_check() -> Iterator[None]:
    """The plugin looks for a driver, cuDNN and cuBLAS when it is loaded. The compiler needs none of them."""
    was_set = _SKIP_LIBRARY_CHECK in os.environ
    os.environ.setdefault(_SKIP_LIBRARY_CHECK, "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ[_SKIP_LIBRARY_CHECK]


@contextlib.contextmanager
def _without_compilation_cache() -> Iterator[None]:
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    enabled = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)
        reset_cache()
