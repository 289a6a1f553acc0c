"""What turns rows into a model's inputs, and how a run directory stores it."""

import dataclasses
import json
from typing import Any, Self

import numpy as np
import pandas as pd

from seqjax.data.batching import Ragged
from seqjax.data.io.tables import place
from seqjax.data.label_scale import LabelScale
from seqjax.data.standardiser import Standardiser
from seqjax.data.text.row_tokenizer import RowTokenizer
from seqjax.data.text.tfidf import TfidfNgrams
from seqjax.errors import UsageError, listed, shortened
from seqjax.models.classifier import Inputs
from seqjax.tasks.classifier.config import Config
from seqjax.training.run_directory import RunDirectory, as_archive

TOKENIZER_FILE = "tokenizer.json"
_LABELS_FILE = "labels.json"
_CATEGORIES_FILE = "categories.json"
ARRAYS_FILE = "encoder.npz"


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    sequences: Ragged  # of token ids, or of standardised vectors
    numbers: np.ndarray | None
    categories: np.ndarray | None
    labels: Any  # the classes' indices, or numbers in their own units; `None` if the rows have none
    truncated: int  # rows that were longer than the limit

    def __len__(self) -> int:
        return len(self.sequences)


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessor:
    """Everything here is fitted on the training split. What a model does not use is `None`."""

    labels: tuple[str, ...]  # the classes, of which regression has none
    label_counts: np.ndarray
    max_length: int
    truncates: bool  # whether a longer row is truncated, or else refused
    label_scale: LabelScale | None = None
    tokenizer: RowTokenizer | None = None
    # For each token, its row in the model's own table. Row 0 is shared by all that have none.
    table_rows: np.ndarray | None = None
    pretrained: np.ndarray | None = None
    ngrams: TfidfNgrams | None = None
    step_scale: Standardiser | None = None
    numeric_columns: tuple[str, ...] = ()
    number_scale: Standardiser | None = None
    categories: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def encode(self, frame: pd.DataFrame) -> Examples:
        labels = self._encode_labels(frame) if "label" in frame else None
        numbers = categories = None
        if self.number_scale is not None:
            values = numbers_of(frame, self.numeric_columns)
            numbers = np.concatenate([self.number_scale(values), np.isnan(values)], axis=1)
        if self.categories:
            codes = [
                pd.Index(known).get_indexer(frame[f"category:{name}"])
                for name, known in self.categories.items()
            ]
            categories = np.stack(codes, axis=1).astype(np.int32) + 1
        sequences, truncated = self._encode_sequences(frame)
        if truncated.any() and not self.truncates:
            row = frame.iloc[truncated.argmax()]
            raise UsageError(
                f"{place(row['file'], row['line'])}: the row is longer than the limit of {self.max_length:,} "
                "steps. Shorten it, or train with --max_length=N, which truncates rows to N steps"
            )
        return Examples(sequences, numbers, categories, labels, int(truncated.sum()))

    def inputs(self, examples: Examples, rows: np.ndarray, width: int) -> Inputs:
        """These rows, padded to `width` steps."""
        padded, lengths = examples.sequences.padded(rows, width), examples.sequences.lengths[rows]

        def pick(table: np.ndarray | None, indices: np.ndarray) -> np.ndarray | None:
            return None if table is None else table[indices]

        return Inputs(
            lengths,
            tokens=pick(self.table_rows, padded),
            vectors=padded if self.tokenizer is None else pick(self.pretrained, padded),
            numbers=pick(examples.numbers, rows),
            categories=pick(examples.categories, rows),
            ngrams=self.ngrams and self.ngrams(padded, lengths),
        )

    def blank_inputs(self, width: int) -> Inputs:
        """One row of no steps, with the shapes that a model is made for."""
        scale, columns = self.step_scale, len(self.numeric_columns)
        steps = np.zeros((0, len(scale.mean)), np.float32) if scale else np.zeros(0, np.int32)
        numbers = np.zeros((1, 2 * columns), np.float32) if columns else None
        categories = np.zeros((1, len(self.categories)), np.int32)
        return self.inputs(
            Examples(Ragged(steps, [0]), numbers, categories, None, 0), np.zeros(1, int), width
        )

    def limited_to(self, max_length: int, truncates: bool) -> Self:
        tokenizer = self.tokenizer and dataclasses.replace(self.tokenizer, max_length=max_length)
        return dataclasses.replace(self, max_length=max_length, truncates=truncates, tokenizer=tokenizer)

    def files(self) -> dict[str, str | bytes]:
        arrays = {
            "label_counts": self.label_counts,
            "label_scale": np.array(dataclasses.astuple(self.label_scale)) if self.label_scale else None,
            "max_length": None if self.truncates else np.array(self.max_length),
            "table_rows": self.table_rows,
            "pretrained": self.pretrained,
        }
        if self.ngrams:
            arrays |= {"ngram_keys": self.ngrams.keys, "ngram_idf": self.ngrams.idf}
        for name, scale in (("step_scale", self.step_scale), ("number_scale", self.number_scale)):
            arrays[name] = None if scale is None else np.stack([scale.mean, scale.std])
        files: dict[str, str | bytes] = {
            _LABELS_FILE: json.dumps(self.labels, ensure_ascii=False),
            ARRAYS_FILE: as_archive(arrays),
        }
        if self.categories:
            files[_CATEGORIES_FILE] = json.dumps(self.categories, ensure_ascii=False)
        if self.tokenizer:
            files[TOKENIZER_FILE] = self.tokenizer.backend.to_str()
        return files

    @classmethod
    def load(cls, run: RunDirectory, config: Config) -> Self:
        arrays = run.read_arrays(ARRAYS_FILE)
        max_length = config.max_length or int(arrays["max_length"])
        scales = {
            name: Standardiser(*arrays[name]) for name in ("step_scale", "number_scale") if name in arrays
        }
        return cls(
            labels=tuple(run.read_json(_LABELS_FILE)),
            label_counts=arrays["label_counts"],
            max_length=max_length,
            truncates=config.max_length is not None,
            label_scale=LabelScale(*arrays["label_scale"].tolist()) if config.regression else None,
            tokenizer=None if "step_scale" in scales else stored_tokenizer(run, config, max_length),
            table_rows=arrays.get("table_rows"),
            pretrained=arrays.get("pretrained"),
            ngrams=TfidfNgrams(config.ngrams, arrays["ngram_keys"], arrays["ngram_idf"])
            if config.ngrams
            else None,
            step_scale=scales.get("step_scale"),
            numeric_columns=config.numeric_columns,
            number_scale=scales.get("number_scale"),
            categories=run.read_json(_CATEGORIES_FILE) if config.category_columns else {},
        )

    def _encode_labels(self, frame: pd.DataFrame) -> np.ndarray:
        if self.label_scale:
            return frame["label"].to_numpy(float)
        ids = pd.Index(self.labels).get_indexer(frame["label"]).astype(np.int32)
        if (ids < 0).any():
            row = frame.iloc[np.argmin(ids)]
            raise UsageError(
                f"{place(row['file'], row['line'])}: the label {shortened(row['label'])} was not seen in "
                f"training, where the labels are {listed(self.labels)}"
            )
        return ids

    def _encode_sequences(self, frame: pd.DataFrame) -> tuple[Ragged, np.ndarray]:
        check_sequences(frame, None if self.step_scale is None else len(self.step_scale.mean))
        if self.tokenizer is not None:
            return self.tokenizer.encode(frame["sequence"].tolist())
        assert self.step_scale
        rows = [row[: self.max_length] for row in frame["sequence"]]
        truncated = np.array([len(row) > self.max_length for row in frame["sequence"]])
        return Ragged(self.step_scale(np.concatenate(rows)), list(map(len, rows))), truncated


def stored_tokenizer(run: RunDirectory, config: Config, max_length: int) -> RowTokenizer:
    kmer_size = config.kmer_size if config.tokenizer == "kmer" else None
    return RowTokenizer.load(run.path / TOKENIZER_FILE, max_length, kmer_size)


def numbers_of(frame: pd.DataFrame, columns: tuple[str, ...]) -> np.ndarray:
    return frame[[f"number:{name}" for name in columns]].to_numpy(float)


def feature_count(sequence: str | np.ndarray) -> int | None:
    """The numbers in each step, or `None` for a text."""
    return None if isinstance(sequence, str) else sequence.shape[1]


def check_sequences(frame: pd.DataFrame, features: int | None) -> None:
    def describe(count: int | None) -> str:
        return "text" if count is None else f"numeric sequences [N, T, {count}]"

    for index, sequence in enumerate(frame["sequence"].tolist()):
        if (found := feature_count(sequence)) != features:
            file = frame["file"].iloc[index]
            raise UsageError(f"{file} holds {describe(found)}, and the model takes {describe(features)}")
