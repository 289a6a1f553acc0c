"""The cell protocol and the built-in cells."""

from seqjax.cells.base import Cell
from seqjax.cells.elman import Elman
from seqjax.cells.gru import GRU
from seqjax.cells.lstm import LSTM

__all__ = ["GRU", "LSTM", "Cell", "Elman"]
