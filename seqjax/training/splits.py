"""A split or a batch: a pytree whose leaves have the rows first.

A leaf is an array, or any object with a length whose `[rows]` reads those rows. All rows share a scalar.
"""

import dataclasses
import hashlib
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from seqjax.errors import UsageError, described

_log = logging.getLogger(__name__)

_BYTES_AT_ONCE = 2**26
_SAMPLED_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Source:
    """The data that one flag gave, before anything was held out of it."""

    name: str  # for messages; empty if no flag gave it
    sha256: str  # of the content as read, which a resume compares
    files: Mapping[str, str]  # the sha256 of each file's bytes


def has_rows(leaf: Any) -> bool:
    return bool(getattr(leaf, "ndim", hasattr(leaf, "__len__")))


def count_rows(split: Any) -> int:
    return len(next(filter(has_rows, jax.tree.leaves(split))))


def take(split: Any, rows: np.ndarray | slice | int) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows] if has_rows(leaf) else leaf, split)


def in_batches(split: Any, size: int) -> Iterator[np.ndarray]:
    """The rows of each batch, in order. The last may be smaller."""
    count = count_rows(split)
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def checked_splits(found: Any, method: str, needed: Collection[str]) -> dict[str, Any]:
    if not (isinstance(found, Mapping) and all(name in found for name in needed)):
        names = " and ".join(f'"{name}"' for name in needed)
        raise UsageError(f"{method} returned {described(found)}; expected a dict of splits that has {names}")
    if wrong := [name for name in found if not isinstance(name, str) or name == "step"]:
        raise UsageError(f"{method} returned a split named {wrong[0]!r}; give it another name")
    checked = {name: checked_split(split, method, f"[{name!r}]") for name, split in found.items()}
    for path, leaf in jax.tree.leaves_with_path(checked):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" and leaf.size and np.isnan(leaf.min()):
            _log.warning(
                "%s returned NaN in %s. Unless the loss masks it, the run diverges.",
                method,
                jax.tree_util.keystr(path),
            )
    return checked


def checked_split(split: Any, method: str, place: str = "", scalars: bool = False) -> Any:
    """With NumPy's arrays in place of those of other libraries."""
    counts: dict[int, str] = {}

    def check(path: Any, leaf: Any) -> Any:
        name = place + jax.tree_util.keystr(path)
        where = f" as {name}" if name else ""
        if hasattr(leaf, "__array__") or (scalars and isinstance(leaf, int | float)):
            leaf = leaf if isinstance(leaf, np.ndarray) else np.asarray(leaf)
            is_usable = leaf.dtype.kind in "biufcV" and not leaf.dtype.names and (scalars or leaf.ndim)
        else:
            is_usable = hasattr(leaf, "__len__") and hasattr(leaf, "__getitem__")
        if not is_usable or isinstance(leaf, str | bytes):
            raise UsageError(
                f"{method} returned {described(leaf)}{where}; expected an array of numbers with the rows "
                "first"
            )
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.size:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            if limits.dtype != leaf.dtype and not limits.min <= leaf.min() <= leaf.max() <= limits.max:
                raise UsageError(
                    f"{method} returned {described(leaf)}{where}, with numbers that JAX's {limits.dtype} "
                    "cannot hold. Shift or renumber them"
                )
        if has_rows(leaf):
            counts.setdefault(len(leaf), where)
        return leaf

    split = jax.tree.map_with_path(check, split)
    if len(counts) > 1:
        sizes = " and ".join(f"{count:,} rows{where}" for count, where in [*counts.items()][:2])
        raise UsageError(f"{method} returned {sizes}; expected as many in each array")
    if not any(counts):
        raise UsageError(f"{method} returned no rows{f' as {place}' if place else ''}")
    return split


def source_of(split: Any) -> Source:
    """Of every row of an array. An object that reads its rows is known by some that are spread over it."""
    digest, count = hashlib.sha256(), count_rows(split)
    sample = np.unique(np.linspace(0, count - 1, _SAMPLED_ROWS).astype(int))
    split = jax.tree.map(lambda leaf: leaf if isinstance(leaf, np.ndarray) else leaf[sample], split)
    for path, leaf in jax.tree.leaves_with_path(split):
        array = np.atleast_1d(leaf)
        digest.update(repr((jax.tree_util.keystr(path), count, array.shape, array.dtype.name)).encode())
        for part in np.array_split(array, 1 + array.nbytes // _BYTES_AT_ONCE):
            digest.update(part.tobytes())
    return Source("", digest.hexdigest(), {})
