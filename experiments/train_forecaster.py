"""`seqjax train_forecaster`"""

import sys

from seqjax.experiments.command import command
from seqjax.experiments.training import Launch, launch_run
from seqjax.tasks import forecaster


@command("train_forecaster")
def main(config: forecaster.Config, launch: Launch) -> None:
    """Trains a forecaster on a table of series, and prints its best checkpoint's scores as JSON.

    The same command with the same --workdir resumes.
    """
    launch_run(launch, forecaster.train, config)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
