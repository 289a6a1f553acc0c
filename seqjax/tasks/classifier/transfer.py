"""Transfer learning: a classifier from a language model's tokeniser, embedding and recurrent layers."""

import numpy as np

from seqjax.cells.base import Params
from seqjax.data.text.row_tokenizer import RowTokenizer
from seqjax.errors import UsageError
from seqjax.models.config import LAYER_SETTINGS
from seqjax.models.language_model import LanguageModel
from seqjax.tasks import lm
from seqjax.tasks.classifier.config import Config
from seqjax.tasks.classifier.preprocessor import Preprocessor
from seqjax.tasks.lm import transfer
from seqjax.tasks.lm.data import TOKENIZER_FILE
from seqjax.training.run_directory import RunDirectory

_EMBEDDING_SETTINGS = ("tokenizer", "vocab_size", "embedding_size")


def adopt_settings(config: Config, source: lm.TrainedModel) -> Config:
    if not isinstance(source.model, LanguageModel):
        raise UsageError(f"--init_from={config.init_from}: an n-gram model has no weights to give")
    values = {name: getattr(source.config, name) for name in _EMBEDDING_SETTINGS}
    values |= {"lowercase": False, "one_hot": False, "vectors": None, "hub_model": None}
    if config.model == source.config.model == "rnn":
        values |= {name: getattr(source.config, name) for name in LAYER_SETTINGS}
        values |= {"bidirectional": True} if source.config.objective == "masked" else {}
    return config.inheriting(str(config.init_from), values)


def vocabulary(config: Config, source: lm.TrainedModel) -> tuple[RowTokenizer, np.ndarray]:
    assert config.init_from
    path = RunDirectory(config.init_from).path / TOKENIZER_FILE
    return RowTokenizer.load(path, config.longest_row), source.token_vectors()[1]


def with_layers(params: Params, preprocessor: Preprocessor, source: lm.TrainedModel) -> Params:
    assert preprocessor.pretrained is not None
    # The preprocessor has scaled the embedding.
    scale = np.abs(source.token_vectors()[1]).max() / np.abs(preprocessor.pretrained).max()
    return transfer.with_layers(params, source, scale)
