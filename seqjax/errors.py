"""Errors that a command reports as a message, without a traceback."""

import errno
import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_EXTRAS = {
    "huggingface_hub": "hub",
    "jiwer": "speech",
    "onnx": "onnx",
    "optuna": "sweep",
    "sacrebleu": "translate",
    "soundfile": "speech",
}


class UsageError(ValueError):
    """A setting, file or directory that the user can put right. The message names it, and the cause."""


class Diverged(ArithmeticError):
    """Training produced a value that is not finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after the state was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require(library: str | Iterable[str], purpose: str) -> None:
    """Raises unless these optional libraries are installed. Name all that the command needs at once."""
    names = [library] if isinstance(library, str) else dict.fromkeys(library)
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        raise UsageError(how_to_install(missing, purpose))


def how_to_install(libraries: Sequence[str], purpose: str) -> str:
    extras = [*dict.fromkeys(_EXTRAS[name] for name in libraries if name in _EXTRAS)]
    source = f" (seqjax's {' and '.join(extras)} extra{'s' * (len(extras) > 1)})" if extras else ""
    return f"{purpose} needs {' and '.join(libraries)}{source}: pip install {' '.join(libraries)}"


def shortened(text: str) -> str:
    """A user's text, quoted for a message."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(texts: Iterable[str], limit: int = 30) -> str:
    items = list(texts)
    more = f" and {len(items) - limit:,} more" if items[limit:] else ""
    return ", ".join(map(shortened, items[:limit])) + more


def described(value: Any, depth: int = 2) -> str:
    """What a user's code gave, for a message: an array by its type and shape."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return (
            f"{'an array' if value.shape else 'a scalar'} of {value.dtype}"
            + f", shape {value.shape}" * bool(value.shape)
        )
    if isinstance(value, Mapping):
        return f"a dict of {listed(map(str, value), 8)}" if value else "an empty dict"
    if isinstance(value, tuple | list) and depth and len(value) <= 4:
        return f"({'; '.join(described(each, depth - 1) for each in value)})"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, XLA or PyTorch failed to allocate. Only Python gives that a class of its own."""
    signs = ("resource_exhausted", "out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def disk_full_error(error: BaseException | str) -> OSError | None:
    """The full disk, quota or limit on file size behind an error, which a library may give only as text."""
    codes = [code for code in _DISK_FULL_CODES if os.strerror(code) in str(error)]
    return OSError(codes[0], os.strerror(codes[0])) if codes else None
