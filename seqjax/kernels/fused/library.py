"""Finding, checking and loading the compiled kernel."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jaxlib

from seqjax.errors import UsageError

TARGET = "seqjax_unroll"
SOFTMAX_TARGET = "seqjax_softmax"
ROW_TARGETS = ("seqjax_attention", "seqjax_chunkwise")
INSTRUCTION_SETS = ("avx512", "avx2", "generic")


class Unavailable(Exception):
    """The kernel cannot run on this installation. The message says why."""


class Sizes(NamedTuple):
    """As in csrc/problem.h."""

    outer: int
    steps: int
    inner: int
    reverse: int
    chunk: int
    residuals: int


class SoftmaxSizes(NamedTuple):
    """As in csrc/problem.h."""

    tokens: int
    words: int
    features: int
    gradients: int
    rounded: int


def instruction_set() -> str:
    """The widest build that this processor can run, or the one that $SEQJAX_INSTRUCTIONS names."""
    available = runnable_instruction_sets()
    name = os.environ.get("SEQJAX_INSTRUCTIONS") or available[0]
    if name not in available:
        raise UsageError(f"SEQJAX_INSTRUCTIONS is {name!r}; this processor runs {', '.join(available)}")
    return name


def runnable_instruction_sets() -> list[str]:
    return [name for name in INSTRUCTION_SETS if _load().seqjax_can_run(name.encode())]


@functools.cache
def operation_codes() -> dict[str, int]:
    return {name: code for code, name in enumerate(_load().seqjax_operations().decode().split())}


def workspace(instructions: str, sizes: Sizes, program: Sequence[int]) -> int:
    """The floats of scratch memory that a program needs."""
    numbers, words = ((ctypes.c_int64 * len(each))(*each) for each in (sizes, program))
    error = ctypes.create_string_buffer(256)
    count, room = ctypes.c_int64(len(words)), ctypes.c_int64(len(error))
    if not (floats := _load().seqjax_workspace(instructions.encode(), numbers, words, count, error, room)):
        raise ValueError(error.value.decode())
    return floats


def softmax_workspace(instructions: str, sizes: SoftmaxSizes) -> int:
    return _load().seqjax_softmax_workspace(instructions.encode(), (ctypes.c_int64 * len(sizes))(*sizes))


def panel_width(instructions: str) -> int:
    return _load().seqjax_panel_width(instructions.encode())


def locate() -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._native")
    return spec.origin if spec else None


def sources_sha256() -> str:
    files = sorted(Path(__file__).parent.glob("csrc/*.[ch]*"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


@functools.cache
def _load() -> ctypes.CDLL:
    path = locate()
    if path is None:
        raise Unavailable("the kernel was not built; install a C++17 compiler, then install seqjax again")
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise Unavailable(f"the kernel does not load ({error}); install seqjax again") from error
    library.seqjax_sources_sha256.restype = ctypes.c_char_p
    if library.seqjax_sources_sha256().decode() != sources_sha256():
        raise Unavailable("the kernel is older than its sources; install seqjax again")
    library.seqjax_operations.restype = library.seqjax_jaxlib_version.restype = ctypes.c_char_p
    library.seqjax_can_run.restype = ctypes.c_bool
    library.seqjax_workspace.restype = library.seqjax_softmax_workspace.restype = ctypes.c_int64
    library.seqjax_panel_width.restype = ctypes.c_int64
    # Registering a handler from newer headers would stop JAX's CPU backend from starting at all.
    built_with = library.seqjax_jaxlib_version().decode()
    if _release(built_with) > _release(jaxlib.__version__):
        raise Unavailable(
            f"the kernel was built for jaxlib {built_with} or later, and this is {jaxlib.__version__}"
        )

    jax.devices("cpu")  # With the backend running, a refusal is raised here and harms nothing else.
    try:
        for name in (TARGET, SOFTMAX_TARGET, *ROW_TARGETS):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
        for name in (TARGET, *ROW_TARGETS):
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
    except (RuntimeError, AttributeError) as error:
        raise Unavailable(f"this jaxlib refuses the kernel ({error}); upgrade seqjax") from error
    return library


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
