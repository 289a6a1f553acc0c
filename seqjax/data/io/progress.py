"""Lines in the log that show how far long work on data has come."""

import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

_log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 3

_Item = TypeVar("_Item")


def progress(work: str, total: int) -> Callable[[int], None]:
    """A function to call with how much of `total` is done. Work that is soon over logs nothing."""
    last_line = time.monotonic()

    def show(done: int) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES and done < total:
            _log.info("%s: %d%%", work, 100 * done // total)
            last_line = time.monotonic()

    return show


def tracked(items: Collection[_Item], work: str) -> Iterator[_Item]:
    show, rest = progress(work, len(items)), iter(items)
    for done in range(0, len(items), 1024):
        show(done)
        yield from itertools.islice(rest, 1024)
