"""`seqjax report`"""

import io
import sys

from seqjax.experiments.command import command
from seqjax.studies import ReportConfig, report


@command("report")
def main(config: ReportConfig) -> None:
    """Prints a table of runs: the settings that differ, and their scores with standard deviations over seeds.

    seqjax report runs/a runs/b, or a sweep, or a folder of runs, or benchmark files from different devices.
    seqjax report SWEEP --by=cell --output_format=latex --plot=cells.pdf gives a paper's table and figure.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name need not be UTF-8.
    sys.stdout.write(report(config))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
