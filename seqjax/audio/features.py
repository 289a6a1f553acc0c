"""Log-mel features. They are made piece by piece, so a stream gets those of the whole recording."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from seqjax.errors import UsageError, described

MEL_BANDS, FRAMES_PER_SECOND = 64, 100
MIN_RATE, MAX_RATE = 1_000, 768_000

_RATE = 16_000
_WINDOW, _HOP, _FFT_SIZE = 400, _RATE // FRAMES_PER_SECOND, 512
# Resamplers differ above this range.
_LOWEST_HERTZ, _HIGHEST_HERTZ = 20, 7_200
_MIN_POWER = 1e-14
_ZERO_CROSSINGS = 24  # on each side of the resampling filter


def log_mel(samples: ArrayLike, sample_rate: int) -> np.ndarray:
    """`[frames, MEL_BANDS]`: the log of each band's power, from samples `[N]` or `[N, channels]`."""
    return np.concatenate(list(stream_log_mel([samples], sample_rate)))


def stream_log_mel(pieces: Iterable[ArrayLike], sample_rate: int) -> Iterator[np.ndarray]:
    """The frames that each piece completes, and then the last ones. Together they are the `log_mel`."""
    check_rate(sample_rate)
    # The first frame is centred on the first sample.
    rest = np.zeros(_WINDOW // 2)
    for samples, is_last in _resampled(map(_mono, pieces), int(sample_rate)):
        rest = np.concatenate([rest, samples, np.zeros(_WINDOW // 2 * is_last)])
        starts = np.arange(0, len(rest) - _WINDOW + 1, _HOP)
        frames = rest[starts[:, None] + np.arange(_WINDOW)]
        frames = (frames - frames.mean(1, keepdims=True)) * np.hanning(_WINDOW + 1)[
            :-1
        ]  # Without a DC offset.
        power = np.abs(np.fft.rfft(frames, _FFT_SIZE)) ** 2 @ _mel_filters()
        yield np.log(np.maximum(power, _MIN_POWER)).astype(np.float16)
        rest = rest[len(starts) * _HOP :]


def check_rate(rate: int) -> None:
    if not (isinstance(rate, numbers.Real) and MIN_RATE <= rate <= MAX_RATE and rate == int(rate)):
        raise UsageError(f"the sample rate is {rate!r}; expected {MIN_RATE:,} to {MAX_RATE:,} whole hertz")


def _mono(piece: ArrayLike) -> np.ndarray:
    """Integers are PCM, and span their type's range."""
    samples = np.asarray(piece)
    if samples.dtype.kind not in "iuf" or samples.ndim not in (1, 2) or samples.shape[1:] > (64,):
        raise UsageError(f"the samples are {described(samples)}; expected numbers, as [N] or [N, channels]")
    if samples.dtype.kind != "f":
        samples = samples / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    if not np.isfinite(samples).all():
        raise UsageError("a sample is not a finite number")
    return samples.mean(1, dtype=float) if samples.ndim == 2 else samples.astype(float)


def _resampled(pieces: Iterable[np.ndarray], rate: int) -> Iterator[tuple[np.ndarray, bool]]:
    """At 16 kHz, with whether it is the last piece. A sample is given once its filter has all its inputs."""
    if rate == _RATE:
        yield from itertools.chain(zip(pieces, itertools.repeat(False)), [(np.zeros(0), True)])
        return
    from scipy import signal

    up, down = _RATE // math.gcd(rate, _RATE), rate // math.gcd(rate, _RATE)
    taps = _low_pass(max(up, down))
    reach = len(taps) // 2 // up + 1  # in input samples
    kept, given = np.zeros(0), 0
    for piece in itertools.chain(pieces, [None]):
        kept = kept if piece is None else np.concatenate([kept, piece])
        found = signal.resample_poly(kept, up, down, window=taps) if len(kept) else kept
        end = len(found) if piece is None else max(given, (len(kept) - reach) * up // down)
        yield found[given:end], piece is None
        # Whole periods leave, so that the rest keep their phase.
        periods = max(0, end * down // up - reach) // down
        kept, given = kept[periods * down :], end - periods * up


@functools.lru_cache(4)
def _low_pass(factor: int) -> np.ndarray:
    from scipy import signal

    return signal.firwin(2 * _ZERO_CROSSINGS * factor + 1, 1 / factor, window=("kaiser", 8.0))


@functools.cache
def _mel_filters() -> np.ndarray:
    """`[bins, MEL_BANDS]`: triangles of height 1, evenly spaced on HTK's mel scale."""
    edges = np.geomspace(700 + _LOWEST_HERTZ, 700 + _HIGHEST_HERTZ, MEL_BANDS + 2) - 700
    hertz = np.fft.rfftfreq(_FFT_SIZE, 1 / _RATE)
    return np.stack([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(MEL_BANDS)], 1)
