"""`seqjax train_forecaster`"""

import sys

from seqjax.experiments.training import training_command

main = training_command(
    "train_forecaster",
    "Trains a forecaster on a table of series, and prints its best checkpoint's scores as JSON.",
)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
