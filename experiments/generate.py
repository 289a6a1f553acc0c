"""`seqjax generate`"""

import dataclasses
import io
import re
import sys

from seqjax.errors import UsageError
from seqjax.experiments.command import command
from seqjax.settings import setting
from seqjax.tasks import lm
from seqjax.tasks.lm.lines import LineFormat, blocks_of, json_line
from seqjax.training.devices import DeviceConfig, on_device

_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request(DeviceConfig):
    workdir: str = setting("", "The run directory.", required=True)
    prompt: str = setting("", "The text to continue.", excludes=("input",))
    input: str | None = setting(
        None,
        'A file of prompts: one a line, or under "prompt" in JSON Lines; - for standard input.',
        excludes=("prompt",),
    )
    output_format: str = setting(
        "text",
        "How the samples are written. jsonl has an object for each, with prompt and continuation apart.",
        choices=("text", "jsonl"),
    )


@command("generate")
def main(request: Request, files: LineFormat, sampling: lm.SamplingConfig) -> None:
    """Prints each prompt and its continuation by a run's best checkpoint so far.

    A line of dashes separates samples. A prompt's samples do not depend on the other prompts.
    """
    try:
        (request.prompt + (sampling.stop or "")).encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            "--prompt or --stop holds bytes that are not text in this terminal's encoding"
        ) from error
    if sampling.stop:
        stop = re.sub(r"\\.", lambda match: _ESCAPES.get(match[0], match[0]), sampling.stop)
        sampling = dataclasses.replace(sampling, stop=stop)
    as_json = request.output_format == "jsonl"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A data file is UTF-8 whatever the locale. A terminal may lack characters that the model knows.
        sys.stdout.reconfigure(encoding="utf-8" if as_json else None, errors="backslashreplace")
    blocks = blocks_of(request.input, files, "prompt") if request.input else [[request.prompt]]
    with on_device(request):
        trained = lm.load(request.workdir)
        samples = (sample for block in blocks for sample in trained.continuations(block, sampling))
        for index, sample in enumerate(samples):
            if index and not as_json:
                print("-" * 40)
            print(json_line(sample) if as_json else sample["prompt"] + sample["continuation"], flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
