"""A trained tagger, loaded from its run directory."""

import itertools
import sys
import typing
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import jax
import numpy as np

from seqjax.data.holding_out import rows_to_score
from seqjax.data.io.conll import MAX_WORDS, TaggedFile
from seqjax.data.io.row_settings import FileFormat, TagFormat
from seqjax.errors import UsageError
from seqjax.models.probe import ProbeInputs
from seqjax.models.tagger import Inputs
from seqjax.tasks.base import BuiltInModel, File, Files, as_sources
from seqjax.tasks.splitting import stored_split_keys
from seqjax.tasks.tagger import scoring
from seqjax.tasks.tagger.data import Tagged
from seqjax.tasks.tagger.sentences import Sentences
from seqjax.training.metrics import Metrics

_FileFlags = Annotated[FileFormat, "encoding", "label_column", "text_column", "header"]
_Layout = Annotated[FileFormat, "format"]

_PREDICT_BATCH_SIZE = 2048


class TrainedModel(BuiltInModel):
    noun, formats = "a tagger", ("text",)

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
        sentences = Sentences.read(as_sources(files), settings, self.schema)
        sentences = sentences.take(
            rows_to_score(stored_split_keys(self.run), sentences.keys(), sentences.name)
        )
        scoring.warn_of_new_tags(sentences, self.preprocessor)
        examples = self.preprocessor.encode(sentences.words, sentences.tags)
        metrics = self.task.evaluate(self.params, self.state, Tagged(examples, sentences.tags))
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
        file = TaggedFile(as_sources(path)[0], settings, self.schema, self.labels, as_lines)
        sentences = iter(file)
        while group := list(itertools.islice(sentences, _PREDICT_BATCH_SIZE)):
            yield "".join(map(file.with_tags, group, self.predict(each.words for each in group)))

    def evaluate_command(self, paths: Sequence[str], files: _FileFlags) -> Metrics:
        return self.evaluate(paths, **_keywords(files))

    def predict_command(self, path: str, output_format: str, files: _FileFlags, layout: _Layout) -> None:
        if layout.format not in (None, "lines", "table"):
            raise UsageError(f"--format={layout.format}: a tagger reads lines or a table")
        as_lines = None if layout.format is None else layout.format == "lines"
        sys.stdout.writelines(self.predict_file(path, as_lines=as_lines, **_keywords(files)))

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


def _keywords(files: FileFormat) -> dict[str, Any]:
    return {name: getattr(files, name) for name in typing.get_args(_FileFlags)[1:]}


def _words(sentences: Iterable[str | Sequence[str]]) -> list[list[str]]:
    if isinstance(sentences, str):
        raise TypeError("sentences is one text; expected a list of them")
    rows = [row.split() if isinstance(row, str) else row for row in sentences]
    if any(len(row) > MAX_WORDS for row in rows):
        raise UsageError(f"a sentence is longer than the limit of {MAX_WORDS:,} words")
    return [[unicodedata.normalize("NFC", word) for word in row] for row in rows]
