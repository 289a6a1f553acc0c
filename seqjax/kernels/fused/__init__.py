"""The fused implementation: a cell's whole time loop, forward and backward, in one kernel."""

import jax

from seqjax.kernels import tuning
from seqjax.kernels.fused import gpu, library
from seqjax.kernels.interface import Request


def unsupported_reason(request: Request) -> str | None:
    """Why the kernel cannot run this call, whatever the cell's step is."""
    if tuning.default_platform() != "cpu":
        if gpu.interpreter():
            return "Mosaic's interpreter runs on a CPU; set JAX_PLATFORMS=cpu"
        device = tuning.default_device()
        if getattr(device, "compute_capability", None) != "9.0":
            return f"it runs on a CPU or a Hopper GPU, and the default device is: {device.device_kind}"
    arrays = jax.tree.leaves((request.params, request.xs))
    if any(jax.export.is_symbolic_dim(size) for array in arrays for size in getattr(array, "shape", ())):
        return "it needs sizes that are known"
    return None


def build_error() -> str | None:
    """Why the compiled library cannot be used."""
    try:
        library.instruction_set()
    except library.Unavailable as error:
        return str(error)
    return None
