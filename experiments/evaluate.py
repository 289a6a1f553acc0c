"""`seqjax evaluate`"""

import dataclasses
import sys

from seqjax.data.io.row_settings import FileFormat, TableFormat
from seqjax.errors import UsageError
from seqjax.experiments.command import command
from seqjax.experiments.flag_checks import check_flags
from seqjax.outputs import check_output
from seqjax.settings import Section, setting
from seqjax.strict_json import to_json
from seqjax.tasks import classifier, forecaster, lm, load_run, tagger, translator
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    test: tuple[str, ...] = setting(
        (),
        "Files to score, with commas between. A translator also takes SOURCE,TARGET.",
        is_path=True,
        required=True,
    )
    confusion: str | None = setting(
        None, "Draw a classifier's confusion matrix in this .png file.", is_path=True
    )
    dynamic: bool = setting(
        False,
        "Dynamic evaluation: also score a language model while it adapts to the text that it has read.",
        section=Section.DYNAMIC,
    )


@command("evaluate")
def main(
    request: Request,
    files: FileFormat,
    dynamic: lm.DynamicConfig,
    times: forecaster.TimeFormat,
    search: translator.SearchConfig,
) -> None:
    """Scores a run's best checkpoint so far on a file, and prints the metrics as one JSON object."""

    def takes(kind: str, *flags: str) -> None:
        check_flags([request, files, dynamic, times, search], flags, request.workdir, kind)

    if not request.dynamic and dynamic != lm.DynamicConfig():
        raise UsageError("the --dynamic_ settings need --dynamic")
    if request.confusion:
        check_output(request.confusion, "seqjax evaluate --confusion", ".png")
    with on_device(request):
        match model := load_run(request.workdir):
            case lm.TrainedModel():
                takes("a language model", "encoding", "dynamic", *dynamic.as_dict())
                metrics = model.evaluate(
                    request.test, files.encoding, dynamic=dynamic if request.dynamic else None
                )
            case classifier.TrainedModel():
                takes("a classifier", "confusion", *files.as_dict())
                metrics = model.evaluate(request.test, files, confusion=request.confusion)
            case tagger.TrainedModel():
                given = {name: getattr(files, name) for name in tagger.trained.FILE_KEYWORDS}
                takes("a tagger", *given)
                metrics = model.evaluate(request.test, **given)
            case forecaster.TrainedModel():
                takes("a forecaster", *TableFormat().as_dict(), *times.as_dict())
                metrics = model.evaluate(request.test, files, times)
            case translator.TrainedModel():
                takes("a translator", *files.as_dict(), *search.as_dict())
                metrics = model.evaluate(request.test, files, search=search)
            case _:
                takes("a model of a memory problem")
                metrics = model.evaluate(request.test)
    sys.stdout.write(to_json(metrics))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
