"""A table and a plot of runs, sweeps or benchmark files."""

import dataclasses
from pathlib import Path

from seqjax.errors import UsageError
from seqjax.pictures import PICTURE_FILE, check_picture, save_picture
from seqjax.settings import Settings, setting
from seqjax.studies.benchmarks import Benchmarks
from seqjax.studies.comparison import Comparison
from seqjax.studies.summaries import Summary, summaries
from seqjax.studies.tables import PLOT_WRITER, render


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportConfig(Settings):
    runs: tuple[str, ...] = setting(
        (),
        "Runs, sweeps or folders of them; or else benchmark files. They may also stand without the flag.",
        is_path=True,
        required=True,
        positional=True,
    )
    metrics: tuple[str, ...] = setting(
        (), "The metrics to show. The first ranks and is drawn. Default: all but baselines."
    )
    output_format: str = setting("table", "How the table is written.", choices=("table", "markdown", "csv"))
    plot: str | None = setting(
        None, f"Draw the curves, by step and by time, in {PICTURE_FILE}.", is_path=True
    )


def report(config: ReportConfig) -> str:
    """Returns the table, and draws any plot."""
    if config.plot:
        check_picture(config.plot, PLOT_WRITER)
    paths = list(dict.fromkeys(map(Path, config.runs)))
    subject: Benchmarks | Comparison
    if missing := [path for path in paths if not path.exists()]:
        raise UsageError(f"{missing[0]} does not exist")
    if all(path.is_file() for path in paths):
        subject = Benchmarks(paths, config.metrics)
    elif stray := [path for path in paths if path.is_file()]:
        raise UsageError(f"{stray[0]} is a file, among directories. Give either runs or benchmark files")
    else:
        runs: dict[Path, Summary] = {}
        for run in (run for path in paths for run in summaries(path)):
            runs.setdefault(run.path.resolve(), run)
        if not runs:
            raise UsageError(f"{paths[0]} has no trial yet")
        subject = Comparison(list(runs.values()), config.metrics)
    if config.plot:
        save_picture(config.plot, subject.draw(), PLOT_WRITER)
    table = render(*subject.table(), config.output_format)
    note = subject.note() if isinstance(subject, Comparison) and config.output_format != "csv" else None
    return f"{table}\n{note}\n" if note else table
