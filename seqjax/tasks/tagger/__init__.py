"""A tag for each word: `train` a tagger, then `load` it to tag and to score."""

from seqjax.tasks.tagger.config import Config
from seqjax.tasks.tagger.inference import TrainedModel
from seqjax.tasks.tagger.task import Task

train, load = Task.train, Task.load

__all__ = ["Config", "Task", "TrainedModel", "load", "train"]
