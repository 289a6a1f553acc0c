"""The adding and copying problems: `train` a cell on one, then `load` it to try other sequences."""

from seqjax.tasks.memory.config import Config
from seqjax.tasks.memory.task import train
from seqjax.tasks.memory.trained import TrainedModel, load

METRICS = ("loss", "mse", "accuracy")

__all__ = ["Config", "TrainedModel", "load", "train"]
