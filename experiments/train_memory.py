"""`seqjax train_memory`"""

import sys

from seqjax.experiments.training import training_command

main = training_command(
    "train_memory",
    "Trains on a synthetic memory problem, and prints the best checkpoint's scores as JSON.",
)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
