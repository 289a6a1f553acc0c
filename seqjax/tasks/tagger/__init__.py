"""A tag for each word: `train` a tagger, then `load` it to tag and to score."""

from seqjax.tasks.tagger.config import Config
from seqjax.tasks.tagger.task import train
from seqjax.tasks.tagger.trained import TrainedModel, load

METRICS = ("accuracy", "loss", "span_f1", "span_precision", "span_recall")

__all__ = ["Config", "TrainedModel", "load", "train"]
