"""`seqjax train_tagger`"""

import sys

from seqjax.experiments.command import command
from seqjax.experiments.training import Launch, launch_run
from seqjax.tasks import tagger


@command("train_tagger")
def main(config: tagger.Config, launch: Launch) -> None:
    """Trains a tagger on sentences with a tag for each word, and prints its best checkpoint's scores as JSON.

    The same command with the same --workdir resumes.
    """
    launch_run(launch, tagger.train, config)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
