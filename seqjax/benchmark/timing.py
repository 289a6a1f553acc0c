"""Timing calls fairly."""

import math
import operator
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

_MIN_SAMPLE_SECONDS = 0.03
# Waking threads and filling caches would be much of a short call.
_WARM_UP_SECONDS = 0.01
# Each library's idle threads spin for a while before they sleep, and would slow the next library down.
_SETTLING_SECONDS = 0.02


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], repeats: int, is_warm: bool = False
) -> dict[str, list[float]]:
    """Seconds a call, `repeats` times for each. Turns rotate, so the machine's drift falls on all alike."""
    for call in () if is_warm else calls.values():
        call()
    names, samples = list(calls), {name: list[float]() for name in calls}
    for repeat in range(repeats if names else 0):
        first = repeat % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_SETTLING_SECONDS)
            samples[name].append(_sample(calls[name]))
    return samples


def time_ratios(samples: Mapping[str, list[float]]) -> dict[str, float]:
    """Each one's time over the first one's in the same round: the median of the rounds."""
    (_, first), *others = samples.items()
    return {name: statistics.median(map(operator.truediv, times, first)) for name, times in others}


def matmul_flops_per_second(platform: str, dtype: str) -> float:
    """The best rate of one large product in XLA."""
    size = 1536 if platform == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda a: jnp.dot(a, a, preferred_element_type=jnp.float32))
    samples = time_interleaved({"product": lambda: multiply(matrix).block_until_ready()}, repeats=5)
    return 2 * size**3 / min(samples["product"])


def relative_std(samples: Sequence[float]) -> float | None:
    """The sample standard deviation over the median. One round has none."""
    return statistics.stdev(samples) / statistics.median(samples) if len(samples) > 1 else None


def product_std(*relative: float | None) -> float | None:
    """The relative standard deviation of a product or a ratio, from those of its terms."""
    known = [each for each in relative if each is not None]
    return math.hypot(*known) if len(known) == len(relative) else None


def _sample(call: Callable[[], object]) -> float:
    """The clock ends a sample. A count from one trial call would be too low whenever that call was slow."""
    seconds, count = _calls_within(call, _WARM_UP_SECONDS)
    if seconds < _MIN_SAMPLE_SECONDS or count > 1:
        seconds, count = _calls_within(call, _MIN_SAMPLE_SECONDS)
    return seconds / count


def _calls_within(call: Callable[[], object], seconds: float) -> tuple[float, int]:
    start, count, elapsed = time.perf_counter(), 0, 0.0
    while elapsed < seconds:
        call()
        count, elapsed = count + 1, time.perf_counter() - start
    return elapsed, count
