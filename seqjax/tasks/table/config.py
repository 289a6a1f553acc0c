"""The flags of a task that learns from a table."""

import dataclasses
from typing import Any

from seqjax.data.io.row_settings import TextTable
from seqjax.settings import Section, setting
from seqjax.tasks.base import DataConfig, data_setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format(TextTable):
    """What may differ from one table to the next. A subclass adds a `column` for each of the task's."""


def column(holding: str, usual: str) -> Any:
    """The field `<usual>_column`, which gives that column another name."""
    help = f"The column that holds {holding}. Default: the run's own, or one named {usual}."
    return setting(None, help, defines_result=False, section=Section.FILES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(DataConfig, Format):
    train: tuple[str, ...] = data_setting(
        "Tables in CSV, TSV, JSON Lines or Parquet, with commas between. Paths in one are relative to it."
    )
    valid: tuple[str, ...] = data_setting("Validation tables. Default: the rows of a tenth of the inputs.")
    dataset: None = dataclasses.field(default=None, init=False, repr=False)  # There are no named ones.
