"""`seqjax train_lm`"""

import dataclasses
import sys

from seqjax.experiments.command import command

from seqjax.settings import Settings, setting
from seqjax.strict_json import to_json
from seqjax.tasks import lm


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    workdir: str | None = setting(None, "The run directory. Default: runs/train_lm-<timestamp>.")


@command("train_lm")
def main(output: Output, config: lm.Config) -> None:
    """Trains a language model on text, and prints the scores of its best checkpoint as JSON.

    The same command with the same --workdir resumes.
    """
    sys.stdout.write(to_json(lm.train(config, output.workdir)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
