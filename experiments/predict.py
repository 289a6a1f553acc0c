"""`seqjax predict`"""

import dataclasses
import io
import os
import sys

from seqjax.data.io.row_settings import FileFormat, TableFormat
from seqjax.data.io.text import STANDARD_INPUT
from seqjax.errors import UsageError
from seqjax.experiments.command import command
from seqjax.experiments.flag_checks import check_flags
from seqjax.outputs import check_output
from seqjax.pictures import save_png
from seqjax.settings import setting
from seqjax.strict_json import to_json
from seqjax.tasks import classifier, forecaster, lm, load_run, tagger, translator
from seqjax.tasks.classifier.output import write_csv, write_json_lines
from seqjax.tasks.lm.output import PredictionConfig, write_predictions, write_states
from seqjax.tasks.translator.output import write_translations
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    input: str = setting(
        STANDARD_INPUT, "A file like those of training, or one text a line; - for standard input."
    )
    keep_columns: tuple[str, ...] = setting(
        (), "Columns that a classifier copies from the input, such as an id."
    )
    output_format: str | None = setting(
        None,
        "How the predictions are written. Default: csv for a classifier or a forecaster, or else text.",
        choices=("csv", "text", "jsonl"),
    )
    plot: str | None = setting(
        None,
        "Draw the forecast, or a translator's attention on the first source, in this .png file.",
        is_path=True,
    )


@command("predict")
def main(
    request: Request,
    files: FileFormat,
    options: PredictionConfig,
    times: forecaster.TimeFormat,
    search: translator.SearchConfig,
) -> None:
    """Prints the predictions of a run's best checkpoint so far, in input order.

    A classifier gives each row's label and class probabilities. A tagger gives the input with its tags.
    A forecaster continues the series, with intervals. A translator gives a line for each source.
    A masked language model fills in each line's mask tokens, and any other adds the next token.
    A run on a memory problem gives each row's answers.
    """

    def takes(kind: str, formats: tuple[str, ...], *flags: str) -> None:
        chosen = ["output_format"] if request.output_format in formats else []
        writing = f"{kind} that writes {' or '.join(formats)}"
        check_flags([request, files, options, times, search], [*flags, *chosen], request.workdir, writing)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # This is a data file, whatever the locale.
    if request.plot:
        check_output(request.plot, "seqjax predict --plot", ".png")
    path, as_json = os.path.expanduser(request.input), request.output_format == "jsonl"  # noqa: PTH111
    with on_device(request):
        match model := load_run(request.workdir):
            case lm.TrainedModel():
                takes("a language model", ("text", "jsonl"), "encoding", *options.as_dict())
                if options.states:
                    sys.stdout.write(
                        to_json(write_states(model, path, files.encoding, options.states, options.blank))
                    )
                else:
                    write_predictions(model, path, files.encoding, options, as_json, sys.stdout)
            case classifier.TrainedModel():
                takes("a classifier", ("csv", "jsonl"), "keep_columns", *files.as_dict())
                parts = model.predict_file(path, files, keep=request.keep_columns)
                if as_json:
                    write_json_lines(parts, model.labels, sys.stdout)
                else:
                    write_csv(parts, model.labels, request.keep_columns, sys.stdout)
            case tagger.TrainedModel():
                given = {name: getattr(files, name) for name in tagger.trained.FILE_KEYWORDS}
                takes("a tagger", ("text",), "format", *given)
                if files.format not in (None, "lines", "table"):
                    raise UsageError(f"--format={files.format}: a tagger reads lines or a table")
                as_lines = None if files.format is None else files.format == "lines"
                sys.stdout.writelines(model.predict_file(path, as_lines=as_lines, **given))
            case forecaster.TrainedModel():
                takes("a forecaster", ("csv", "jsonl"), "plot", *TableFormat().as_dict(), *times.as_dict())
                forecast = model.predict_file(path, files, times)
                if request.plot:
                    save_png(request.plot, forecast.draw())
                (forecast.write_json_lines if as_json else forecast.write_csv)(sys.stdout)
            case translator.TrainedModel():
                takes("a translator", ("text", "jsonl"), "plot", *files.as_dict(), *search.as_dict())
                write_translations(model, path, files, search, as_json, request.plot, sys.stdout)
            case _:
                takes("a model of a memory problem", ("text",))
                if path == STANDARD_INPUT:
                    raise UsageError(f"{request.workdir} reads a .npz file. Name one with --input")
                for answers in model.predict_file(path):
                    print(*answers)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
