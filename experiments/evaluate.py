"""`seqjax evaluate`"""

import dataclasses
import sys

from seqjax.experiments.command import command

from seqjax.data.row_settings import FileFormat
from seqjax.errors import UsageError
from seqjax.settings import setting
from seqjax.strict_json import to_json
from seqjax.tasks import lm, load_run, memory
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    test: tuple[str, ...] = setting((), "Files to score, with commas between.", is_path=True, required=True)
    confusion: str | None = setting(
        None, "Draw a classifier's confusion matrix in this .png file.", is_path=True
    )
    dynamic: bool = setting(
        False, "Also score a language model while it learns from the text that it has read."
    )


@command("evaluate")
def main(request: Request, file_format: FileFormat, dynamic: lm.DynamicConfig) -> None:
    """Scores a run's best checkpoint so far on a file, and prints the metrics as one JSON object."""
    if not request.dynamic and dynamic != lm.DynamicConfig():
        raise UsageError("the --dynamic_ settings need --dynamic")
    with on_device(request):
        model = load_run(request.workdir)
        if request.dynamic and not isinstance(model, lm.TrainedModel):
            raise UsageError(f"--dynamic is for language models, and {request.workdir} holds none")
        if isinstance(model, memory.TrainedModel):
            if request.confusion or file_format != FileFormat():
                raise UsageError(f"{request.workdir} reads .npz files: only --test applies")
            metrics = model.evaluate(request.test)
        elif not isinstance(model, lm.TrainedModel):
            metrics = model.evaluate(request.test, file_format, confusion=request.confusion)
        elif request.confusion or file_format != FileFormat(encoding=file_format.encoding):
            raise UsageError(
                f"{request.workdir} holds a language model, which reads plain text: "
                "--confusion and the flags for tables do not apply"
            )
        else:
            metrics = model.evaluate(
                request.test, file_format.encoding, dynamic=dynamic if request.dynamic else None
            )
    sys.stdout.write(to_json(metrics))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
