"""The cell protocol and the built-in cells."""

from seqjax.cells.base import Cell
from seqjax.cells.elman import Elman
from seqjax.cells.gru import GRU
from seqjax.cells.layer_norm_lstm import LayerNormLSTM
from seqjax.cells.lstm import LSTM
from seqjax.cells.marks import no_decay
from seqjax.cells.min_gru import MinGRU
from seqjax.cells.mogrifier import MogrifierLSTM
from seqjax.cells.precision import mixed_precision
from seqjax.cells.zoneout_lstm import ZoneoutLSTM

# As --cell names them.
BY_NAME: dict[str, type[Cell]] = {
    "elman": Elman,
    "gru": GRU,
    "lstm": LSTM,
    "layer_norm_lstm": LayerNormLSTM,
    "min_gru": MinGRU,
    "mogrifier": MogrifierLSTM,
    "zoneout_lstm": ZoneoutLSTM,
}

__all__ = [
    "GRU",
    "LSTM",
    "Cell",
    "Elman",
    "LayerNormLSTM",
    "MinGRU",
    "MogrifierLSTM",
    "ZoneoutLSTM",
    "mixed_precision",
    "no_decay",
]
