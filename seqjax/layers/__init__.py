"""The layers that are not cells. Like cells they hold no arrays; `unroll` runs them."""

from seqjax import cells
from seqjax.cells.layer import Context, Layer, Runner
from seqjax.cells.serialising import register_tuples
from seqjax.layers.attention import Attention
from seqjax.layers.bidirectional import Bidirectional, Directions
from seqjax.layers.block import Block
from seqjax.layers.causal_conv import CausalConv
from seqjax.layers.fusing import pointwise, stepwise
from seqjax.layers.gated_deltanet import GatedDeltaNet
from seqjax.layers.mamba import Mamba
from seqjax.layers.mlstm import MLSTM
from seqjax.layers.stack import Stack, dropout

register_tuples(__name__)

# All that --cell names.
BY_NAME: dict[str, type[Layer]] = {
    **cells.BY_NAME,
    "mamba": Mamba,
    "mlstm": MLSTM,
    "gated_deltanet": GatedDeltaNet,
    "attention": Attention,
}

__all__ = [
    "MLSTM",
    "Attention",
    "Bidirectional",
    "Block",
    "CausalConv",
    "Context",
    "Directions",
    "GatedDeltaNet",
    "Layer",
    "Mamba",
    "Runner",
    "Stack",
    "dropout",
    "pointwise",
    "stepwise",
]
