"""What is exported: a function of named arrays."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import Carry


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """A model as it is exported.

    Attributes:
      function: from a dict like `inputs` to a dict or a named tuple of outputs. If there is a `carry`, it
        takes that too, and returns the next one before the outputs.
      inputs: an example batch, by name.
      carry: the state that a stream starts from, for one row.
      facts: what else the caller must know, such as a special token. It suits JSON.
    """

    function: Callable[..., Any]
    inputs: Mapping[str, Any]
    carry: Carry = None
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """From the inputs and the carry's arrays to the outputs and the next carry's, in that order."""
        given = {name: arrays[name] for name in self.inputs}
        if carry := [arrays[name] for name in self.initial_carry]:
            after, found = self.function(given, jax.tree.unflatten(jax.tree.structure(self.carry), carry))
        else:
            after, found = None, self.function(given)
        found = found._asdict() if hasattr(found, "_asdict") else found
        return collections.OrderedDict(found | named(after, "next_carry"))

    @property
    def initial_carry(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(x) for name, x in named(self.carry, "carry").items()}

    def arrays(self, rows: int) -> dict[str, np.ndarray]:
        """So many rows of the example and of the initial carry, in JAX's types."""

        def resized(x: np.ndarray) -> np.ndarray:
            x = x.take(np.arange(rows), 0, mode="wrap") if x.ndim else x
            return x.astype(jax.dtypes.canonicalize_dtype(x.dtype))

        return {name: resized(np.asarray(x)) for name, x in {**self.inputs, **self.initial_carry}.items()}


def named(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Each array by its dotted path."""
    return {
        ".".join(filter(None, (prefix, jax.tree_util.keystr(path, simple=True, separator=".")))): x
        for path, x in jax.tree.leaves_with_path(tree)
    }
