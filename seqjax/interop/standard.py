"""The three cells that other libraries have too."""

from typing import Any

from seqjax.cells import GRU, LSTM, Elman
from seqjax.cells.base import Params
from seqjax.cells.shapes import check_params

GATES: dict[type, int] = {Elman: 1, GRU: 3, LSTM: 4}


def check_standard(cell: Any, params: Params, library: str) -> None:
    """Raises unless `library` has a cell that can compute the same function."""
    if type(cell) not in GATES:
        raise ValueError(f"{library} has no cell like {type(cell).__name__}; expected an Elman, GRU or LSTM")
    if isinstance(cell, GRU) and not cell.reset_after:
        raise ValueError(
            f"this GRU resets its state before the recurrent product, and that of {library} after it. No "
            "weights make the two the same function: train with reset_after=True"
        )
    if cell.dtype is not None and cell.dtype.itemsize < 4:
        raise ValueError(
            f"this cell rounds its products' operands to {cell.dtype}, which {library} does in other places. "
            "Convert a copy of it with dtype=None"
        )
    if not hasattr(params, "w_input"):
        raise ValueError(f"params is a {type(params).__name__}; expected what {cell}.init gives")
    check_params(cell, params, "inputs", len(params.w_input))
