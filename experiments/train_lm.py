"""`seqjax train_lm`"""

import sys

from seqjax.experiments.training import training_command

main = training_command(
    "train_lm", "Trains a language model on text, and prints the scores of its best checkpoint as JSON."
)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
