"""Sequence to sequence: `train` a translator, then `load` it to translate and to score."""

from seqjax.data.io.row_settings import FileFormat
from seqjax.decoding import SearchConfig
from seqjax.tasks.translator.config import Config
from seqjax.tasks.translator.inference import TrainedModel
from seqjax.tasks.translator.task import Task

train, load = Task.train, Task.load

__all__ = ["Config", "FileFormat", "SearchConfig", "Task", "TrainedModel", "load", "train"]
