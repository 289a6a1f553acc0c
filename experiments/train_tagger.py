"""`seqjax train_tagger`"""

import sys

from seqjax.experiments.training import training_command

main = training_command(
    "train_tagger",
    "Trains a tagger on sentences with a tag for each word, and prints its best checkpoint's scores as JSON.",
)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
