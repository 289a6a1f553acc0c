"""`seqjax train_memory`"""

import dataclasses
import sys

from seqjax.experiments.command import command

from seqjax.settings import Settings, setting
from seqjax.strict_json import to_json
from seqjax.tasks import memory


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output(Settings):
    workdir: str | None = setting(None, "The run directory. Default: runs/train_memory-<timestamp>.")


@command("train_memory")
def main(output: Output, config: memory.Config) -> None:
    """Trains on the adding or the copying problem, and prints the best checkpoint's scores as JSON.

    The same command with the same --workdir resumes.
    """
    sys.stdout.write(to_json(memory.train(config, output.workdir)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
