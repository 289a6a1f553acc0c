"""A table and a plot of runs, sweeps or benchmark files."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seqjax.errors import UsageError
from seqjax.pictures import PICTURE_FILE, check_picture, save_picture
from seqjax.settings import Settings, setting
from seqjax.studies import run_plots
from seqjax.studies.benchmarks import Benchmarks
from seqjax.studies.collecting import collect
from seqjax.studies.comparison import Comparison
from seqjax.studies.cross_table import CrossTable
from seqjax.studies.run_table import RunTable
from seqjax.studies.tables import GROUP, STYLES, checked_columns, render

_PLOT_WRITER = "seqjax report --plot"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportConfig(Settings):
    runs: tuple[str, ...] = setting(
        (),
        "Runs, sweeps or folders of them; or else benchmark files. They may also stand without the flag.",
        is_path=True,
        required=True,
        positional=True,
    )
    by: tuple[str, ...] = setting(
        (),
        "A row for each value of these settings, with the other settings that were best on validation data.",
    )
    across: str | None = setting(
        None,
        "With --by, a two-way table: a column for each value of this setting, which shows the scores in "
        "--columns. --plot then draws bars.",
        excludes=("against",),
    )
    metrics: tuple[str, ...] = setting(
        (), "The metrics to show. The first ranks and is drawn. Default: all but baselines."
    )
    columns: tuple[str, ...] = setting(
        (),
        "The columns to show, in order: any settings, scores such as valid_loss, run, parameters and so on.",
    )
    output_format: str = setting("table", "How the table is written.", choices=STYLES)
    plot: str | None = setting(
        None, f"Draw the learning curves, by step and by time, in {PICTURE_FILE}.", is_path=True
    )
    against: tuple[str, ...] = setting(
        (), "Plot the validation score against these settings, or against parameters, in place of the curves."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.against and not self.plot:
            raise UsageError("--against is for a plot; give --plot=FILE.pdf")
        if self.across and (not self.by or self.across in self.by):
            raise UsageError(
                f"--across={self.across} gives the columns; name another setting in --by for the rows"
            )


def report(config: ReportConfig) -> str:
    """Returns the table, and draws any plot."""
    if config.plot:
        check_picture(config.plot, _PLOT_WRITER)
    paths = list(dict.fromkeys(map(Path, config.runs)))
    if missing := [path for path in paths if not path.exists()]:
        raise UsageError(f"{missing[0]} does not exist")
    if all(path.is_file() for path in paths):
        if config.by or config.against:
            raise UsageError(
                f"--{'by' if config.by else 'against'} is for runs, and these are benchmark files"
            )
        benchmarks = Benchmarks(paths, config.metrics)
        return _write(config, benchmarks, benchmarks.draw)
    if stray := [path for path in paths if path.is_file()]:
        raise UsageError(f"{stray[0]} is a file, among directories. Give either runs or benchmark files")
    by = [*config.by, *filter(None, [config.across])]
    comparison = Comparison(
        collect(paths), config.metrics, by, [*config.columns, *config.against], config.across
    )
    runs = RunTable(comparison, config.output_format == "latex")
    if config.across:
        crossed = CrossTable(comparison, runs, config.columns)
        table = _write(dataclasses.replace(config, columns=()), crossed, crossed.draw)
    else:
        table = _write(config, runs, lambda: run_plots.draw(comparison, config.against))
    for warning in runs.warnings():
        _log.warning("%s", warning)
    return table


def _write(config: ReportConfig, subject: Benchmarks | RunTable | CrossTable, draw: Callable[[], Any]) -> str:
    rows, columns = subject.table()
    if config.columns:  # Without the last two, a row could pass for what it is not.
        columns = [
            *checked_columns(config.columns, rows, columns),
            *filter(columns.__contains__, (GROUP, "status")),
        ]
    if config.plot:
        save_picture(config.plot, draw(), _PLOT_WRITER)
    if config.output_format not in ("csv", "latex"):
        return render(rows, columns, config.output_format, subject.notes())
    for note in subject.notes():  # Such a file holds the table alone.
        _log.info("%s", note)
    return render(rows, columns, config.output_format)
