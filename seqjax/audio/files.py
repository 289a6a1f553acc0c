"""Reading recordings, through soundfile."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from seqjax.audio.features import check_rate, stream_log_mel
from seqjax.data.media import FileKind
from seqjax.errors import UsageError, require

MAX_SECONDS = 300

_SAMPLES_AT_ONCE = 2**20
# A program that writes to a pipe cannot know the size, and declares about the most that there can be.
_UNKNOWN_BYTES = 2**31 - 2**24


def read_log_mel(path: str | os.PathLike[str]) -> np.ndarray:
    """The `log_mel` of a WAV, FLAC, OGG, MP3, AIFF or SPHERE file, of any sample rate and any channels."""
    with _opened(path) as sound:
        return np.concatenate(list(stream_log_mel(_blocks(sound), sound.samplerate)))


def _check(path: Path) -> None:
    with _opened(path):
        pass


RECORDING = FileKind("recording", (".wav", ".flac", ".ogg", ".mp3", ".aiff", ".sph"), _check, "soundfile")


def _blocks(sound: Any) -> Iterator[np.ndarray]:
    while len(block := sound.read(_SAMPLES_AT_ONCE // sound.channels, always_2d=True)):
        yield block.mean(1)
    if sound.tell() < sound.frames:
        raise UsageError(f"it is cut short, after {sound.tell():,} of its {sound.frames:,} samples")


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    require("soundfile", "Reading a recording")
    import soundfile

    try:
        # Given a name, the library would choose some formats by its suffix.
        with Path(path).open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            check_rate(sound.samplerate)
            if not sound.frames:
                raise UsageError("it is empty: it has no samples")
            if (seconds := sound.frames / sound.samplerate) > MAX_SECONDS:
                raise UsageError(
                    f"it lasts {seconds:,.1f} seconds, over the limit of {MAX_SECONDS}. Cut it up"
                )
            # The library reads what there is of a WAV file, and only notes the rest.
            sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
            if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_BYTES:
                raise UsageError(f"it is cut short, after {int(sizes[2]):,} of its {int(sizes[1]):,} bytes")
            yield sound
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise UsageError(f"it is not a whole WAV, FLAC, OGG, MP3, AIFF or SPHERE file ({cause})") from error
