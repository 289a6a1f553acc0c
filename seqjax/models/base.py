"""What every task's network shares: its precision."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from seqjax.cells.precision import mixed_precision


class Network(nn.Module, kw_only=True):
    """Its methods run under `mixed_precision(dtype)`, so that all who use it compute what training did."""

    dtype: str = "float32"

    def __init_subclass__(cls, **options: Any) -> None:
        for name, method in list(vars(cls).items()):
            is_public = name == "__call__" or not (name.startswith("_") or name == "setup")
            if is_public and inspect.isfunction(method) and not hasattr(method, "nowrap"):
                setattr(cls, name, _in_its_precision(method))
        super().__init_subclass__(**options)


def _in_its_precision(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Network, *arguments: Any, **options: Any) -> Any:
        # The initial weights do not depend on the precision.
        with mixed_precision("float32" if self.scope and self.is_initializing() else self.dtype):
            return method(self, *arguments, **options)

    return call
