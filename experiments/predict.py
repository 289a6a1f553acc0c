"""`seqjax predict`"""

import dataclasses
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from seqjax.data.io.text import STANDARD_INPUT
from seqjax.errors import UsageError
from seqjax.experiments.using import using_command
from seqjax.settings import setting
from seqjax.training.devices import DeviceConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    input: str = setting(
        STANDARD_INPUT,
        "A file like those of training, one text a line, a recording or a picture; - for standard input.",
    )
    output_format: str | None = setting(
        None,
        "How the predictions are written. Default: csv for a classifier or a forecaster, jsonl for an "
        "answerer or a task of your own, or else text.",
        choices=("csv", "text", "jsonl"),
    )


@using_command("predict")
def main(request: Request, trained: Any, predict: Callable[..., None]) -> None:
    """Prints the predictions of a run's best checkpoint so far, in input order.

    A classifier gives each row's label and class probabilities. A tagger gives the input with its tags.
    A forecaster continues the series, with intervals. A translator gives a line for each source.
    A transcriber and a captioner give a line for each row. An answerer adds what each hop attended to.
    A masked language model fills in each line's mask tokens, and any other adds the next token.
    A run on a memory problem gives each row's answers. A task of your own gives what its `predict` does.
    """
    if (output_format := request.output_format or trained.formats[0]) not in trained.formats:
        raise UsageError(
            f"{request.workdir} holds {trained.noun} that writes {' or '.join(trained.formats)}, to which "
            f"these flags do not apply: --output_format={output_format}"
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # This is a data file, whatever the locale.
    predict(os.path.expanduser(request.input), output_format)  # noqa: PTH111


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
