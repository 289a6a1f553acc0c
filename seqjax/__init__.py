"""Recurrent networks in JAX: pure-function cells, a fast scan and a fused CPU kernel.

Shapes, throughout: `B` batch, `T` time, `D` input features, `H` hidden units, `V` vocabulary.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqjax import interop, testing
    from seqjax.cells import (
        GRU,
        LRU,
        LSTM,
        RGLRU,
        SLSTM,
        Cell,
        Elman,
        LayerNormLSTM,
        MatrixCell,
        MatrixForm,
        MinGRU,
        MogrifierLSTM,
        ZoneoutLSTM,
    )
    from seqjax.cells.marks import no_decay
    from seqjax.cells.precision import mixed_precision
    from seqjax.data.batching import LazyRows
    from seqjax.errors import UsageError
    from seqjax.layers import (
        MLSTM,
        Attention,
        Bidirectional,
        Block,
        CausalConv,
        GatedDeltaNet,
        Layer,
        Mamba,
        Stack,
    )
    from seqjax.plan import which_implementation
    from seqjax.runs import export, load, train
    from seqjax.scan import unroll
    from seqjax.settings import setting
    from seqjax.streaming import stream
    from seqjax.training.config import RecurrentTrainingConfig, TrainingConfig
    from seqjax.training.task import Task

__version__ = "0.2.0"

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "MLSTM",
    "RGLRU",
    "SLSTM",
    "Attention",
    "Bidirectional",
    "Block",
    "CausalConv",
    "Cell",
    "Elman",
    "GatedDeltaNet",
    "Layer",
    "LayerNormLSTM",
    "LazyRows",
    "Mamba",
    "MatrixCell",
    "MatrixForm",
    "MinGRU",
    "MogrifierLSTM",
    "RecurrentTrainingConfig",
    "Stack",
    "Task",
    "TrainingConfig",
    "UsageError",
    "ZoneoutLSTM",
    "export",
    "interop",
    "load",
    "mixed_precision",
    "no_decay",
    "setting",
    "stream",
    "testing",
    "train",
    "unroll",
    "which_implementation",
]

# A name is imported when it is first used, so that the command line can answer without JAX.
_MODULES = ("cells", "layers", "plan", "scan", "streaming", "runs")
_TRAINING = ("errors", "settings", "data.batching", "training.config", "training.task")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("interop", "testing", *_MODULES):
            return importlib.import_module(f"seqjax.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'seqjax' has no attribute {name!r}")
        modules = (vars(importlib.import_module(f"seqjax.{module}")) for module in (*_MODULES, *_TRAINING))
        return globals().setdefault(name, next(names[name] for names in modules if name in names))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
