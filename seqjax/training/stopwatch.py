"""The seconds of training, without compilation."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

# JAX reports the start and the end of each tracing, lowering and compilation, which may nest.
_COMPILING = "/jax/core/compile/"


class Stopwatch:
    """Counts only inside `running`, and neither in a pause nor while JAX compiles.

    Attributes:
      seconds: those counted up to the last pause.
      pending: the arrays of the work last dispatched. A pause first waits for them, or a device would do
        that work uncounted.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.pending: Any = None
        self._pauses, self._resumed = 1, 0.0

    @contextlib.contextmanager
    def running(self, seconds: float = 0.0) -> Iterator[None]:
        """Counts on from `seconds`."""
        thread, compilations = threading.get_ident(), list[str]()

        def begin(event: str, *_: Any, **__: Any) -> None:
            if event.startswith(_COMPILING) and threading.get_ident() == thread:
                compilations.append(event)
                self.pause()

        def end(event: str, *_: Any, **__: Any) -> None:
            if compilations[-1:] == [event] and threading.get_ident() == thread:
                compilations.pop()
                self.resume()

        jax.monitoring.register_scalar_listener(begin)
        jax.monitoring.register_event_duration_secs_listener(end)
        self.seconds, self._pauses, self._resumed = seconds, 0, time.monotonic()
        try:
            yield
            self.pause()
        finally:
            self._pauses, self.pending = 1, None
            jax.monitoring.unregister_scalar_listener(begin)
            jax.monitoring.unregister_event_duration_listener(end)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        yield
        self.resume()

    def pause(self) -> None:
        if not self._pauses:
            jax.block_until_ready(self.pending)
            self.seconds, self.pending = self.seconds + time.monotonic() - self._resumed, None
        self._pauses += 1

    def resume(self) -> None:
        self._pauses, self._resumed = self._pauses - 1, time.monotonic()
