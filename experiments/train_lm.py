"""`seqjax train_lm`"""

import sys

from seqjax.experiments.command import command
from seqjax.experiments.training import Launch, launch_run
from seqjax.tasks import lm


@command("train_lm")
def main(config: lm.Config, launch: Launch) -> None:
    """Trains a language model on text, and prints the scores of its best checkpoint as JSON.

    The same command with the same --workdir resumes.
    """
    launch_run(launch, lm.train, config)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
