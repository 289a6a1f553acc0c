"""Memory problems on tokens: two of recall, and two of state tracking."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from seqjax.data.datasets.problem import Examples, Problem, as_numbers, held_out_rng
from seqjax.data.io.npz import read_tokens
from seqjax.errors import UsageError

PADDING = -1

_GAP_EXPONENT, _LENGTH_EXPONENT = 0.01, -0.5


class TokenProblem(Problem):
    """Its tokens alone show where the answers are due."""

    axes, held_out_rows = ("N", "T"), 2048
    bytes_to_draw_a_step = 32
    recalls_tokens: ClassVar[bool] = True  # whether an answer repeats one of the inputs

    def positions(self, tokens: Any) -> Any:
        """The steps `[B, answers]` that are scored, for NumPy's or JAX's arrays."""
        raise NotImplementedError

    def labels(self, sequence: np.ndarray) -> list[str]:
        return [str(token) if token else " " for token in sequence]

    def _form(self, tokens: np.ndarray) -> tuple[Any, str]:
        """Which rows have the problem's form, and that form in words."""
        raise NotImplementedError

    def _read(self, path: str) -> Any:
        return read_tokens(path)

    def _checked(self, sequences: Any, name: str) -> np.ndarray:
        tokens = super()._checked(sequences, name)
        is_real = np.arange(tokens.shape[1]) < self.lengths(tokens)[:, None]
        is_token = (tokens >= 0) & (tokens < self.features) & (tokens == np.floor(tokens))
        _check_rows(
            np.where(is_real, is_token, tokens == PADDING).all(1),
            f"whole numbers from 0 to {self.features - 1:,}",
            name,
        )
        _check_rows(*self._form(tokens), name)
        return tokens.astype(np.int32)


@dataclasses.dataclass(frozen=True)
class MQAR(TokenProblem):
    """Multi-query associative recall (Arora et al., 2023): pairs, then each key once more among zeros.

    Keys are from the lower half of the vocabulary, and values from the upper.
    """

    pairs: int
    vocab_size: int

    features = classes = property(lambda self: self.vocab_size)
    answers = property(lambda self: self.pairs)

    def __post_init__(self) -> None:
        if self.vocab_size < 2 * self.pairs + 2:
            raise UsageError(
                f"--pairs={self.pairs} needs as many different keys, so a --vocab_size of at least "
                f"{2 * self.pairs + 2}, and not {self.vocab_size}"
            )

    def check_length(self, length: int) -> None:
        if length < 4 * self.pairs:
            raise UsageError(
                f"--pairs={self.pairs} and their queries need a --length of at least {4 * self.pairs}, and "
                f"not {length}"
            )

    def draw(self, rng: np.random.Generator, count: int, length: int) -> Examples:
        half, start = self.vocab_size // 2, 2 * self.pairs
        keys = 1 + _distinct(rng, count, half - 1, self.pairs)
        values = half + _distinct(rng, count, self.vocab_size - half, self.pairs)
        # Sorting exponentials over weights draws without replacement, in proportion to the weights.
        weights = np.arange(1, (length - start) // 2 + 1) ** (_GAP_EXPONENT - 1)
        gaps = np.argsort(rng.exponential(size=(count, len(weights))) / weights)[:, : self.pairs]
        tokens = np.zeros((count, length), np.int32)
        tokens[:, :start:2], tokens[:, 1:start:2] = keys, values
        np.put_along_axis(tokens, start + 2 * gaps, keys, 1)
        return Examples(tokens, np.take_along_axis(values, gaps.argsort(), 1))

    def positions(self, tokens: Any) -> Any:
        start = 2 * self.pairs
        seen = (tokens[:, None, start:] != 0).cumsum(-1)
        return start + (seen <= np.arange(self.pairs)[None, :, None]).sum(-1)

    def _form(self, tokens: np.ndarray) -> tuple[Any, str]:
        fits = np.count_nonzero(tokens[:, 2 * self.pairs :], axis=1) == self.pairs
        return fits, f"{self.pairs} pairs, and then {self.pairs} queries among zeros"


@dataclasses.dataclass(frozen=True)
class SelectiveCopying(TokenProblem):
    """Tokens scattered among zeros, and then as many cues, on which to repeat them (Gu and Dao, 2023)."""

    tokens_to_copy: int
    vocab_size: int

    features = classes = property(lambda self: self.vocab_size)
    answers = extra_steps = property(lambda self: self.tokens_to_copy)

    def check_length(self, length: int) -> None:
        if length < self.answers:
            raise UsageError(f"--tokens_to_copy={self.answers} is more than --length={length} can hold")

    def draw(self, rng: np.random.Generator, count: int, length: int) -> Examples:
        cue = self.vocab_size - 1
        tokens = np.zeros((count, length + self.answers), np.int32)
        targets = rng.integers(1, cue, (count, self.answers), np.int32)
        np.put_along_axis(tokens, np.sort(_distinct(rng, count, length, self.answers)), targets, 1)
        tokens[:, length:] = cue
        return Examples(tokens, targets)

    def positions(self, tokens: Any) -> Any:
        xp, (rows, steps) = tokens.__array_namespace__(), tokens.shape
        return xp.broadcast_to(xp.arange(-self.answers, 0) + steps, (rows, self.answers))

    def _form(self, tokens: np.ndarray) -> tuple[Any, str]:
        cue = self.vocab_size - 1
        return (tokens[:, -self.answers :] == cue).all(1), f"{self.answers} cues, the token {cue}, at its end"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateTracking(TokenProblem):
    """Rows have mixed lengths, with `PADDING` after them. The one answer is due at the last real step."""

    min_length: int = 1

    recalls_tokens = False

    def draw_for_training(self, rng: np.random.Generator, count: int, length: int) -> Examples:
        """Short rows are likelier, since learning starts from them."""
        return self.draw(rng, count, length, exponent=_LENGTH_EXPONENT)

    def draw(
        self, rng: np.random.Generator, count: int, length: int, above: int = 0, exponent: float = 0
    ) -> Examples:
        tokens, answers = self._draw_whole(rng, count, length)
        weights = np.float_power(choices := self._lengths(above, length), exponent)
        lengths = rng.choice(choices, (count, 1), p=weights / weights.sum())
        tokens = np.where(np.arange(length) < lengths, tokens, PADDING)
        return Examples(tokens.astype(np.int32), np.take_along_axis(answers, lengths - 1, 1).astype(np.int32))

    def check_length(self, length: int) -> None:
        if not self._lengths(0, length):
            raise UsageError(f"no row has a length from --min_length={self.min_length} to --length={length}")

    def held_out(self, split: str, length: int, trained_length: int | None = None) -> Examples:
        above = trained_length if trained_length and trained_length < length else 0
        if not self._lengths(above, length):
            raise UsageError(f"--test_length={length}: no row is that long and longer than {above}. Raise it")
        return self.draw(held_out_rng(split), self.held_out_rows, length, above)

    def lengths(self, inputs: Any) -> Any:
        return (inputs != PADDING).sum(1)

    def positions(self, tokens: Any) -> Any:
        return self.lengths(tokens)[:, None] - 1

    def _draw_whole(self, rng: np.random.Generator, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, and the answer to each row if it ended at each step."""
        raise NotImplementedError

    def _lengths(self, above: int, longest: int) -> range:
        return range(max(self.min_length, above + 1), longest + 1)

    def _stacked(self, sequences: Any) -> np.ndarray:
        if (whole := as_numbers(sequences)).ndim or not np.iterable(sequences):
            return whole
        rows = [*map(as_numbers, sequences)]
        if {row.ndim for row in rows} != {1}:
            return whole
        tokens = np.full((len(rows), max(map(len, rows))), PADDING, np.float32)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        return tokens


class Parity(StateTracking):
    """Whether a string of bits has an odd number of ones."""

    features = classes = 2

    def labels(self, sequence: np.ndarray) -> list[str]:
        return [*map(str, sequence)]

    def _draw_whole(self, rng: np.random.Generator, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        bits = rng.integers(2, size=(count, length))
        return bits, bits.cumsum(1) % 2

    def _form(self, tokens: np.ndarray) -> tuple[Any, str]:
        return self.lengths(tokens) > 0, "at least one bit"


@dataclasses.dataclass(frozen=True)
class ModularArithmetic(StateTracking):
    """The value of an expression without brackets, with * before + and - (Delétang et al., 2023).

    The tokens are the numbers below the modulus, and then +, - and *.
    """

    modulus: int

    features = property(lambda self: self.modulus + 3)
    classes = property(lambda self: self.modulus)

    def labels(self, sequence: np.ndarray) -> list[str]:
        return [str(token) if token < self.modulus else "+-*"[token - self.modulus] for token in sequence]

    def _draw_whole(self, rng: np.random.Generator, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        modulus = self.modulus
        tokens = rng.integers(modulus, size=(count, length))
        answers = tokens.copy()
        tokens[:, 1::2] = modulus + rng.integers(3, size=(count, length // 2))
        total, term = np.zeros(count, int), tokens[:, 0]
        for step in range(2, length, 2):
            operator, number = tokens[:, step - 1] - modulus, tokens[:, step]
            total = np.where(operator == 2, total, total + term)
            term = number * np.choose(operator, [1, -1, term]) % modulus
            answers[:, step] = (total + term) % modulus
        return tokens, answers

    def _lengths(self, above: int, longest: int) -> range:
        return range(max(self.min_length, above + 1) | 1, longest + 1, 2)

    def _form(self, tokens: np.ndarray) -> tuple[Any, str]:
        in_turn = ((tokens >= self.modulus) == np.arange(tokens.shape[1]) % 2) | (tokens == PADDING)
        return in_turn.all(1) & (self.lengths(tokens) % 2 == 1), "numbers with an operator between each two"


def _distinct(rng: np.random.Generator, count: int, choices: int, size: int) -> np.ndarray:
    return np.array([rng.choice(choices, size, replace=False) for _ in range(count)], np.int32)


def _check_rows(fits: np.ndarray, expected: str, name: str) -> None:
    if not fits.all():
        raise UsageError(f"{name}, row {fits.argmin()}: expected {expected}")
