"""Sequence classification: `train` a model on labelled rows, then `load` it to score or label others."""

from seqjax.data.io.row_settings import FileFormat
from seqjax.tasks.classifier.config import Config
from seqjax.tasks.classifier.task import train
from seqjax.tasks.classifier.trained import TrainedModel, load

METRICS = ("loss", "accuracy", "macro_f1")

__all__ = ["Config", "FileFormat", "TrainedModel", "load", "train"]
