"""`seqjax train_translator`"""

import sys

from seqjax.experiments.training import training_command

main = training_command(
    "train_translator",
    "Trains a translator on sources and their targets, and prints its best checkpoint's scores as JSON.",
)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
