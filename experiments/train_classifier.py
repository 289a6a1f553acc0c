"""`seqjax train_classifier`"""

import dataclasses
import sys

from seqjax.experiments.command import command

from seqjax.settings import Settings, setting
from seqjax.strict_json import to_json
from seqjax.tasks import classifier


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    workdir: str | None = setting(None, "The run directory. Default: runs/train_classifier-<timestamp>.")


@command("train_classifier")
def main(output: Output, config: classifier.Config) -> None:
    """Trains a classifier on labelled rows, and prints the scores of its best checkpoint as JSON.

    The same command with the same --workdir resumes.
    """
    sys.stdout.write(to_json(classifier.train(config, output.workdir)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
