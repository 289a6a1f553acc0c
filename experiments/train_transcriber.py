"""`seqjax train_transcriber`"""

import sys

from seqjax.experiments.training import training_command

if __name__ == "__main__":
    sys.exit(training_command("train_transcriber")(sys.argv[1:]))
