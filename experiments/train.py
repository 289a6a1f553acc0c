"""`seqjax train`"""

import sys

from seqjax.experiments.training import training_command

main = training_command(
    "train",
    "Trains a task of your own, and prints the scores of its best checkpoint as JSON.\n"
    "Each field of the class is a flag, which --help lists if --task is given.",
)

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
