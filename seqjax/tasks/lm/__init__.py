"""Language modelling: `train` a model on text, then `load` it to score text or to write some."""

from seqjax.models.sampling import SamplingConfig
from seqjax.tasks.lm.config import Config
from seqjax.tasks.lm.dynamic import DynamicConfig
from seqjax.tasks.lm.task import train
from seqjax.tasks.lm.trained import Inputs, TrainedModel, load

METRICS = ("loss", "perplexity", "bits_per_character")

__all__ = ["Config", "DynamicConfig", "Inputs", "SamplingConfig", "TrainedModel", "load", "train"]
