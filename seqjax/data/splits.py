"""Holding rows out, by a hash of what a model reads of them."""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Protocol, Self

import numpy as np

_TENTH = np.uint64(2**64 // 10)
_MIN_SHARED = 10
# Accents, and characters that do not print.
_IGNORED_CATEGORIES = ("Mn", "Cc", "Cf")
_IGNORED_ASCII = bytes([*range(33), 127])


class Rows(Protocol):
    """Labelled rows, tagged sentences or pairs."""

    @property
    def name(self) -> str: ...

    @property
    def files(self) -> dict[str, str]: ...

    @property
    def origins(self) -> np.ndarray:
        """For each row, a number that it shares with those of its file."""

    def keys(self) -> np.ndarray:
        """For each row, the `row_keys` of its input."""

    def answers(self) -> Sequence[Hashable]:
        """For each row, its label, tags or target."""

    def classes(self) -> Sequence[Collection[Hashable]]:
        """For each row, what it shows that training must not lack."""

    def take(self, chosen: np.ndarray, name: str | None = None) -> Self: ...

    def sha256(self) -> str: ...


def _no_keys() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclasses.dataclass(frozen=True, eq=False)
class SplitKeys:
    """The keys of the rows that a model's weights were trained on, and of those that were held out."""

    trained: np.ndarray = dataclasses.field(default_factory=_no_keys)
    held_out: np.ndarray = dataclasses.field(default_factory=_no_keys)
    copies: float = 0.0  # the share of the rows that repeated another
    counted: np.ndarray = dataclasses.field(default_factory=_no_keys)  # the `_counted` training keys
    # Left out of --valid and --test, because the run that --init_from names had seen them.
    unscored: np.ndarray = dataclasses.field(default_factory=_no_keys)
    # Whether inputs never repeat by chance, as recordings do not. Any that was trained on is then reused.
    are_unique: bool = False

    @classmethod
    def of(cls, keys: np.ndarray, held: np.ndarray | bool = False, are_unique: bool = False) -> "SplitKeys":
        held = np.broadcast_to(held, keys.shape)
        return cls() | cls(
            keys[~held], keys[held], _share_of_copies(keys), _counted(keys[~held]), are_unique=are_unique
        )

    def __or__(self, other: "SplitKeys") -> "SplitKeys":
        trained = _distinct(self.trained, other.trained)
        held_out = np.setdiff1d(_distinct(self.held_out, other.held_out), trained, assume_unique=True)
        counted = _distinct(self.counted, other.counted)
        copies = max(self.copies, other.copies)
        return SplitKeys(trained, held_out, copies, counted, other.unscored, other.are_unique)

    def are_new(self, keys: np.ndarray) -> np.ndarray:
        return ~(np.isin(keys, self.trained) | np.isin(keys, self.held_out))

    def are_reused_by(self, keys: np.ndarray) -> bool:
        """Whether more of these rows were trained on than in another sample of the same data."""
        distinct = _distinct(keys)
        shared, copies = np.isin(distinct, self.trained).sum(), max(self.copies, _share_of_copies(keys))
        if self.are_unique:
            return bool(shared)
        fewest = min(len(distinct), len(self.trained))
        # Copies explain any share of inputs, but not that each has as many copies on both sides.
        as_often = np.isin(_counted(keys), self.counted).sum()
        return as_often >= max(_MIN_SHARED, 0.9 * fewest) or is_beyond_chance(int(shared), fewest, copies)


def is_beyond_chance(shared: int, distinct: int, copies: float) -> bool:
    """Whether two samples share too many of the smaller one's `distinct` items to be independent.

    By Good and Turing, a new item is in a sample as often as one of the sample's own has a twin there. That
    is at most twice the share of `copies`. A tenth more allows for samples whose copies were removed, and
    the last term is three standard errors at most.
    """
    return shared >= _MIN_SHARED and shared > (0.1 + 2 * copies) * distinct + 1.5 * distinct**0.5


def _distinct(*keys: np.ndarray) -> np.ndarray:
    """In order. Asked for counts, NumPy sorts, which for hashes is far quicker than its hash table."""
    return np.unique(np.concatenate(keys), return_counts=True)[0]


def _counted(keys: np.ndarray) -> np.ndarray:
    """A hash of each distinct key together with its count."""
    distinct, counts = np.unique(keys, return_counts=True)
    return distinct + counts.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _share_of_copies(keys: np.ndarray) -> float:
    return 1 - len(_distinct(keys)) / max(1, len(keys))


class _Folding(dict[int, str | None]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str | None:
        letter = chr(code)
        ignored = letter.isspace() or unicodedata.category(letter) in _IGNORED_CATEGORIES
        return self.setdefault(code, None if ignored else letter)


_FOLDING = _Folding({0x2019: "'"})


def folded(text: str) -> str:
    """Without what some tokeniser ignores: case, spacing, accents and variant forms."""
    return unicodedata.normalize("NFKD", text).casefold().translate(_FOLDING)


def row_keys(inputs: Iterable[str | np.ndarray]) -> np.ndarray:
    """A 64-bit hash of each text or array, which its copies share. Runs store these, so it cannot change."""

    def content(value: str | np.ndarray) -> bytes:
        if isinstance(value, str) and value.isascii():  # The same as below, and several times as fast.
            return value.encode().lower().translate(None, _IGNORED_ASCII)
        if isinstance(value, str):
            return folded(value).encode(errors="surrogatepass")
        # Models read single precision, and adding zero makes -0.0 into 0.0.
        with np.errstate(over="ignore"):
            return (value.astype("<f4") + np.float32(0)).tobytes()

    digests = (hashlib.blake2b(content(value), digest_size=8).digest() for value in inputs)
    return np.frombuffer(b"".join(digests), "<u8")


def held_out_tenth(
    keys: np.ndarray, classes: Sequence[Collection[Hashable]], earlier: SplitKeys
) -> np.ndarray:
    """Marks the rows whose key is in the lowest tenth of all keys, unless `earlier` gave it a side.

    A class with no other row gets its highest key back. If that marks nothing, the lowest key that training
    can spare is marked, if there is one.
    """
    free = ~np.isin(keys, earlier.trained)
    held_before = np.isin(keys, earlier.held_out)
    held = free & (held_before | (keys < _TENTH))
    order = np.lexsort((keys, ~held_before))

    in_training = {name for row in np.flatnonzero(~held).tolist() for name in classes[row]}
    for row in order[held[order]][::-1]:
        if not in_training.issuperset(classes[row]):
            copies = np.flatnonzero(keys == keys[row])
            held[copies] = False
            in_training.update(*(classes[copy] for copy in copies.tolist()))
    if held.any():
        return held

    keys_of: dict[Hashable, set[int]] = {}
    for key, names in zip(keys.tolist(), classes, strict=True):
        for name in names:
            keys_of.setdefault(name, set()).add(key)
    needed = np.array([each.pop() for each in keys_of.values() if len(each) == 1], np.uint64)
    spare = order[(free & ~np.isin(keys, needed))[order]]
    return keys == keys[spare[0]] if len(spare) else held
