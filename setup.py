"""Builds the fused CPU kernel. Everything else about the package is in setup.cfg."""

import hashlib
import importlib.metadata
from pathlib import Path

from setuptools import Extension, setup

FILES = sorted(Path("seqjax/kernels/fused/csrc").glob("*.[ch]*"))
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wno-psabi"]


def kernels() -> list[Extension]:
    try:
        jaxlib = importlib.metadata.distribution("jaxlib")
    except importlib.metadata.PackageNotFoundError:
        return []
    # library.py compares these with the installation, and leaves a kernel that does not match unused.
    macros: list[tuple[str, str | None]] = [
        ("SEQJAX_SOURCES_SHA256", hashlib.sha256(b"".join(map(Path.read_bytes, FILES))).hexdigest()),
        ("SEQJAX_JAXLIB_VERSION", jaxlib.version),
    ]
    kernel = Extension(
        "seqjax.kernels.fused._native",
        sources=[file.as_posix() for file in FILES if file.suffix == ".cc"],
        depends=[file.as_posix() for file in FILES],
        define_macros=macros,
        extra_compile_args=[*FLAGS, "-isystem", str(jaxlib.locate_file("jaxlib/include"))],
        language="c++",
        py_limited_api=True,  # It is loaded with ctypes and uses nothing of Python's, so one wheel suits all.
        optional=True,  # Without a compiler, seqjax installs and uses the scan.
    )
    return [kernel]


setup(ext_modules=kernels(), options={"bdist_wheel": {"py_limited_api": "cp311"}})
