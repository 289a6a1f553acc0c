"""The base of a task that learns from a table, whose columns hold texts or the paths of files."""

from seqjax.data.batching import Ragged
from seqjax.data.media import FileKind
from seqjax.tasks.base import Plot
from seqjax.tasks.table.config import Config, Format, column
from seqjax.tasks.table.inference import TrainedModel
from seqjax.tasks.table.rows import Rows
from seqjax.tasks.table.split import Split
from seqjax.tasks.table.task import Task

__all__ = [
    "Config",
    "FileKind",
    "Format",
    "Plot",
    "Ragged",
    "Rows",
    "Split",
    "Task",
    "TrainedModel",
    "column",
]
