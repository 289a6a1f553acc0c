"""Tuning the C library's allocator for a process that repeats one step."""

import ctypes
import functools
import platform
import threading
import time

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8  # as in glibc's malloc.h
_LARGEST_KEPT_BLOCK, _GROWTH = 2**29, 2**26
_SECONDS_BETWEEN_TRIMS = 3


@functools.cache
def keep_freed_memory() -> None:
    """XLA allocates a step's scratch memory anew for every step, and glibc hands so large a block back to the
    system each time. Faulting it in again can take a fifth of a short step.

    This lasts for the whole process, so the commands ask for it and the library never does.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        if libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
            # Only the first arena can hold a block of over 64 MiB.
            libc.mallopt(_ARENA_MAX, 1)
            libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BLOCK)
            libc.mallopt(_TOP_PAD, _GROWTH)
            threading.Thread(target=_trim_now_and_then, args=[libc], daemon=True).start()


def _trim_now_and_then(libc: ctypes.CDLL) -> None:
    """Small allocations break up the blocks that are kept, and these would pile up."""
    while True:
        time.sleep(_SECONDS_BETWEEN_TRIMS)
        libc.malloc_trim(0)
