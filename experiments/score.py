"""`seqjax score`"""

import dataclasses
import io
import sys

from seqjax.data.io.text import STANDARD_INPUT
from seqjax.experiments.command import command
from seqjax.settings import setting
from seqjax.tasks import lm
from seqjax.tasks.lm.line_scores import ScoreConfig, write_scores
from seqjax.tasks.lm.lines import LineFormat, blocks_of
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    input: str = setting(
        STANDARD_INPUT, 'The texts to score: one a line, or under "text" in JSON Lines; - for standard input.'
    )
    output_format: str = setting(
        "jsonl",
        "How the scores are written. With --per_token, csv has a row a token. text has only the numbers.",
        choices=("jsonl", "csv", "text"),
    )


@command("score")
def main(request: Request, config: ScoreConfig, files: LineFormat) -> None:
    """Prints each line's natural log-probability under a language model's best checkpoint so far.

    Each line is read alone, after a line break. An unknown token also pays for its spelling.
    A masked language model gives the pseudo-log-likelihood.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # This is a data file, whatever the locale.
    with on_device(request):
        blocks = blocks_of(request.input, files, "text")
        write_scores(lm.load(request.workdir), blocks, config, request.output_format)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
