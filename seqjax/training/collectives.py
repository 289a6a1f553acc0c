"""What the processes of a run tell each other: results, and errors.

Every message is one all-gather of the same form. So a process that fails can send its error in place of
whatever the others are waiting for.
"""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from seqjax.errors import UsageError

_Result = TypeVar("_Result")
# Messages travel in pieces of few sizes, since each size is compiled.
_FIRST_PIECE, _SMALL_PIECE, _LARGE_PIECE = 2**12, 2**16, 2**22
_HEADER = np.dtype([("rank", "<i8"), ("length", "<i8")])
_KNOWN_TO_ALL, _UNSENT = "Every process raised this.", "This was raised while the processes communicated."


def rank() -> int:
    """The `process_id` of `jax.distributed.initialize`, which on a TPU pod is the worker's number.

    `jax.process_index` follows the chips' wiring there, and JAX has no public name for this one.
    """
    if not jax.distributed.is_initialized():
        return 0
    from jax._src.distributed import global_state

    return global_state.process_id


def all_gather(value: _Result) -> list[_Result]:
    """Each process's value, by rank."""
    return [value] if jax.process_count() == 1 else _exchange(value, None)


def on_every_process(action: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls `action` in every process. Each gets the result of process 0, or the error of any.

    `action` may call this module's functions, and no other collective.
    """
    if jax.process_count() == 1:
        return action(*arguments)
    try:
        result = action(*arguments)
    except (Exception, SystemExit) as error:
        if not {_KNOWN_TO_ALL, _UNSENT} & {*getattr(error, "__notes__", ())}:
            _exchange(None, error)
        raise
    return _exchange(None if rank() else result, None)[0]


def on_first_process(action: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls `action` in process 0 alone. Every process gets its result, or its error."""
    return on_every_process(lambda: None if rank() else action(*arguments))  # type: ignore[return-value]


def is_known_to_all(error: BaseException) -> bool:
    return _KNOWN_TO_ALL in getattr(error, "__notes__", ())


def check_agreement(facts: Mapping[str, Any]) -> None:
    """Raises in every process unless all were given the same."""
    first, *others = all_gather(facts)
    for number, other in enumerate(others, 1):
        if differing := [name for name in {**first, **other} if first.get(name) != other.get(name)]:
            error = UsageError(
                f"process {number} differs from process 0 in {', '.join(differing)}. "
                "Give every process the same flags and data"
            )
            error.add_note(_KNOWN_TO_ALL)
            raise error


def _exchange(value: Any, error: BaseException | None) -> list[Any]:
    """Raises this process's error, or else the first of the others'."""
    try:
        message = pickle.dumps((value, None))
    except Exception as unpicklable:
        error = unpicklable
    if error is not None:
        message = pickle.dumps((None, _portable(error)))
    try:
        values, errors = zip(*map(pickle.loads, _all_gather_bytes(message)), strict=True)
    except Exception as lost:
        lost.add_note(_UNSENT)
        raise
    for number, each in [(rank(), error), *enumerate(errors)]:
        if each is not None:
            each.add_note(f"It began in process {number}.")
            each.add_note(_KNOWN_TO_ALL)
            raise each
    return list(values)


def _portable(error: BaseException) -> BaseException:
    """`error`, or its text if it would not survive pickling."""
    with contextlib.suppress(Exception):
        return pickle.loads(pickle.dumps(error))
    return RuntimeError("".join(traceback.format_exception_only(error)).strip())


def _all_gather_bytes(message: bytes) -> list[bytes]:
    """The start of each message is gathered, and the rest of a long one is broadcast."""

    def piece(start: int, size: int) -> np.ndarray:
        return np.frombuffer(framed[start : start + size].ljust(size, b"\0"), np.uint32)

    framed = np.array((rank(), len(message)), _HEADER).tobytes() + message
    messages = {}
    for first in map(np.ndarray.tobytes, multihost_utils.process_allgather(piece(0, _FIRST_PIECE))):
        sender, length = np.frombuffer(first, _HEADER, 1).item()
        end, pieces = _HEADER.itemsize + length, [first]
        size = _SMALL_PIECE if end < _LARGE_PIECE // 8 else _LARGE_PIECE
        for start in range(_FIRST_PIECE, end, size):
            pieces.append(
                multihost_utils.broadcast_one_to_all(piece(start, size), sender == rank()).tobytes()
            )
        messages[sender] = b"".join(pieces)[_HEADER.itemsize : end]
    return [messages[sender] for sender in sorted(messages)]
