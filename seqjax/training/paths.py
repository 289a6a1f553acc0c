"""Parameter paths, such as `reader.recurrent_0.weights.bias`, and the patterns that choose among them."""

import collections
import fnmatch
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from seqjax.errors import UsageError


def path_name(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator=".")


def by_path(tree: Any) -> collections.OrderedDict[str, Any]:
    """The leaves. JAX would sort a plain dict, and so change the rounding of sums over them."""
    named: collections.OrderedDict[str, Any] = collections.OrderedDict()
    for key_path, leaf in jax.tree.leaves_with_path(tree):
        if (path := path_name(key_path)) in named:
            raise UsageError(f"two parameters have the path {path}. Take the dot out of one's key")
        named[path] = leaf
    return named


def map_by_path(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`jax.tree.map`, with each leaf's path as a first argument."""
    return jax.tree.map_with_path(lambda keys, *leaves: function(path_name(keys), *leaves), tree, *others)


def matches(path: str, patterns: Iterable[str]) -> bool:
    """A pattern is a glob for one or more whole parts in a row. A leading dot ties it to the first part."""
    return any(
        fnmatch.fnmatchcase(f".{path}.", f"{pattern}.*" if pattern.startswith(".") else f"*.{pattern}.*")
        for pattern in patterns
    )


def numbers_by_pattern(flag: str, items: Sequence[str]) -> list[tuple[str, float]]:
    """From the `pattern=number` items of that flag."""
    pairs = []
    for item in items:
        pattern, _, text = (part.strip() for part in item.rpartition("="))
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not (pattern and 0 <= number < math.inf):
            raise UsageError(f"--{flag}={item}: expected pattern=number, with a number that is at least 0")
        pairs.append((pattern, number))
    return pairs


def number_for(path: str, pairs: Sequence[tuple[str, float]], default: float) -> float:
    """That of the last pattern that matches."""
    return next((number for pattern, number in reversed(pairs) if matches(path, [pattern])), default)
