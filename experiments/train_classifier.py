"""`seqjax train_classifier`"""

import sys

from seqjax.experiments.command import command
from seqjax.experiments.training import Launch, launch_run
from seqjax.tasks import classifier


@command("train_classifier")
def main(config: classifier.Config, launch: Launch) -> None:
    """Trains a classifier on labelled rows, and prints the scores of its best checkpoint as JSON.

    The same command with the same --workdir resumes.
    """
    launch_run(launch, classifier.train, config)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
