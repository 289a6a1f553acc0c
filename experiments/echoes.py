"""Keeps a checkpoint's failure from being reported again by each array that was still under way.

At the first read or write that fails, Orbax closes its event loop and abandons the others. They end later, on
TensorStore's threads, and each prints a traceback. The command reports the first failure itself.
"""

import logging
import sys

from seqjax.errors import disk_full_error

_ECHOES = ("exception was never retrieved", "Failed to get metadata for checkpointable")


def silence() -> None:
    """For good, since those threads may outlast a command."""
    for library in ("absl", "asyncio"):
        logging.getLogger(library).addFilter(_is_news)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _print_if_news


def _is_news(record: logging.LogRecord) -> bool:
    text = logging.Formatter().format(record)
    return not any(echo in text for echo in _ECHOES) and disk_full_error(text) is None


def _print_if_news(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
