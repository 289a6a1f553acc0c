"""A trained tagger, loaded from its run directory."""

import functools
import itertools
import sys
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import jax
import numpy as np

from seqjax.data.holding_out import rows_to_score
from seqjax.data.io.conll import MAX_WORDS, TaggedFile
from seqjax.data.io.row_settings import FileFormat, TagFormat
from seqjax.data.text.sentences import Sentences, words_to_tag
from seqjax.errors import UsageError
from seqjax.interop import Signature
from seqjax.models.probe import ProbeInputs
from seqjax.models.recurrent_inputs import recurrent_inputs
from seqjax.models.tagger import Inputs, Tagger
from seqjax.tasks.base import BuiltInModel, File, as_sources
from seqjax.tasks.splitting import stored_split_keys
from seqjax.tasks.tagger.data import encode_held_out
from seqjax.tasks.tagger.preprocessor import VECTORS_FILE
from seqjax.tasks.tagger.signature import signature
from seqjax.training.metrics import Metrics

_FileFlags = Annotated[FileFormat, "encoding", "label_column", "text_column", "header"]
_Layout = Annotated[FileFormat, "format"]

_PREDICT_BATCH_SIZE = 2048


class TrainedModel(BuiltInModel):
    noun, formats = "a tagger", ("text",)
    files_in_signature = (VECTORS_FILE,)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.preprocessor.tags

    def evaluate(self, files: Any, **reading: Any) -> Metrics:
        """Scores tagged files, or data in memory.

        `reading` is any of `encoding`, `label_column`, `text_column` and `header`.
        """
        given = Sentences.read(files, self._format(**reading), self.schema)
        sentences = given.take(rows_to_score(stored_split_keys(self.run), given.keys(), given.name))
        examples = encode_held_out(sentences, self.preprocessor)
        metrics = self.task.evaluate(self.params, self.state, examples)
        return metrics | {"examples": len(sentences.words), "words": len(examples.forms.values)}

    def predict(self, sentences: Any, **reading: Any) -> list[list[str]]:
        """Tags lists of words, texts with spaces between their words, or data in memory."""
        words = words_to_tag(sentences, functools.partial(self._open, **reading))
        return self.task.tag(self.params, self.preprocessor.encode(words))[0]

    def predict_file(self, path: File, *, as_lines: bool | None = None, **reading: Any) -> Iterator[str]:
        """The file's text with the tags put in, a part at a time. The path "-" is standard input.

        `as_lines` says whether it has a sentence on each line. By default its content decides.
        """
        file = self._open(path, as_lines, **reading)
        sentences = iter(file)
        while group := list(itertools.islice(sentences, _PREDICT_BATCH_SIZE)):
            tags, _ = self.task.tag(self.params, self.preprocessor.encode([each.words for each in group]))
            yield "".join(map(file.with_tags, group, tags))

    def evaluate_command(self, paths: Sequence[str], files: _FileFlags) -> Metrics:
        return self.evaluate(paths, **_keywords(files))

    def predict_command(self, path: str, output_format: str, files: _FileFlags, layout: _Layout) -> None:
        if layout.format not in (None, "lines", "table"):
            raise UsageError(f"--format={layout.format}: a tagger reads lines or a table")
        as_lines = None if layout.format is None else layout.format == "lines"
        sys.stdout.writelines(self.predict_file(path, as_lines=as_lines, **_keywords(files)))

    def encode(self, sentences: Any) -> Inputs:
        """What `predict` takes, as one padded batch."""
        if not (words := words_to_tag(sentences, self._open)):
            raise ValueError("sentences is empty; expected at least one")
        examples, longest = self.preprocessor.encode(words), max(1, *map(len, words))
        inputs = self.preprocessor.inputs(examples, np.arange(len(words)), max(1, int(examples.widths.max())))
        # Long words widen a batch, and its logits should still have a step for each word.
        steps = {name: getattr(inputs, name) for name in ("words", "word_ends", "vectors")}
        return inputs._replace(**jax.tree.map(lambda each: each[:, :longest], steps))

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        """The embeddings that the run has learned."""
        if not isinstance(self.model, Tagger):
            return super().token_vectors()
        return list(self.preprocessor.words)[1:], np.asarray(self.params["embedding"])[1:]

    def reads_text(self, path: str) -> bool:
        return True

    def signature(self) -> Signature:
        return signature(self)

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs:
        """The word layers, on `text`."""
        if text is None:
            raise UsageError("give the text to analyse, with --text or --input")
        words = text.split()[:MAX_WORDS]
        if not isinstance(self.model, Tagger):
            return ProbeInputs(
                *recurrent_inputs(lambda: self.task.predict(self.params, self.encode([words]))), words
            )
        xs = np.asarray(self.task.bound(self.params).features(self.encode([words])))
        return ProbeInputs(self.model.stack, self.params["recurrent"]["weights"], xs[:, : len(words)], words)

    def _open(self, path: File, as_lines: bool | None = None, **reading: Any) -> TaggedFile:
        return TaggedFile(as_sources(path)[0], self._format(**reading), self.schema, self.labels, as_lines)

    def _format(self, **given: Any) -> TagFormat:
        return TagFormat(comments=self.config.comments, **given)


def _keywords(files: FileFormat) -> dict[str, Any]:
    return {name: getattr(files, name) for name in typing.get_args(_FileFlags)[1:]}
