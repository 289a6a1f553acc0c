"""Sequence classification: `train` a model on labelled rows, then `load` it to score or label others."""

from seqjax.data.io.row_settings import FileFormat
from seqjax.tasks.classifier.config import Config
from seqjax.tasks.classifier.inference import TrainedModel
from seqjax.tasks.classifier.task import Task

train, load = Task.train, Task.load

__all__ = ["Config", "FileFormat", "Task", "TrainedModel", "load", "train"]
