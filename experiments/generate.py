"""`seqjax generate`"""

import dataclasses
import sys

from seqjax.experiments.command import command
from seqjax.settings import setting
from seqjax.tasks import lm
from seqjax.training.devices import DeviceConfig, on_device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    prompt: str = setting("", "The text to continue.")


@command("generate")
def main(request: Request, sampling: lm.SamplingConfig) -> None:
    """Prints the prompt and its continuation by a run's best checkpoint so far.

    A line of dashes separates samples.
    """
    with on_device(request):
        samples = lm.load(request.workdir).generate(request.prompt, sampling)
    # The terminal may lack characters that the model knows.
    encoding = sys.stdout.encoding or "utf-8"
    for index, text in enumerate(samples):
        if index:
            print("-" * 40)
        print(text.encode(encoding, "backslashreplace").decode(encoding))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
