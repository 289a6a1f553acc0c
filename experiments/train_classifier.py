"""`seqjax train_classifier`"""

import sys

from seqjax.experiments.training import training_command

main = training_command(
    "train_classifier",
    "Trains a classifier on labelled rows, and prints the scores of its best checkpoint as JSON.",
)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
