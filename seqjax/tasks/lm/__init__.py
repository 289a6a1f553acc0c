"""Language modelling: `train` a model on text, then `load` it to score text or to write some."""

from seqjax.models.sampling import SamplingConfig
from seqjax.tasks.lm.config import Config
from seqjax.tasks.lm.dynamic import DynamicConfig
from seqjax.tasks.lm.inference import Inputs, TrainedModel
from seqjax.tasks.lm.task import Task

train, load = Task.train, Task.load

__all__ = ["Config", "DynamicConfig", "Inputs", "SamplingConfig", "Task", "TrainedModel", "load", "train"]
