"""A model for the adding and copying problems: it reads a sequence, and answers at its last steps."""

from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from seqjax.interop.linen import Recurrent
from seqjax.layers import Stack
from seqjax.models.base import Network


class Recall(Network):
    stack: Stack
    answers: int
    outputs: int
    implementation: str = "auto"

    @nn.compact
    def __call__(self, xs: ArrayLike, *, deterministic: bool = True) -> Any:
        """From `[B, T, D]` to `[B, answers, outputs]`."""
        ys: jax.Array = Recurrent(self.stack, name="recurrent")(
            xs, deterministic=deterministic, implementation=self.implementation
        )[1]
        return nn.Dense(self.outputs, name="output")(ys[:, -self.answers :])
