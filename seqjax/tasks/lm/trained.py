"""A trained language model, loaded from its run directory."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.text import read_text, with_lf_line_ends
from seqjax.data.tokenizer import Tokenizer
from seqjax.errors import UsageError
from seqjax.models.language_model import LanguageModel
from seqjax.models.sampling import SamplingConfig, sample
from seqjax.tasks.lm.config import COMMAND, Config
from seqjax.tasks.lm.scoring import score
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics

TOKENIZER_FILE = "tokenizer.json"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    config: Config
    tokenizer: Tokenizer
    model: LanguageModel
    params: Params = dataclasses.field(repr=False)
    step: int

    def evaluate(self, files: str | os.PathLike[str] | Sequence[str], encoding: str = "utf-8") -> Metrics:
        """Scores text files as one stream."""
        text = self.tokenizer.tokenize(
            read_text([files] if isinstance(files, str | os.PathLike) else files, encoding)
        )
        counts = {"tokens": len(text.tokens), "unknown_tokens": text.unknown_tokens}
        return score(self.model, self.params, text) | counts

    def generate(self, prompt: str = "", sampling: SamplingConfig | None = None) -> list[str]:
        """Samples, each of which starts with `prompt`."""
        tokenizer = self.tokenizer
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise UsageError("--prompt holds bytes that are not text in this terminal's encoding") from error
        ids = tokenizer.encode(with_lf_line_ends(prompt))
        if unknown := np.count_nonzero(ids == tokenizer.unknown_id):
            _log.warning("%d of the prompt's %d tokens are not in the vocabulary.", unknown, len(ids))
        ids = np.insert(ids, 0, tokenizer.start_id)
        samples = sample(self.model, self.params, ids, sampling or SamplingConfig(), tokenizer.unknown_id)
        return [tokenizer.continuation(prompt, row) for row in samples.tolist()]

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        """Each token, and its embedding."""
        return self.tokenizer.tokens(), np.asarray(self.params["embedding"])


def load(workdir: str | os.PathLike[str]) -> TrainedModel:
    """The best checkpoint so far of the run in `workdir`, which may still be training."""
    run = RunDirectory(workdir)
    config = stored_config(run, run.existing_record())
    checkpoints = Checkpoints(run.path)
    checkpoints.require_one()
    tokenizer = stored_tokenizer(run, config)
    model = config.make_model(tokenizer.vocab_size)
    step, params = checkpoints.best_params(jax.eval_shape(model.fresh_params, jax.random.key(0)))
    return TrainedModel(config, tokenizer, model, params, step)


def stored_config(run: RunDirectory, record: dict[str, Any]) -> Config:
    if record["command"] != COMMAND:
        raise UsageError(f"{run.path} holds a run of {record['command']}, not a language model")
    return Config.from_stored(record["settings"])


def stored_tokenizer(run: RunDirectory, config: Config) -> Tokenizer:
    assert config.tokenizer
    return Tokenizer.load(config.tokenizer, run.path / TOKENIZER_FILE)
