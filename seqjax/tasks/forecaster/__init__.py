"""Time series: `train` a forecaster, then `load` it to continue a series and to score."""

from seqjax.data.io.row_settings import TableFormat
from seqjax.data.series.schema import TimeFormat
from seqjax.tasks.forecaster.config import Config
from seqjax.tasks.forecaster.task import train
from seqjax.tasks.forecaster.trained import TrainedModel, load

METRICS = ("loss", "mse", "mae", "mse_original", "mae_original", "interval_width", "smape")

__all__ = ["Config", "TableFormat", "TimeFormat", "TrainedModel", "load", "train"]
