"""`seqjax train_memory`"""

import sys

from seqjax.experiments.command import command
from seqjax.experiments.training import Launch, launch_run
from seqjax.tasks import memory


@command("train_memory")
def main(config: memory.Config, launch: Launch) -> None:
    """Trains on the adding or the copying problem, and prints the best checkpoint's scores as JSON.

    The same command with the same --workdir resumes.
    """
    launch_run(launch, memory.train, config)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
