"""A trained classifier, loaded from its run directory."""

import dataclasses
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
import pandas as pd

from seqjax.data.io.hashes import file_hashes
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.rows import RowReader
from seqjax.data.io.tables import TableSource, format_by_name, name_of
from seqjax.data.labelled import LabelledRows
from seqjax.errors import UsageError
from seqjax.models.classifier import Inputs
from seqjax.models.probe import ProbeInputs
from seqjax.outputs import check_output
from seqjax.pictures import save_png
from seqjax.settings import Settings, setting
from seqjax.tasks.base import BuiltInModel, File, Files, as_sources
from seqjax.tasks.classifier import report
from seqjax.tasks.classifier.model import make_stack
from seqjax.tasks.classifier.output import Predictions, write_csv, write_json_lines
from seqjax.tasks.classifier.preprocessor import Examples
from seqjax.tasks.classifier.scoring import (
    Scores,
    accuracy_and_macro_f1,
    head_logits,
    log_probabilities,
    majority_confusion,
)
from seqjax.tasks.splitting import rows_to_score, stored_split_keys
from seqjax.training.metrics import Metrics

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Confusion(Settings):
    confusion: str | None = setting(
        None, "Draw a classifier's confusion matrix in this .png file.", is_path=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.confusion:
            check_output(self.confusion, "seqjax evaluate --confusion", ".png")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kept(Settings):
    keep_columns: tuple[str, ...] = setting(
        (), "Columns that a classifier copies from the input, such as an id."
    )


class TrainedModel(BuiltInModel):
    noun, formats = "a classifier", ("csv", "jsonl")

    @property
    def labels(self) -> tuple[str, ...]:
        return self.preprocessor.labels

    def evaluate(
        self,
        files: Files,
        file_format: FileFormat | None = None,
        *,
        confusion: str | os.PathLike[str] | None = None,
    ) -> Metrics:
        """Scores labelled files, and logs the per-class table. `confusion` names a picture to write."""
        split_keys, paths = stored_split_keys(self.run), as_sources(files)
        keys, truncated = list[np.ndarray](), 0
        # The rows are read once, and only the last of them settles which are to be scored.
        whole, new = Scores.empty(len(self.labels)), Scores.empty(len(self.labels))
        for path in paths:
            reader, before = self._open(path, file_format, labelled=True), whole.confusion.sum()
            for frame in reader:
                examples = self.preprocessor.encode(frame)
                truncated += examples.truncated
                assert examples.labels is not None
                keys.append(LabelledRows(reader.name, frame, {}).keys())
                log_p, is_new = self._log_probabilities(examples), split_keys.are_new(keys[-1])
                whole.add(log_p, examples.labels)
                new.add(log_p[is_new], examples.labels[is_new])
            if whole.confusion.sum() == before:
                raise UsageError(f"{reader.name} has no rows")
        name = ", ".join(map(name_of, paths))
        scores = whole if rows_to_score(split_keys, np.concatenate(keys), name).all() else new
        _log.info("%s", report.class_table(scores.confusion, self.preprocessor))
        if confusion is not None:
            save_png(confusion, report.draw_confusion(scores.confusion, self.preprocessor))
        baseline, _ = accuracy_and_macro_f1(
            majority_confusion(scores.confusion, self.preprocessor.label_counts)
        )
        counts = {"examples": int(scores.confusion.sum()), "cut_examples": truncated}
        return scores.metrics() | {"majority_accuracy": baseline} | counts

    def predict(self, sequences: Iterable[str | np.ndarray]) -> Predictions:
        """Labels texts, or arrays `[T, D]`. A model that has further columns needs `predict_file`."""
        if (frame := self._frame(sequences)).empty:
            return Predictions([], np.zeros((0, len(self.labels))), {})
        return self._predict(self.preprocessor.encode(frame), {})

    def evaluate_command(self, paths: Sequence[str], files: FileFormat, picture: Confusion) -> Metrics:
        return self.evaluate(paths, files, confusion=picture.confusion)

    def predict_command(self, path: str, output_format: str, files: FileFormat, kept: Kept) -> None:
        parts = self.predict_file(path, files, keep=kept.keep_columns)
        if output_format == "jsonl":
            write_json_lines(parts, self.labels, sys.stdout)
        else:
            write_csv(parts, self.labels, kept.keep_columns, sys.stdout)

    def encode(self, sequences: Iterable[str | np.ndarray]) -> Inputs:
        """What `predict` takes, as one padded batch."""
        if (frame := self._frame(sequences)).empty:
            raise ValueError("sequences is empty; expected at least one")
        examples, whole = self.preprocessor.encode(frame), self.model.pooling == "concat"
        width = self.preprocessor.max_length if whole else max(1, int(examples.sequences.lengths.max()))
        return self.preprocessor.inputs(examples, np.arange(len(examples)), width)

    def predict_file(
        self, path: File, file_format: FileFormat | None = None, *, keep: Sequence[str] = ()
    ) -> Iterator[Predictions]:
        """Labels a file's rows in order, a few thousand at a time. The path "-" is standard input."""
        truncated = 0
        for frame in self._open(as_sources(path)[0], file_format, labelled=False, keep=keep):
            examples = self.preprocessor.encode(frame)
            truncated += examples.truncated
            yield self._predict(examples, {name: frame[f"kept:{name}"].tolist() for name in keep})
        if truncated:
            _log.info(
                f"Rows truncated at the run's --max_length={self.preprocessor.max_length}: {truncated:,}."
            )

    def token_vectors(self) -> tuple[list[str], np.ndarray]:
        """The tokens that have a vector of their own, and those vectors."""
        preprocessor = self.preprocessor
        if preprocessor.tokenizer is None or self.config.one_hot:
            raise UsageError("this run has no embeddings: its inputs are numbers or one-hot vectors")
        tokens = np.array(preprocessor.tokenizer.tokens(), object)
        vectors, has_one = np.zeros((len(tokens), 1), np.float32), np.zeros(len(tokens), bool)
        if preprocessor.pretrained is not None:
            vectors, has_one = preprocessor.pretrained, np.count_nonzero(preprocessor.pretrained, axis=1) > 0
        if preprocessor.table_rows is not None:
            learned = preprocessor.table_rows > 0
            vectors = (
                vectors + learned[:, None] * np.asarray(self.params["embedding"])[preprocessor.table_rows]
            )
            has_one = has_one | learned
        return tokens[has_one].tolist(), vectors[has_one]

    def probe_inputs(self, text: str | None) -> ProbeInputs:
        """The recurrent layers, on what they get of `text`."""
        if self.model.stack is None or self.preprocessor.tokenizer is None:
            raise UsageError("the run has no recurrent layers that read text")
        if text is None:
            raise UsageError("give the text to analyse, with --text or --input")
        inputs, tokens = self.encode([text]), self.preprocessor.tokenizer.tokens()
        labels = [tokens[index] for index in self.preprocessor.encode(self._frame([text])).sequences.values]
        if self.config.one_hot:
            xs = jax.nn.one_hot(inputs.tokens, self.model.table_size)
        else:
            _, sown = self.model.apply({"params": self.params}, inputs, mutable="intermediates")
            (xs,) = sown["intermediates"]["recurrent_inputs"]
        stack = make_stack(self.config, self.config.make_cells())
        return ProbeInputs(
            stack, self.params["recurrent"]["weights"], np.asarray(xs)[:, : len(labels)], labels
        )

    def _frame(self, sequences: Iterable[str | np.ndarray]) -> pd.DataFrame:
        if isinstance(sequences, str):
            raise TypeError("sequences is one text; expected a list of them")
        if columns := self.config.numeric_columns + self.config.category_columns:
            raise UsageError(f"this model also needs the columns {', '.join(columns)}; use predict_file")
        rows = [row.strip() if isinstance(row, str) else np.asarray(row, float) for row in sequences]
        for index, row in enumerate(rows):
            if not isinstance(row, str) and not (row.ndim == 2 and np.isfinite(row).all()):
                raise ValueError(f"sequences[{index}] is neither a text nor finite numbers of shape [T, D]")
        sequence = pd.Series(rows, dtype=object)
        return pd.DataFrame({"file": "the input", "line": sequence.index + 1, "sequence": sequence})

    def _log_probabilities(self, examples: Examples) -> np.ndarray:
        log_p = np.empty((len(examples), len(self.labels)))
        for rows, logits in head_logits(self.model, self.params, self.preprocessor, examples):
            log_p[rows] = log_probabilities(logits, self.state["blend"])
        return log_p

    def _predict(self, examples: Examples, kept: dict[str, list[str]]) -> Predictions:
        log_p = self._log_probabilities(examples)
        return Predictions([self.labels[index] for index in log_p.argmax(axis=1)], np.exp(log_p), kept)

    def _open(
        self,
        source: TableSource,
        file_format: FileFormat | None,
        labelled: bool,
        keep: Sequence[str] = (),
    ) -> RowReader:
        run = self.config.row_settings()
        given = (file_format or FileFormat()).or_else(decimal=run.decimal)
        settings = dataclasses.replace(run, **given.as_dict())
        schema = self.schema
        if schema.format == "labelled_lines" and not labelled:
            # The run's own files are known to start each line with a label.
            own = self.run.existing_record()["data_files"].values()
            if set(own).intersection(file_hashes([source]).values()) and not format_by_name(source):
                settings = settings.or_else(format=schema.format)
        return RowReader(
            source, settings, labelled=labelled, trained_on=schema, known_labels=self.labels, keep=keep
        )
