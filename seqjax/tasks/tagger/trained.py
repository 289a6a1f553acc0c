"""A trained tagger, loaded from its run directory."""

import dataclasses
import itertools
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import Params
from seqjax.data.io.conll import MAX_WORDS, TaggedFile
from seqjax.data.io.row_settings import TagFormat
from seqjax.errors import UsageError
from seqjax.models.probe import ProbeInputs
from seqjax.models.tagger import Inputs, Tagger
from seqjax.tasks.files import File, Files, as_sources
from seqjax.tasks.splitting import rows_to_score, stored_split_keys
from seqjax.tasks.stored import stored_config, stored_schema
from seqjax.tasks.tagger import scoring
from seqjax.tasks.tagger.config import COMMAND, Config
from seqjax.tasks.tagger.preprocessor import Preprocessor
from seqjax.tasks.tagger.sentences import Sentences
from seqjax.training.checkpoints import Checkpoints
from seqjax.training.run_directory import RunDirectory
from seqjax.training.task import Metrics

# What `evaluate` and `predict_file` can be told about a file.
FILE_KEYWORDS = ("encoding", "label_column", "text_column", "header")

_PREDICT_BATCH_SIZE = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    config: Config
    preprocessor: Preprocessor = dataclasses.field(repr=False)
    model: Tagger = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    step: int
    run: RunDirectory = dataclasses.field(repr=False)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.preprocessor.tags

    def evaluate(
        self,
        files: Files,
        *,
        encoding: str = "utf-8",
        label_column: str | None = None,
        text_column: str | None = None,
        header: bool | None = None,
    ) -> Metrics:
        """Scores tagged files."""
        settings = self._format(
            encoding=encoding, label_column=label_column, text_column=text_column, header=header
        )
        sentences = Sentences.read(as_sources(files), settings, stored_schema(self.run))
        sentences = sentences.take(
            rows_to_score(stored_split_keys(self.run), sentences.keys(), sentences.name)
        )
        scoring.warn_of_new_tags(sentences, self.preprocessor)
        examples = self.preprocessor.encode(sentences.words, sentences.tags)
        metrics = scoring.score(self.model, self.params, self.preprocessor, examples, sentences.tags)
        return metrics | {"examples": len(sentences.words), "words": len(examples.forms.values)}

    def predict(self, sentences: Iterable[str | Sequence[str]]) -> list[list[str]]:
        """Tags lists of words, or texts with spaces between their words."""
        return scoring.tag(
            self.model, self.params, self.preprocessor, self.preprocessor.encode(_words(sentences))
        )[0]

    def predict_file(
        self,
        path: File,
        *,
        encoding: str = "utf-8",
        label_column: str | None = None,
        text_column: str | None = None,
        header: bool | None = None,
        as_lines: bool | None = None,
    ) -> Iterator[str]:
        """The file's text with the tags put in, a part at a time. The path "-" is standard input.

        `as_lines` says whether it has a sentence on each line. By default its content decides.
        """
        settings = self._format(
            encoding=encoding, label_column=label_column, text_column=text_column, header=header
        )
        file = TaggedFile(as_sources(path)[0], settings, stored_schema(self.run), self.labels, as_lines)
        sentences = iter(file)
        while group := list(itertools.islice(sentences, _PREDICT_BATCH_SIZE)):
            yield "".join(map(file.with_tags, group, self.predict(each.words for each in group)))

    def as_function(self) -> Callable[[Params, Inputs], Any]:
        """`(params, inputs) -> logits [B, T, tags]`, to which a CRF adds its transitions."""
        return lambda params, inputs: self.model.apply({"params": params}, inputs)

    def encode(self, sentences: Iterable[str | Sequence[str]]) -> Inputs:
        """What `predict` takes, as one padded batch."""
        if not (words := _words(sentences)):
            raise ValueError("sentences is empty; expected at least one")
        examples, longest = self.preprocessor.encode(words), max(1, *map(len, words))
        inputs = self.preprocessor.inputs(examples, np.arange(len(words)), max(1, int(examples.widths.max())))
        # Long words widen a batch, and its logits should still have a step for each word.
        steps = {name: getattr(inputs, name) for name in ("words", "word_ends", "vectors")}
        return inputs._replace(**jax.tree.map(lambda each: each[:, :longest], steps))

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        """The embeddings that the run has learned."""
        return list(self.preprocessor.words)[1:], np.asarray(self.params["embedding"])[1:]

    def probe_inputs(self, text: str | None) -> ProbeInputs:
        """The word layers, on `text`."""
        if text is None:
            raise UsageError("give the text to analyse, with --text or --input")
        words = text.split()[:MAX_WORDS]
        xs = np.asarray(self.model.bind({"params": self.params}).features(self.encode([words])))
        return ProbeInputs(self.model.stack, self.params["recurrent"]["weights"], xs[:, : len(words)], words)

    def _format(self, **given: Any) -> TagFormat:
        return TagFormat(comments=self.config.comments, **given)


def _words(sentences: Iterable[str | Sequence[str]]) -> list[list[str]]:
    if isinstance(sentences, str):
        raise TypeError("sentences is one text; expected a list of them")
    rows = [row.split() if isinstance(row, str) else row for row in sentences]
    if any(len(row) > MAX_WORDS for row in rows):
        raise UsageError(f"a sentence is longer than the limit of {MAX_WORDS:,} words")
    return [[unicodedata.normalize("NFC", word) for word in row] for row in rows]


def load(workdir: str | os.PathLike[str]) -> TrainedModel:
    """The best checkpoint so far of the run in `workdir`, which may still be training."""
    run = RunDirectory(workdir)
    config, checkpoints = stored_config(run, Config, COMMAND), Checkpoints(run.path)
    checkpoints.require_one()
    preprocessor = Preprocessor.load(run, config)
    model = preprocessor.make_model(config)
    step, params = checkpoints.best_params(
        jax.eval_shape(lambda: preprocessor.init_params(model, jax.random.key(0)))
    )
    return TrainedModel(config, preprocessor, model, params, step, run)
