"""Ctrl-C and preemption: deferred until the loop can save a checkpoint, or else raised."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from seqjax.errors import Interrupted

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


@contextlib.contextmanager
def raising_on_preemption() -> Iterator[None]:
    """A preemption that has no other handler raises, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    free = [number for number in PREEMPTION if signal.getsignal(number) is signal.SIG_DFL]
    raised, repeats = list[Interrupted](), list[threading.Timer]()

    def handle(handler: Any) -> None:
        for number in free:
            signal.signal(number, handler)

    def stop(number: int, frame: FrameType | None) -> None:
        handle(signal.SIG_IGN)  # A scheduler may signal again, while the caller cleans up.
        raised.append(Interrupted("Interrupted.", number))
        raise raised[-1]

    def repeat_if_dropped(unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finaliser or in a callback of the GC, of which JAX has one."""
        if unraisable.exc_value in raised:
            handle(stop)
            # Sent at once, it would be raised in this hook, and dropped again.
            repeats.append(threading.Timer(0.01, os.kill, (os.getpid(), raised[-1].signal_number)))
            repeats[-1].start()
        else:
            hook(unraisable)

    hook, sys.unraisablehook = sys.unraisablehook, repeat_if_dropped
    handle(stop)
    try:
        yield
    finally:
        for timer in repeats:
            handle(signal.SIG_IGN)
            timer.cancel()
            timer.join()
        handle(signal.SIG_DFL)
        sys.unraisablehook = hook
    if raised:  # It was caught, or wrapped in another exception that was.
        raise raised[-1]
