"""The fused implementation: the built-in cells' whole time loop, forward and backward, in C++ on a CPU."""

from typing import Any

import jax

from seqjax.cells.base import Cell, Params
from seqjax.kernels import tuning
from seqjax.kernels.fused import library
from seqjax.kernels.fused.call import cell_kind, unwrapped


def unsupported_reason(
    cell: Cell, params: Params, shape: tuple[Any, ...], return_carries: bool
) -> str | None:
    """Why the kernel cannot run `cell` on inputs of this shape, whether or not it is installed."""
    if return_carries:
        return "it does not take return_carries"
    if (platform := tuning.default_platform()) != "cpu":
        return f"it runs only on a CPU, and the default device is a {platform}"
    if cell_kind(cell) is None:
        return f"it has only Elman, GRU and LSTM, and not {type(cell).__name__}"
    types = {str(jax.typeof(leaf).dtype) for leaf in jax.tree.leaves(params)} | {
        str(unwrapped(cell).dtype or "float32")
    }
    if types != {"float32"}:
        return f"it computes only in float32, and this call has {', '.join(sorted(types - {'float32'}))}"
    if any(map(jax.export.is_symbolic_dim, shape)):
        return "it needs sizes that are known"
    return None


def build_error() -> str | None:
    """Why the compiled library cannot be used."""
    try:
        library.instruction_set()
    except library.Unavailable as error:
        return str(error)
    return None
