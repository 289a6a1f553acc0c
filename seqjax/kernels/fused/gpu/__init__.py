"""The fused implementation on a Hopper GPU: a Mosaic GPU kernel, made from the same graph as the CPU's.

| Module | Job |
| --- | --- |
| `recurrence` | binds the primitives |
| `program` | adds masks and resets to the step, and splits each pass into a loop and the rest |
| `tiles` | cuts the loop's nodes into tiles |
| `placement` | shares the tiles among warpgroups and blocks, so that they fit |
| `lowering`, `hoisted` | compute all that is outside the loop, in XLA |
| `launch` | lays out the kernel's arrays, and shards its rows |
| `kernel`, `exchange`, `operations` | the kernel, its all-gather, and its element-wise functions |
"""

import re
from typing import Any

import jax

_OLDEST_JAX = (0, 11, 2)


def interpreter() -> Any:
    """The parameters of `force_gpu_interpret_mode`, if it is in force. JAX has no public way to read them."""
    setting = getattr(jax._src.config, "pallas_tpu_interpret_mode_context_manager", None)
    value = getattr(setting, "value", None)
    return value if type(value).__name__ == "InterpretGPUParams" else None


def build_error() -> str | None:
    if tuple(map(int, re.findall(r"\d+", jax.__version__))) < _OLDEST_JAX:
        oldest = ".".join(map(str, _OLDEST_JAX))
        return (
            f"its GPU kernel needs JAX {oldest} or later, and so Python 3.12; this is JAX {jax.__version__}"
        )
    return None
