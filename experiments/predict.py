"""`seqjax predict`"""

import dataclasses
import io
import os
import sys

from seqjax.experiments.command import command

from seqjax.data.lines import STANDARD_INPUT
from seqjax.settings import setting
from seqjax.tasks import classifier
from seqjax.tasks.classifier import output
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    input: str = setting(STANDARD_INPUT, "A table, a .npz file or one text a line; - for standard input.")
    keep_columns: tuple[str, ...] = setting((), "Columns to copy from the input, such as an id or the text.")
    output_format: str = setting("csv", "How the predictions are written.", choices=("csv", "jsonl"))


@command("predict")
def main(request: Request, file_format: classifier.FileFormat) -> None:
    """Prints each row's label and class probabilities by a run's best checkpoint so far, in input order."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # This is a data file, whatever the locale.
    with on_device(request):
        model = classifier.load(request.workdir)
        path = os.path.expanduser(request.input)  # noqa: PTH111
        parts = model.predict_file(path, file_format, keep=request.keep_columns)
        if request.output_format == "csv":
            output.write_csv(parts, model.labels, request.keep_columns, sys.stdout)
        else:
            output.write_json_lines(parts, model.labels, sys.stdout)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
