"""Word vectors from GloVe and word2vec text files."""

import re
from collections.abc import Callable, Collection

import numpy as np

from seqjax.data.io.text import read_lines
from seqjax.errors import UsageError, shortened

# Words from the start of a vector file are kept even if no training row has them: later rows may.
COMMON_WORDS = 100_000

_TARGET_RMS = 0.4
_SURPLUS_NUMBER = re.compile(r"[ \t]-?\d+\.\d+$")


def read_vectors(
    path: str,
    encoding: str = "utf-8",
    *,
    limit: int | None = None,
    wanted: Collection[str] = (),
    normalize: Callable[[str], str] = str,
) -> tuple[list[str], np.ndarray]:
    """The first `limit` words, any of `wanted` that follow, and the first vector given for each."""
    vectors: dict[str, np.ndarray] = {}
    size, promised, count = 0, None, 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        if not size:
            first = line.split()
            if len(first) == 2 and all(map(str.isdecimal, first)) and int(first[1]):  # word2vec's header
                promised, size = map(int, first)
                continue
            size = max(1, len(first) - 1)
        count += 1
        # From the right, since a few of GloVe's words hold spaces.
        word, *values = line.rsplit(maxsplit=size)
        if len(values) == size - 1 and line[0].isspace():  # A word that is itself a kind of space.
            continue
        values += _SURPLUS_NUMBER.findall(word)
        word = normalize(word)
        if word not in vectors and (limit is None or len(vectors) < limit or word in wanted):
            vectors[word] = _parse(line, values, size, f"{path}, line {number}")
    if not vectors:
        raise UsageError(f"{path} holds no vectors")
    if promised not in (None, count):
        raise UsageError(f"{path} holds {count:,} vectors, and its first line says {promised:,}")
    return list(vectors), np.stack(list(vectors.values()))


def scaled(table: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Times one number, chosen from the `used` vectors, so that the same settings suit any vectors."""
    scale = _TARGET_RMS / np.sqrt(np.mean(np.square(used, dtype=np.float64)))
    return table * np.float32(f"{scale:.3g}")  # Rounded, so that every machine finds the same.


def _parse(line: str, values: list[str], size: int, where: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            vector = np.array(values, np.float32)
        if len(vector) == size and np.isfinite(vector).all():
            return vector
    except ValueError:
        pass
    raise UsageError(
        f"{where}: expected a word and {size} finite numbers, as in GloVe's and word2vec's text files, "
        f"and found {shortened(line.strip())}"
    )
