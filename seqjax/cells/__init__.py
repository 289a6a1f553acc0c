"""The cell protocol and the built-in cells."""

from seqjax.cells.base import Cell
from seqjax.cells.elman import Elman
from seqjax.cells.gru import GRU
from seqjax.cells.layer_norm_lstm import LayerNormLSTM
from seqjax.cells.lru import LRU
from seqjax.cells.lstm import LSTM
from seqjax.cells.marks import no_decay
from seqjax.cells.matrix import MatrixCell, MatrixForm
from seqjax.cells.min_gru import MinGRU
from seqjax.cells.mogrifier import MogrifierLSTM
from seqjax.cells.precision import mixed_precision
from seqjax.cells.rglru import RGLRU
from seqjax.cells.serialising import register_tuples
from seqjax.cells.slstm import SLSTM
from seqjax.cells.zoneout_lstm import ZoneoutLSTM

register_tuples(__name__)

# As --cell names them. `seqjax.layers.BY_NAME` adds the layers that are no cells.
BY_NAME: dict[str, type[Cell]] = {
    "elman": Elman,
    "gru": GRU,
    "lstm": LSTM,
    "layer_norm_lstm": LayerNormLSTM,
    "min_gru": MinGRU,
    "mogrifier": MogrifierLSTM,
    "zoneout_lstm": ZoneoutLSTM,
    "lru": LRU,
    "rglru": RGLRU,
    "slstm": SLSTM,
}

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "RGLRU",
    "SLSTM",
    "Cell",
    "Elman",
    "LayerNormLSTM",
    "MatrixCell",
    "MatrixForm",
    "MinGRU",
    "MogrifierLSTM",
    "ZoneoutLSTM",
    "mixed_precision",
    "no_decay",
]
