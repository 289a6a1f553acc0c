"""The settings of a tagger's run, and the defaults that are chosen from the data."""

import dataclasses
from typing import Self

from seqjax.data.datasets.sequence_sets import TAGGED_SETS
from seqjax.data.io.conll import MAX_WORDS
from seqjax.data.io.row_settings import TagFormat
from seqjax.errors import UsageError
from seqjax.models.config import MAX_WIDTH
from seqjax.settings import Section, setting
from seqjax.tasks.base import DataConfig, data_setting, dataset_setting

COMMAND = "train_tagger"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(DataConfig, TagFormat):
    train: tuple[str, ...] = data_setting(
        "Tagged files, with commas between: CoNLL-U, tables, or columns with the token first.",
        excludes=("dataset",),
    )
    valid: tuple[str, ...] = data_setting("Validation sentences. Default: a tenth of the training ones.")
    dataset: str | None = dataset_setting(TAGGED_SETS)

    vocab_size: int = setting(
        30_000,
        "Maximum vocabulary size of the word embeddings.",
        at_least=2,
        at_most=10**7,
        section=Section.TOKENS,
    )
    embedding_size: int = setting(
        64, "Dimension of the word embeddings.", at_least=1, at_most=MAX_WIDTH, section=Section.EMBEDDINGS
    )
    vectors: str | None = setting(
        None,
        "Pretrained word embeddings, as further inputs: a GloVe or word2vec text file, in UTF-8.",
        is_path=True,
        defines_result=False,
    )
    character_size: int = setting(
        48,
        "Units in each direction of the character encoder; 0 for none.",
        at_least=0,
        at_most=MAX_WIDTH,
        section=Section.MODEL,
    )
    hidden_size: int = setting(128, "Units in each layer and direction.", at_least=1, at_most=MAX_WIDTH)
    bidirectional: bool = setting(True, "Use bidirectional layers.")
    crf: bool | None = setting(
        None,
        "Add a linear-chain CRF (conditional random field), with Viterbi decoding. Default: for IOB tags.",
    )
    dropout: float = setting(
        0.3, "Dropout before and after the recurrent layers.", at_least=0, below=1, section=Section.LOSS
    )
    word_dropout: float = setting(
        0.15,
        "Word dropout: the probability that training replaces a word's learned embedding with the unknown "
        "word's.",
        at_least=0,
        below=1,
    )
    max_length: int | None = setting(
        None,
        "Training splits longer sentences into pieces of this many words. Default: it reads them whole.",
        at_least=1,
        at_most=MAX_WORDS,
        section=Section.DATA,
    )
    word_length: int | None = setting(
        None,
        "Truncate or pad each word to this many characters, counted from either end. Default: read it whole.",
        at_least=1,
        at_most=1024,
    )
    select_by: str | None = setting(
        None,
        "The validation metric for checkpoint selection and early stopping. Default: span_f1 for IOB tags, "
        "or accuracy.",
        choices=("loss", "accuracy", "span_f1"),
        section=Section.VALIDATION,
    )

    def with_tag_defaults(self, has_spans: bool) -> Self:
        if self.select_by == "span_f1" and not has_spans:
            raise UsageError("--select_by=span_f1 needs IOB tags, such as B-NP, I-NP and O")
        return self.or_else(crf=has_spans, select_by="span_f1" if has_spans else "accuracy")

    def with_training_defaults(self, steps_per_epoch: int, mean_width: float) -> Self:
        batches = self.default_batches(
            steps_per_epoch, mean_width, epochs=10, min_batches=1000, tokens=4_000_000
        )
        steps = self.planned_steps(steps_per_epoch, batches)
        gentle = self.cell == "elman" or self.has_modern_layers
        rate = (0.003 if gentle else 0.008) * min(1, 256 / self.hidden_size)
        rate = 0.1 if self.optimizer == "sgd" else float(f"{rate:.2g}")
        return self.with_defaults(steps, rate, batches_per_epoch=steps_per_epoch)
