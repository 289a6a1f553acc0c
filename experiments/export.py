"""`seqjax export`"""

import dataclasses
import sys

from seqjax.experiments.command import command
from seqjax.settings import setting
from seqjax.tasks import exporting, load_run
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    format: str = setting(
        "onnx",
        "onnx and stablehlo hold the whole model, and safetensors only its weights.",
        choices=tuple(exporting.FORMATS),
    )
    output: str | None = setting(
        None, "The folder to write, or the model's file in it. Default: exports/RUN-FORMAT.", is_path=True
    )


@command("export")
def main(request: Request) -> None:
    """Writes a run's best checkpoint so far for use without seqjax, with its tokeniser and labels beside it.

    It prints the files, and the model's inputs and outputs. docs/export.md says what they hold.
    """
    with on_device(request):
        found = exporting.export(load_run(request.workdir), request.format, request.output)
    print(f"{found['folder']}: {', '.join(found['files'])}, export.json")
    for kind in ("input", "output"):
        for name, array in found.get(f"{kind}s", {}).items():
            print(f"{kind:<7}{name}: {array['dtype']} [{', '.join(map(str, array['shape']))}]")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
