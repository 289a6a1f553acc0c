"""Time series: `train` a forecaster, then `load` it to continue a series and to score."""

from seqjax.data.io.row_settings import TableFormat
from seqjax.data.series.schema import TimeFormat
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.inference import TrainedModel
from seqjax.tasks.forecaster.task import Task

train, load = Task.train, Task.load

__all__ = ["Config", "TableFormat", "Task", "TimeFormat", "TrainedModel", "load", "train"]
