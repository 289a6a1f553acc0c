"""`seqjax evaluate`"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from seqjax.experiments.using import using_command
from seqjax.settings import setting
from seqjax.strict_json import to_json
from seqjax.training.devices import DeviceConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    test: tuple[str, ...] = setting(
        (),
        "Files to score, with commas between. A translator also takes SOURCE,TARGET.",
        is_path=True,
        required=True,
    )


@using_command("evaluate")
def main(request: Request, trained: Any, evaluate: Callable[..., Any]) -> None:
    """Scores a run's best checkpoint so far on a file, and prints the metrics as one JSON object."""
    sys.stdout.write(to_json(evaluate(request.test)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
