"""A model's recurrent layers with sample inputs, for `analyze` to probe."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from seqjax.cells.base import Params
from seqjax.layers import Stack


@dataclasses.dataclass(frozen=True, eq=False)
class ProbeInputs:
    stack: Stack
    params: Params
    xs: Any  # [B, T, D]
    labels: Sequence[str]  # for the steps of the first row
    resets: Any = None  # [B, T], if the model resets its state within a row

    def __iter__(self) -> Iterator[Any]:
        """What every model has."""
        return iter((self.stack, self.params, self.xs, self.labels))
