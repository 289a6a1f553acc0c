"""A model's recurrent layers with sample inputs, for `analyze` to probe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from seqjax.cells.base import Params
from seqjax.layers import Stack


class ProbeInputs(NamedTuple):
    stack: Stack
    params: Params
    xs: Any  # [B, T, D]
    labels: Sequence[str]  # for the steps of the first row
    resets: Any = None  # [B, T], if the model resets its state within a row
