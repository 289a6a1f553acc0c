"""`seqjax train_translator`"""

import sys

from seqjax.experiments.command import command
from seqjax.experiments.training import Launch, launch_run
from seqjax.tasks import translator


@command("train_translator")
def main(config: translator.Config, launch: Launch) -> None:
    """Trains a translator on sources and their targets, and prints its best checkpoint's scores as JSON.

    The same command with the same --workdir resumes.
    """
    launch_run(launch, translator.train, config)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
