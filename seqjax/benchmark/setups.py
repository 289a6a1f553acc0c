"""What a timing depends on besides its case. By this a report tells a repetition from a comparison."""

import contextlib
import hashlib
import inspect
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import seqjax
from seqjax.kernels import fused
from seqjax.training.devices import describe_machine
from seqjax.training.record import git_commit

# Of threads, the compiler and the allocator.
_VARIABLES = ("XLA_FLAGS", "PJRT_NPROC", "NPROC", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "LD_PRELOAD")
_SOURCES = (".py", ".cc", ".h", ".json")


def describe_setup(devices: Sequence[Any], used: Iterable[object]) -> dict[str, Any]:
    """`used` are the cells and the task. People compare before and after a change that has no commit."""
    machine, root = describe_machine(devices), Path(seqjax.__file__).parent
    machine["host"]["id"] = digest([platform.node().encode()])  # Files are shared, and a name is private.
    environment: dict[str, Any] = {name: os.environ.get(name) or None for name in _VARIABLES}
    environment["keeps_freed_memory"] = False  # A command may know better.
    environment["fused_kernel"] = None if fused.build_error() else fused.library.instruction_set()
    if torch := sys.modules.get("torch"):
        machine["versions"]["torch"] = torch.__version__
        environment["torch_threads"] = torch.get_num_threads()
    code = {
        "seqjax": digest(path.read_bytes() for path in sorted(root.rglob("*")) if path.suffix in _SOURCES)
    }
    for kind in {base for each in used for base in type(each).__mro__}:
        with contextlib.suppress(OSError, TypeError):  # A notebook has no file.
            if not (path := Path(inspect.getfile(kind))).is_relative_to(root):
                code[kind.__module__] = digest([path.read_bytes()])
    return machine | {"git_commit": git_commit(), "code": code, "environment": environment}


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:8]
