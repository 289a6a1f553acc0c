"""Keeps a checkpoint's failure from being reported again by each array that was still under way.

At the first read or write that fails, Orbax closes its event loop and abandons the others. They end later, on
TensorStore's threads, and each prints a traceback. The command reports the first failure itself.
"""

import logging
import sys

from seqjax.errors import disk_full_error

_REPEATS = ("exception was never retrieved", "Failed to get metadata for checkpointable")


def install() -> None:
    """For good, since those threads may outlast a command."""
    for library in ("absl", "asyncio"):
        logging.getLogger(library).addFilter(_is_worth_logging)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _print_unless_repeated


def _is_worth_logging(record: logging.LogRecord) -> bool:
    text = logging.Formatter().format(record)
    return not any(repeat in text for repeat in _REPEATS) and disk_full_error(text) is None


def _print_unless_repeated(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
