"""Recurrent networks in JAX: pure-function cells, a tuned scan and a fused CPU kernel.

Shapes, throughout: `B` batch, `T` time, `D` input features, `H` hidden units, `V` vocabulary.
"""

from seqjax import interop, testing
from seqjax.cells import GRU, LSTM, Cell, Elman, LayerNormLSTM, MinGRU, MogrifierLSTM
from seqjax.evaluators import which_implementation
from seqjax.layers import Bidirectional, Stack
from seqjax.loading import load
from seqjax.scan import unroll

__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LSTM",
    "Bidirectional",
    "Cell",
    "Elman",
    "LayerNormLSTM",
    "MinGRU",
    "MogrifierLSTM",
    "Stack",
    "interop",
    "load",
    "testing",
    "unroll",
    "which_implementation",
]
