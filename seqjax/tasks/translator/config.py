"""The settings of a translator's run, and the defaults that are chosen from the data."""

import dataclasses
from typing import Self

from seqjax.data.datasets.sequence_sets import PARALLEL_SETS
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.text.vocabulary import check_vocab_size
from seqjax.decoding import SearchConfig
from seqjax.models.config import MAX_WIDTH
from seqjax.settings import Section, setting
from seqjax.tasks.base import DataConfig, data_setting, dataset_setting

COMMAND = "train_translator"
MAX_LENGTH = 4096

_VOCAB_SIZES = {"bpe": 4_000, "word": 8_000, "char": 10_000}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(DataConfig, FileFormat, SearchConfig):
    train: tuple[str, ...] = data_setting(
        "Parallel files as SOURCE,TARGET, or tables of two columns. A source may be a .npz file of vectors.",
        excludes=("dataset",),
    )
    valid: tuple[str, ...] = data_setting(
        "Validation pairs. Default: those of a tenth of the training sources."
    )
    dataset: str | None = dataset_setting(PARALLEL_SETS)

    tokenizer: str = setting(
        "bpe",
        "BPE subwords, words between spaces, or characters.",
        choices=tuple(_VOCAB_SIZES),
        section=Section.TOKENS,
    )
    vocab_size: int | None = setting(
        None,
        "Maximum vocabulary size on each side. Default: 4,000 subwords, 8,000 words or 10,000 characters.",
        at_least=3,
        at_most=10**6,
    )
    max_length: int | None = setting(
        None,
        "Leave pairs with a text of more tokens than this out of training. "
        f"Default: train on all, and refuse more than {MAX_LENGTH:,}.",
        at_least=2,
        at_most=MAX_LENGTH,
    )

    attention: bool = setting(
        True,
        "Luong attention over the source. Without it, the decoder sees only the encoder's final state.",
        section=Section.MODEL,
    )
    embedding_size: int = setting(256, "Dimension of the embeddings.", at_least=1, at_most=MAX_WIDTH)
    dropout: float = setting(
        0.25, "Dropout on embeddings and each layer's output.", at_least=0, below=1, section=Section.LOSS
    )
    label_smoothing: float = setting(
        0.1,
        "Label smoothing: the probability mass that is spread uniformly over all labels.",
        at_least=0,
        below=1,
    )
    batch_size: int = setting(64, "Pairs in each batch.", at_least=1, at_most=2**20)
    select_by: str = setting(
        "loss",
        "The validation metric for checkpoint selection and early stopping. bleu and chrf use greedy "
        "decoding.",
        choices=("loss", "bleu", "chrf"),
        section=Section.VALIDATION,
    )
    bleu_tokenizer: str | None = setting(
        None,
        "sacrebleu's tokeniser: none if the texts are tokenised. Default: by the references' script, zh "
        "for Chinese, char for Japanese, Korean, Thai and the like, or else 13a.",
        choices=("13a", "none", "intl", "zh", "char"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.init_from:  # That may bring another tokeniser.
            check_vocab_size(self.tokenizer, self.vocab_size)

    def check_layers(self) -> None:
        super().check_layers()
        self.check_causal("a decoder")

    def with_text_defaults(self) -> Self:
        config = self.or_else(**PARALLEL_SETS[self.dataset].settings) if self.dataset else self
        return config.or_else(vocab_size=_VOCAB_SIZES[self.tokenizer], beam_size=5, length_penalty=1.0)

    def with_training_defaults(self, steps_per_epoch: int, mean_width: float) -> Self:
        batches = self.default_batches(
            steps_per_epoch, mean_width, epochs=12, min_batches=1000, tokens=8_000_000
        )
        steps = self.planned_steps(steps_per_epoch, batches)
        rate = (0.001 if self.cell == "elman" else 0.003) * min(2, 256 / self.hidden_size)
        rate = min(rate, 0.003) if self.has_modern_layers else rate
        rate = 0.1 if self.optimizer == "sgd" else float(f"{rate:.2g}")
        return self.with_defaults(steps, rate, batches_per_epoch=steps_per_epoch)
