"""Sequence to sequence: `train` a translator, then `load` it to translate and to score."""

from seqjax.data.io.row_settings import FileFormat
from seqjax.tasks.translator.config import Config, SearchConfig
from seqjax.tasks.translator.task import train
from seqjax.tasks.translator.trained import TrainedModel, load

METRICS = ("loss", "perplexity", "bits_per_character", "bleu", "chrf")
METRIC_NEEDS = {"bleu": "sacrebleu", "chrf": "sacrebleu"}

__all__ = ["Config", "FileFormat", "SearchConfig", "TrainedModel", "load", "train"]
