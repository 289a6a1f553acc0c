"""`seqjax benchmark`"""

import dataclasses
import logging
import sys
from pathlib import Path

from seqjax import benchmark
from seqjax.benchmark import offline, report
from seqjax.errors import UsageError
from seqjax.experiments.command import command
from seqjax.outputs import check_output, save_json
from seqjax.settings import Settings, setting
from seqjax.training.run_directory import RunDirectory

_WRITER = "seqjax benchmark"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    output: str | None = setting(
        None,
        "The JSON file; the plot goes beside it. Default: runs/benchmark-<timestamp>.json.",
        is_path=True,
    )
    plot: bool = setting(True, "Draw the plot.")


# It times what a program that imports seqjax gets, compilation included.
@command("benchmark", tuned=False)
def main(config: benchmark.Config, output: Output) -> None:
    """Times recurrent layers, or whole training steps, beside Flax and PyTorch.

    It checks that all compute the same function, prints a table, and writes JSON and a plot.
    With --compile_for it reports kernel launches, memory and compile time for a GPU instead.
    """
    path = Path(output.output or f"{RunDirectory.named_by_time('benchmark').path}.json")
    if config.compile_for:
        offline.check_installed(config.compile_for)
    config.cases()  # Mistakes are reported before anything is created or timed.
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or path.suffix.lower() == ".png":
        raise UsageError(f"--output={path}: expected the name of a JSON file that can be written")
    picture = path.with_suffix(".png") if output.plot else None
    for each in filter(None, (path, picture)):
        check_output(each, _WRITER)
    results = benchmark.run(config)
    report.print_tables(results)
    save_json(path, results, _WRITER)
    if picture:
        report.save_plot(results, picture)
    logging.getLogger("seqjax").info("Wrote %s%s", path, f" and {picture}" if picture else "")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
