"""Refusing work that no memory here could hold. Left to try, it would hang the machine or be killed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.errors import UsageError

_GROUPS = Path("/sys/fs/cgroup")


def tree_bytes(tree: Any) -> int:
    """Of arrays, tracers or their shapes."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(tree)]
    return sum(each.size * each.dtype.itemsize for each in types)


def parameter_count(params: Any) -> int:
    """Integers, such as the keys of an n-gram table, are no parameters."""
    return sum(leaf.size for leaf in jax.tree.leaves(params) if jnp.issubdtype(leaf.dtype, jnp.inexact))


def check_fits(size: int, what: str, remedy: str, device: Any = None) -> None:
    """Raises if `size` bytes exceed all the memory of `device`, which is by default the host."""
    if size > (limit := device_bytes(device)):
        holder = "this machine" if device is None or device.platform == "cpu" else f"the {device.device_kind}"
        raise UsageError(
            f"{what} would need {size / 2**30:,.1f} GiB of memory, and {holder} has {limit / 2**30:,.1f}. "
            f"Lower {remedy}"
        )


def guarded(function: Any, what: str, remedy: str) -> Callable[..., Any]:
    """The jitted `function`, which first checks XLA's count of memory for each new shape."""
    checked = set()

    def call(*arguments: Any) -> Any:
        if (shapes := tuple(map(np.shape, jax.tree.leaves(arguments)))) not in checked:
            check_program(function.lower(*arguments).compile(), what, remedy)
            checked.add(shapes)
        return function(*arguments)

    return call


def check_program(compiled: Any, what: str, remedy: str) -> None:
    check_fits(program_bytes(compiled) or 0, what, remedy, compiled.runtime_executable().local_devices()[0])


def program_bytes(compiled: Any) -> int | None:
    """XLA's count of its arguments, results and scratch memory, on one device."""
    if (sizes := compiled.memory_analysis()) is None:
        return None
    size = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    devices = compiled.runtime_executable().local_devices()
    # A CPU's devices share its memory.
    return (len(devices) if devices[0].platform == "cpu" else 1) * (size + sizes.temp_size_in_bytes)


def device_bytes(device: Any = None) -> int:
    return ((device and device.memory_stats()) or {}).get("bytes_limit") or host_bytes()


def host_bytes() -> int:
    """Physical memory, or less under the control group of a container or a Slurm job."""
    import psutil

    limits = [psutil.virtual_memory().total]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):
            files = _GROUPS / level / "memory.max", _GROUPS / "memory" / level / "memory.limit_in_bytes"
            texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
            limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)
