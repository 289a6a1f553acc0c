"""`seqjax benchmark`"""

import dataclasses
import logging
import os
import sys
from pathlib import Path

from seqjax.experiments.command import command

from seqjax import benchmark
from seqjax.benchmark import report
from seqjax.errors import UsageError
from seqjax.settings import Settings, setting
from seqjax.strict_json import to_json
from seqjax.training.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    output: str | None = setting(
        None,
        "The JSON file; the plot goes beside it. Default: runs/benchmark-<timestamp>.json.",
        is_path=True,
    )
    plot: bool = setting(True, "Draw the plot.")


@command("benchmark")
def main(config: benchmark.Config, output: Output) -> None:
    """Times recurrent layers, or whole training steps, beside Flax and PyTorch.

    It checks that all compute the same function, prints a table, and writes JSON and a plot.
    """
    path = Path(output.output or f"{RunDirectory.named_by_time('benchmark').path}.json")
    config.cases()  # Mistakes are reported before anything is created or timed.
    path.parent.mkdir(parents=True, exist_ok=True)
    if (
        path.is_dir()
        or path.suffix == ".png"
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise UsageError(f"--output={path}: expected the name of a JSON file that can be written")
    results = benchmark.run(config)
    path.write_text(to_json(results, indent=2), encoding="utf-8")
    report.print_tables(results)
    if output.plot:
        report.save_plot(results, path.with_suffix(".png"))
    logging.getLogger("seqjax").info(
        "Wrote %s%s", path, f" and {path.with_suffix('.png')}" if output.plot else ""
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
