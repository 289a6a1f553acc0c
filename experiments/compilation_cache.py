"""Turns on JAX's persistent compilation cache, in $SEQJAX_CACHE."""

import contextlib
import functools
import hashlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from seqjax.data.cache import cache_folder, make_private
from seqjax.kernels.fused import library
from seqjax.training.devices import processor_fingerprint

_MAX_BYTES = 2**28
# Quicker programs are many, and JAX lists all entries whenever it adds one.
_MIN_COMPILE_SECONDS = 0.02

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """A cache that the user has set up for JAX, or turned off, is left as it is."""
    config: Any = jax.config
    if config.jax_enable_compilation_cache and config.jax_compilation_cache_dir is None:
        _enable()
    with warnings.catch_warnings():
        warnings.showwarning = functools.partial(_show, warnings.showwarning)
        yield


def _enable() -> None:
    # Machine code for one processor may not run on another that shares the home directory.
    build = hashlib.sha256(f"{processor_fingerprint()} {library.sources_sha256()}".encode()).hexdigest()
    folder = cache_folder("compiled") / build[:16]
    try:
        for each in (folder.parent, folder):  # Whoever can write there can run code as this user.
            make_private(each)
    except OSError as error:
        _log.warning("No program is cached, since %s cannot be used (%s).", folder.parent, error.strerror)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)


def _show(show: Any, message: Warning | str, *details: Any) -> None:
    """JAX warns of each entry that it cannot read or write, and compiles the program instead."""
    if "persistent compilation cache" in str(message):
        _warn_once(Path(jax.config.jax_compilation_cache_dir))  # type: ignore[attr-defined]
    else:
        show(message, *details)


@functools.cache
def _warn_once(folder: Path) -> None:
    _log.warning("The compilation cache is damaged or out of space. It is safe to delete %s", folder)
