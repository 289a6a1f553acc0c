"""`seqjax predict`"""

import dataclasses
import io
import os
import sys

from seqjax.experiments.command import command

from seqjax.data.lines import STANDARD_INPUT
from seqjax.data.row_settings import FileFormat
from seqjax.errors import UsageError
from seqjax.settings import setting
from seqjax.strict_json import to_json
from seqjax.tasks import classifier, lm, load_run, memory
from seqjax.tasks.classifier.output import write_csv, write_json_lines
from seqjax.tasks.lm.output import PredictionConfig, write_predictions, write_states
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    input: str = setting(STANDARD_INPUT, "A table, a .npz file or one text a line; - for standard input.")
    keep_columns: tuple[str, ...] = setting((), "Columns to copy from the input, such as an id or the text.")
    output_format: str | None = setting(
        None,
        "How the predictions are written. Default: csv for a classifier, and text for a language model.",
        choices=("csv", "text", "jsonl"),
    )


@command("predict")
def main(request: Request, file_format: FileFormat, options: PredictionConfig) -> None:
    """Prints the predictions of a run's best checkpoint so far, in input order.

    A classifier gives each row's label and class probabilities. A masked language model fills in each line's
    blanks, and any other adds the next token. A run on a memory problem gives each row's answers.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # This is a data file, whatever the locale.
    request = dataclasses.replace(request, input=os.path.expanduser(request.input))  # noqa: PTH111
    with on_device(request):
        model = load_run(request.workdir)
        if isinstance(model, lm.TrainedModel):
            _predict_tokens(model, request, file_format, options)
        elif isinstance(model, memory.TrainedModel):
            _predict_answers(model, request, file_format, options)
        else:
            _predict_labels(model, request, file_format, options)


def _predict_tokens(
    model: lm.TrainedModel, request: Request, file_format: FileFormat, options: PredictionConfig
) -> None:
    encoding = file_format.encoding
    if request.keep_columns or request.output_format == "csv" or file_format != FileFormat(encoding=encoding):
        raise UsageError(
            f"{request.workdir} holds a language model, which reads lines of text and writes text or jsonl: "
            "the flags for tables do not apply"
        )
    if options.states:
        sys.stdout.write(to_json(write_states(model, request.input, encoding, options.states, options.blank)))
    else:
        write_predictions(
            model, request.input, encoding, options, request.output_format == "jsonl", sys.stdout
        )


def _predict_answers(
    model: memory.TrainedModel, request: Request, file_format: FileFormat, options: PredictionConfig
) -> None:
    others = request.keep_columns or file_format != FileFormat() or options != PredictionConfig()
    if others or request.output_format not in (None, "text") or request.input == STANDARD_INPUT:
        raise UsageError(f"{request.workdir} reads a .npz file and writes text: give only --input")
    for answers in model.predict_file(request.input):
        print(*answers)


def _predict_labels(
    model: classifier.TrainedModel, request: Request, file_format: FileFormat, options: PredictionConfig
) -> None:
    if request.output_format == "text" or options != PredictionConfig():
        raise UsageError(
            f"{request.workdir} holds a classifier, which writes csv or jsonl: "
            "--blank, --candidates, --states and --output_format=text are for language models"
        )
    parts = model.predict_file(request.input, file_format, keep=request.keep_columns)
    if request.output_format == "jsonl":
        write_json_lines(parts, model.labels, sys.stdout)
    else:
        write_csv(parts, model.labels, request.keep_columns, sys.stdout)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
