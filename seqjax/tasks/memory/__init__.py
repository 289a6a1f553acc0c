"""Synthetic memory problems: `train` a model on one, then `load` it to try other sequences."""

from seqjax.tasks.memory.config import Config
from seqjax.tasks.memory.inference import TrainedModel
from seqjax.tasks.memory.task import Task

train, load = Task.train, Task.load

__all__ = ["Config", "Task", "TrainedModel", "load", "train"]
