"""Bridges to other libraries. `seqjax.interop.linen` imports Flax, so it is imported only by name."""

from seqjax.interop.pytorch import from_torch

__all__ = ["from_torch"]
