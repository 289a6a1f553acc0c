"""A trained classifier, loaded from its run directory."""

import csv
import dataclasses
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from seqjax.data.holding_out import rows_to_score
from seqjax.data.io.hashes import file_hashes
from seqjax.data.io.labelled_objects import as_tables
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.rows import RowReader
from seqjax.data.io.tables import TableSource, format_by_name, name_of
from seqjax.data.labelled import LabelledRows
from seqjax.errors import UsageError
from seqjax.interop import Signature
from seqjax.models.classifier import Classifier, Inputs
from seqjax.models.probe import ProbeInputs
from seqjax.models.recurrent_inputs import recurrent_inputs
from seqjax.pictures import PICTURE_FILE, check_picture, save_picture
from seqjax.settings import Settings, setting
from seqjax.spreadsheets import as_text
from seqjax.tasks.base import BuiltInModel
from seqjax.tasks.classifier.preprocessor import ARRAYS_FILE, Examples
from seqjax.tasks.classifier.signature import signature
from seqjax.tasks.splitting import stored_split_keys
from seqjax.training.metrics import Metrics

_log = logging.getLogger(__name__)

_PROBE_ROWS, _NOISE_STEPS = 64, 256


class Predictions(NamedTuple):
    labels: list[Any]  # the classes, or in regression numbers
    probabilities: np.ndarray  # [rows, classes], in the order of `TrainedModel.labels`
    kept: dict[str, list[str]]  # columns copied from the input


@dataclasses.dataclass(frozen=True, kw_only=True)
class Confusion(Settings):
    confusion: str | None = setting(
        None, f"Draw a classifier's confusion matrix in {PICTURE_FILE}.", is_path=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.confusion:
            check_picture(self.confusion, "seqjax evaluate --confusion")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kept(Settings):
    keep_columns: tuple[str, ...] = setting(
        (), "Columns that a classifier copies from the input, such as an id."
    )


class TrainedModel(BuiltInModel):
    noun, formats = "a classifier", ("csv", "jsonl")
    files_in_signature = (ARRAYS_FILE,)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.preprocessor.labels

    def evaluate(
        self,
        files: Any,
        file_format: FileFormat | None = None,
        *,
        confusion: str | os.PathLike[str] | None = None,
    ) -> Metrics:
        """Scores labelled files or rows in memory, and logs a table. `confusion` names a picture to write."""
        if confusion is not None and self.config.regression:
            raise UsageError(f"--confusion is for classes, and {self.run.path} was trained with --regression")
        split_keys, tables = (
            stored_split_keys(self.run),
            as_tables(files, file_format or FileFormat(), "the data"),
        )
        keys, truncated = list[np.ndarray](), 0
        # The rows are read once, and only the last of them settles which are to be scored.
        whole, new = self.task.empty_scores(), self.task.empty_scores()
        for table in tables:
            reader, before = self._open(table, file_format, labelled=True), len(whole)
            for frame in reader:
                examples = self.preprocessor.encode(frame)
                truncated += examples.truncated
                keys.append(LabelledRows(reader.name, frame, {}).keys())
                answers, is_new = self._answers(examples), split_keys.are_new(keys[-1])
                whole.add(answers, examples.labels)
                new.add(answers[is_new], examples.labels[is_new])
            if len(whole) == before:
                raise UsageError(f"{reader.name} has no rows")
        name = ", ".join(map(name_of, tables))
        scores = whole if rows_to_score(split_keys, np.concatenate(keys), name).all() else new
        _log.info("%s", scores.table())
        if confusion is not None:
            save_picture(confusion, scores.draw_confusion(), "seqjax evaluate --confusion")
        return scores.metrics() | scores.baseline() | {"examples": len(scores), "cut_examples": truncated}

    def predict(self, sequences: Any) -> Predictions:
        """Labels texts, arrays `[T, D]`, or the rows of a DataFrame, a dict of columns or a list of dicts."""
        if (frame := self._frame(sequences)).empty:
            return Predictions([], np.zeros((0, len(self.labels))), {})
        return self._predict(self.preprocessor.encode(frame), {})

    def evaluate_command(self, paths: Sequence[str], files: FileFormat, picture: Confusion) -> Metrics:
        return self.evaluate(paths, files, confusion=picture.confusion)

    def predict_command(self, path: str, output_format: str, files: FileFormat, kept: Kept) -> None:
        parts = self.predict_file(path, files, keep=kept.keep_columns)
        if output_format == "jsonl":
            _write_json_lines(parts, self.labels)
        else:
            _write_csv(parts, self.labels, kept.keep_columns)

    def encode(self, sequences: Any) -> Inputs:
        """What `predict` takes, as one padded batch."""
        if (frame := self._frame(sequences)).empty:
            raise ValueError("sequences is empty; expected at least one")
        return self._padded(self.preprocessor.encode(frame))

    def predict_file(
        self, path: Any, file_format: FileFormat | None = None, *, keep: Sequence[str] = ()
    ) -> Iterator[Predictions]:
        """Labels a file's rows in order, a few thousand at a time. The path "-" is standard input."""
        truncated = 0
        for frame in self._unlabelled(path, file_format, keep):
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

    def reads_text(self, path: str) -> bool:
        return bool(self.preprocessor.tokenizer) and not format_by_name(path)

    def signature(self) -> Signature:
        return signature(self)

    def probe_inputs(self, text: str | None, path: str | None = None) -> ProbeInputs:
        """The recurrent layers, on what they get of `text` or of the first rows of the file `path`."""
        if isinstance(self.model, Classifier) and not self.model.stack:
            raise UsageError("the run has no recurrent layers to look into")
        tokenizer, scale = self.preprocessor.tokenizer, self.preprocessor.step_scale
        if path and (scale or format_by_name(path)):
            frame = next(iter(self._open(path, None, labelled=False)), None)
            if frame is None:
                raise UsageError(f"{path} has no rows")
            rows = frame["sequence"].tolist()[:_PROBE_ROWS]
        elif text is not None:
            rows = [text]
        elif scale:
            _log.info("There is no --input, so the layers get white noise on the scale of the training rows.")
            rows = [np.random.default_rng(0).normal(scale.mean, scale.std, (_NOISE_STEPS, len(scale.mean)))]
        else:
            raise UsageError("give the text to analyse, with --text or --input")
        # The further columns join after the recurrent layers, so any values will do.
        frame = pd.DataFrame({"file": path or "--text", "sequence": pd.Series(rows, dtype=object)})
        frame[[f"number:{name}" for name in self.config.numeric_columns]] = np.nan
        frame[[f"category:{name}" for name in self.config.category_columns]] = ""
        examples = dataclasses.replace(self.preprocessor, truncates=True).encode(frame)
        inputs = self._padded(examples)
        xs: Any
        if isinstance(self.model, Classifier):
            stack, params, xs = self.model.recurrent_part(self.params, inputs)
        else:
            stack, params, xs = recurrent_inputs(lambda: self.task.outputs(self.params, inputs, None))
        tokens, lengths = tokenizer and tokenizer.tokens(), examples.sequences.lengths
        labels = [tokens[index] for index in examples.sequences[0]] if tokens else []
        return ProbeInputs(stack, params, np.asarray(xs)[lengths >= lengths[0], : lengths[0]], labels)

    def _frame(self, sequences: Any) -> pd.DataFrame:
        if isinstance(sequences, str):
            raise TypeError("sequences is one text; expected a list of them")
        sequences = sequences if isinstance(sequences, pd.DataFrame | Mapping) else list(sequences)
        if not isinstance(sequences, list) or any(isinstance(row, Mapping) for row in sequences):
            return pd.concat([*self._unlabelled(sequences)] or [pd.DataFrame()], ignore_index=True)
        if columns := self.config.numeric_columns + self.config.category_columns:
            raise UsageError(f"this model also needs the columns {', '.join(columns)}; give a DataFrame")
        rows = [row.strip() if isinstance(row, str) else np.asarray(row, float) for row in sequences]
        for index, row in enumerate(rows):
            if not isinstance(row, str) and not (row.ndim == 2 and np.isfinite(row).all()):
                raise ValueError(f"sequences[{index}] is neither a text nor finite numbers of shape [T, D]")
        sequence = pd.Series(rows, dtype=object)
        return pd.DataFrame({"file": "the input", "line": sequence.index + 1, "sequence": sequence})

    def _padded(self, examples: Examples) -> Inputs:
        width = self.task.fixed_width or max(1, int(examples.sequences.lengths.max()))
        return self.preprocessor.inputs(examples, np.arange(len(examples)), width)

    def _answers(self, examples: Examples) -> np.ndarray:
        rows, outputs = map(
            np.concatenate, zip(*self.task.batched_outputs(self.params, examples), strict=True)
        )
        return self.task.answers(outputs[np.argsort(rows)], self.state)

    def _predict(self, examples: Examples, kept: dict[str, list[str]]) -> Predictions:
        answers = self._answers(examples)
        if self.config.regression:
            return Predictions(answers.tolist(), np.zeros((len(answers), 0)), kept)
        return Predictions([self.labels[index] for index in answers.argmax(axis=1)], np.exp(answers), kept)

    def _unlabelled(
        self, data: Any, file_format: FileFormat | None = None, keep: Sequence[str] = ()
    ) -> Iterator[pd.DataFrame]:
        for table in as_tables(data, file_format or FileFormat(), "the data"):
            yield from self._open(table, file_format, labelled=False, keep=keep)

    def _open(
        self, source: TableSource, file_format: FileFormat | None, labelled: bool, keep: Sequence[str] = ()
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


def _write_csv(parts: Iterable[Predictions], labels: Sequence[str], keep: Sequence[str]) -> None:
    """The label, each class's probability, and the kept columns. The header waits for the first rows."""
    writer, kept = csv.writer(sys.stdout, lineterminator="\n"), dict.fromkeys(keep)
    columns = ["label", *(f"p_{label}" for label in labels)]
    header = [columns + [as_text(f"input_{name}" if name.casefold() in columns else name) for name in kept]]
    for part in parts:
        rows = zip(part.labels, part.probabilities.tolist(), *part.kept.values(), strict=True)
        writer.writerows(header)
        writer.writerows(
            [as_text(label) if labels else label, *(f"{p:.8f}" for p in probabilities), *map(as_text, cells)]
            for label, probabilities, *cells in rows
        )
        sys.stdout.flush()
        header = []
    writer.writerows(header)


def _write_json_lines(parts: Iterable[Predictions], labels: Sequence[str]) -> None:
    for part in parts:
        rows = zip(part.labels, part.probabilities.tolist(), *part.kept.values(), strict=True)
        for label, probabilities, *cells in rows:
            row = {"label": label}
            row |= {"probabilities": dict(zip(labels, probabilities, strict=True))} if labels else {}
            row |= {"input": dict(zip(part.kept, cells, strict=True))} if cells else {}
            sys.stdout.write(json.dumps(row, ensure_ascii=False) + "\n")
        sys.stdout.flush()
