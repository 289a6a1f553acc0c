"""Deferring Ctrl-C and preemption until the loop can save a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# srun passes SIGUSR1 on, whereas SIGTERM makes it kill its tasks.
PREEMPTION = (signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals received. A second Ctrl-C is not put off."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        # A scheduler may repeat SIGTERM; only a person's second Ctrl-C means "now".
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Python lets only the main thread handle signals.
    numbers = (signal.SIGINT, *PREEMPTION) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
