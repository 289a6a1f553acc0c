"""A language model's settings and tokeniser, as its run directory holds them."""

from seqjax.data.tokenizer import Tokenizer
from seqjax.errors import UsageError
from seqjax.tasks.lm.config import COMMAND, Config
from seqjax.training.run_directory import RunDirectory

TOKENIZER_FILE = "tokenizer.json"


def config(run: RunDirectory) -> Config:
    record = run.existing_record()
    if record["command"] != COMMAND:
        raise UsageError(f"{run.path} holds a run of {record['command']}, not a language model")
    return Config.from_stored(record["settings"])


def tokenizer(run: RunDirectory, config: Config) -> Tokenizer:
    assert config.tokenizer
    return Tokenizer.load(config.tokenizer, run.path / TOKENIZER_FILE)
