"""`seqjax benchmark`"""

import dataclasses
import logging
import sys
from pathlib import Path
from typing import Any

from absl import flags

from seqjax import benchmark
from seqjax.benchmark import offline
from seqjax.errors import UsageError
from seqjax.experiments import allocator
from seqjax.experiments.command import command
from seqjax.outputs import check_output, save_json
from seqjax.pictures import PICTURE_FILE, check_picture, is_a_picture, save_picture
from seqjax.settings import Settings, setting
from seqjax.studies.benchmarks import Benchmarks, print_tables
from seqjax.studies.benchmarks.metrics import held
from seqjax.studies.benchmarks.plots import has_curves
from seqjax.training.run_directory import RunDirectory

_WRITER = "seqjax benchmark"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    output: str | None = setting(
        None, "The JSON file. Default: runs/benchmark-<timestamp>.json.", is_path=True
    )
    plot: str = setting(
        "true",
        f"Draw the plot in {PICTURE_FILE}. By default it is a PNG beside --output; --noplot draws none.",
        is_switch=True,
    )

    def picture(self, beside: Path) -> Path | None:
        try:
            is_wanted = flags.BooleanParser().parse(self.plot)
        except ValueError:
            return Path(self.plot).expanduser()
        return beside.with_suffix(".png") if is_wanted else None


# It times what a program that imports seqjax gets, compilation included.
@command("benchmark", tuned=False)
def main(config: benchmark.Config, output: Output) -> None:
    """Times recurrent layers, whole training steps or a run's own model, beside Flax and PyTorch.

    It checks that all compute the same function, prints a table, and writes JSON and a plot. The plot has
    scaling curves where a size varies, as with --batch_size=1..64 --dtype=float32,bfloat16.
    With --compile_for it reports kernel launches, memory and compile time for a GPU instead.
    """
    path = Path(output.output or f"{RunDirectory.named_by_time('benchmark').path}.json")
    # Mistakes are reported before anything is created or timed.
    if config.compile_for:
        offline.check_installed(config.compile_for)
    if config.workdir:
        RunDirectory(config.workdir).existing_record()
        allocator.keep_freed_memory()  # As the training commands do.
    else:
        config.cases()
    if path.is_dir() or is_a_picture(path):
        raise UsageError(f"--output={path}: expected the name of a JSON file that can be written")
    path.parent.mkdir(parents=True, exist_ok=True)
    check_output(path, _WRITER)
    if picture := output.picture(path):
        check_picture(picture, _WRITER)
    results = benchmark.run(config)
    results["environment"]["keeps_freed_memory"] = bool(config.workdir)
    save_json(path, results, _WRITER)
    print_tables(results)
    metric = _drawn_metric(results["rows"])
    if picture and metric:
        save_picture(picture, Benchmarks([path], [metric]).draw(), _WRITER)
    logging.getLogger("seqjax").info("Wrote %s%s", path, f" and {picture}" if picture and metric else "")


def _drawn_metric(rows: list[dict[str, Any]]) -> str | None:
    """Unrelated shapes compare only by their arithmetic."""
    if not (rows := [row for row in rows if held([row])]):
        return None
    rate = "tokens_per_second" if has_curves([row["shape"] for row in rows]) else "gflops"
    return rate if all(rate in row for row in rows) else held(rows)[0]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
