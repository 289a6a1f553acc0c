"""`seqjax evaluate`"""

import dataclasses
import sys

from seqjax.experiments.command import command

from seqjax.settings import setting
from seqjax.strict_json import to_json
from seqjax.tasks import lm
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    test: tuple[str, ...] = setting((), "Files to score, with commas between.", is_path=True, required=True)
    encoding: str = setting("utf-8", "The encoding of the files.")


@command("evaluate")
def main(request: Request) -> None:
    """Scores a run's best checkpoint so far on a file, and prints the metrics as one JSON object."""
    with on_device(request):
        sys.stdout.write(to_json(lm.load(request.workdir).evaluate(request.test, request.encoding)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
