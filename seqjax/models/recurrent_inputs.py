"""Finding a Linen model's recurrent layers, and what they are given."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import numpy as np

from seqjax.cells.base import Params
from seqjax.errors import UsageError
from seqjax.interop.linen import Recurrent
from seqjax.layers import Stack


def recurrent_inputs(apply: Callable[[], Any]) -> tuple[Stack, Params, np.ndarray]:
    """Of the first `Recurrent` that `apply` calls: its layers, their weights and their inputs `[B, T, D]`."""
    found: list[Any] = []

    def watch(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        if isinstance(module := context.module, Recurrent) and context.method_name == "__call__":
            xs = arguments[0] if arguments else options["xs"]
            found.append((module.layer, module.get_variable("params", "weights"), xs))
        return call(*arguments, **options)

    with nn.intercept_methods(watch):
        apply()
    if not (found and hasattr(found[0][2], "shape")):
        raise UsageError("the run's model calls no seqjax.interop.linen.Recurrent on an array to look into")
    layer, weights, xs = found[0]
    stack, weights = (layer, weights) if isinstance(layer, Stack) else (Stack([layer]), (weights,))
    return stack, weights, np.asarray(xs, np.float32).reshape(-1, *xs.shape[-2:])
