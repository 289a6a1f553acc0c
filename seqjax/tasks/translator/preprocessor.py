"""What turns pairs into a translator's inputs and its outputs into text, and how a run stores it."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from seqjax.data.batching import Ragged
from seqjax.data.io.pairs import cleaned
from seqjax.data.standardiser import Standardiser
from seqjax.data.text.pairs import Pairs
from seqjax.data.text.spelling import Spelling
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.errors import UsageError, shortened
from seqjax.models.translator import Inputs
from seqjax.tasks.translator.config import MAX_LENGTH, Config
from seqjax.training.migration.names import migrated_translator_facts
from seqjax.training.run_directory import RunDirectory

_SOURCE_FILE, _TARGET_FILE, _PREPROCESSOR_FILE = "source_tokenizer.json", "tokenizer.json", "encoder.json"
# A longer text is past the limit, and is not tokenised to its end.
_MAX_CHARACTERS = (MAX_LENGTH + 1) * 64
# Added to a source's length before it is stretched, so that short sources do not set the ratio.
_LENGTH_OFFSET = 5


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    sources: Ragged
    targets: Ragged | None = None
    characters: int = 0  # in the targets, with a line break for each
    spelling: float = 0.0  # nats for what their tokens leave out, such as unknown words
    unknown_tokens: int = 0

    def inputs(self, rows: np.ndarray, source_width: int, target_width: int = 0) -> Inputs:
        inputs = Inputs(self.sources.padded(rows, source_width), self.sources.lengths[rows])
        if self.targets is None or not target_width:
            return inputs
        return Inputs(*inputs[:2], self.targets.padded(rows, target_width), self.targets.lengths[rows])


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessor:
    """Everything here is fitted on the training split. A line break is the token that ends each text."""

    source: Tokenizer | Standardiser
    target: Tokenizer
    length_ratio: float = 0.0  # the most target tokens that the weights have seen for each step of a source

    @classmethod
    def fit(cls, pairs: Pairs, config: Config) -> Self:
        def tokenizer(texts: Sequence[str]) -> Tokenizer:
            assert config.vocab_size
            return Tokenizer.train_on_lines(config.tokenizer, _clipped(texts), config.vocab_size, pairs.name)

        _check_kinds(pairs.sources, _features(pairs.sources[0]), pairs.name)
        if isinstance(pairs.sources[0], str):
            return cls(tokenizer(pairs.sources), tokenizer(pairs.targets))
        return cls(Standardiser.fit(np.concatenate(pairs.sources)), tokenizer(pairs.targets))

    def with_length_ratio(self, source_lengths: np.ndarray, target_lengths: np.ndarray) -> Self:
        length_ratio = float(np.max(target_lengths / (source_lengths + _LENGTH_OFFSET)))
        return dataclasses.replace(self, length_ratio=max(length_ratio, self.length_ratio))

    def limits(self, source_lengths: np.ndarray, max_length: int | None) -> np.ndarray:
        """The most tokens that a search may write. Every training pair fits."""
        scaled = np.ceil(self.length_ratio * (source_lengths + _LENGTH_OFFSET)) + 1
        return np.minimum(scaled, np.maximum(max_length or MAX_LENGTH, 2 * source_lengths)).astype(np.int32)

    def room(self, source_width: Any) -> Any:
        """At least the limit of any source that fits in this width, which may be symbolic."""
        return math.ceil(self.length_ratio) * (source_width + _LENGTH_OFFSET) + 1

    def encode(
        self, name: str, sources: Sequence[Any], targets: Sequence[str] | None = None, *, limited: bool = True
    ) -> Examples:
        """If `limited`, a row that is too long to score is an error."""
        _check_kinds(sources, None if isinstance(self.source, Tokenizer) else len(self.source.mean), name)
        if isinstance(self.source, Tokenizer):
            steps = _tokens(self.source, sources)
        else:
            steps = Ragged(self.source(np.concatenate(sources)), list(map(len, sources)))
        examples = Examples(steps)
        if targets is not None:
            text = "".join(f"{target}\n" for target in targets)
            spelling = Spelling() if self.target.kind == "bpe" else self.target.spelling(text)
            tokens = _tokens(self.target, targets)
            examples = Examples(steps, tokens, len(text), spelling.nats(), spelling.unknown_tokens)
        for texts, rows in ((sources, examples.sources), (targets, examples.targets)):
            if limited and texts and rows:
                _check_lengths(name, texts, rows)
        return examples

    def decode(self, ids: np.ndarray) -> str:
        return cleaned(self.target.decode(ids.tolist()))

    def files(self) -> dict[str, str]:
        files, facts = {_TARGET_FILE: self.target.to_json()}, dict[str, Any](length_ratio=self.length_ratio)
        if isinstance(self.source, Tokenizer):
            files[_SOURCE_FILE] = self.source.to_json()
        else:
            facts["scale"] = [self.source.mean.tolist(), self.source.std.tolist()]
        return files | {_PREPROCESSOR_FILE: json.dumps(facts)}

    @classmethod
    def load(cls, run: RunDirectory, kind: str) -> Self:
        facts = migrated_translator_facts(run.read_json(_PREPROCESSOR_FILE))
        target = Tokenizer.load(kind, run.path / _TARGET_FILE)
        if "scale" in facts:
            return cls(Standardiser(*np.array(facts["scale"])), target, facts["length_ratio"])
        return cls(Tokenizer.load(kind, run.path / _SOURCE_FILE), target, facts["length_ratio"])


def _check_lengths(name: str, texts: Sequence[Any], steps: Ragged) -> None:
    if (long := (steps.lengths > MAX_LENGTH) | (np.array(list(map(len, texts))) > _MAX_CHARACTERS)).any():
        first = texts[int(long.argmax())]
        what = f"the text {shortened(first)}" if isinstance(first, str) else "a sequence"
        raise UsageError(
            f"{name}: {what} is longer than the limit of {MAX_LENGTH:,} steps. Split it up; "
            "--max_length=N leaves a longer pair out of training"
        )


def _clipped(texts: Sequence[str]) -> list[str]:
    return [text[:_MAX_CHARACTERS] for text in texts]


def _tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> Ragged:
    return Ragged.of(tokenizer.encode_lines(_clipped(texts)))


def _features(source: Any) -> int | None:
    return None if isinstance(source, str) else source.shape[1]


def _check_kinds(sources: Sequence[Any], expected: int | None, name: str) -> None:
    def describe(count: int | None) -> str:
        return "text" if count is None else f"vectors of {count} numbers, as in a .npz file"

    for found in set(map(_features, sources)) - {expected}:
        raise UsageError(f"{name} holds {describe(found)}, and the model takes {describe(expected)}")
