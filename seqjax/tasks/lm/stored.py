"""A language model's settings and tokeniser, as its run directory holds them."""

from seqjax.data.text.tokenizer import Tokenizer
from seqjax.errors import UsageError
from seqjax.tasks.lm.config import COMMAND, Config
from seqjax.tasks.stored import stored_config
from seqjax.training.run_directory import RunDirectory

TOKENIZER_FILE = "tokenizer.json"


def config(run: RunDirectory) -> Config:
    record = run.existing_record()
    if record["command"] != COMMAND:
        raise UsageError(f"{run.path} holds a run of {record['command']}, not a language model")
    return stored_config(run, Config, COMMAND)


def tokenizer(run: RunDirectory, config: Config) -> Tokenizer:
    assert config.tokenizer
    return Tokenizer.load(config.tokenizer, run.path / TOKENIZER_FILE)
