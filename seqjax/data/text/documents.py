"""Where the documents of a text start, in its characters and in its tokens."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from seqjax.data.cache import cached_bytes
from seqjax.data.text.corpus import Text
from seqjax.data.text.tokenizer import TokenizedText, Tokenizer
from seqjax.errors import UsageError, shortened

# The text that ends a document, by its kind.
ENDS = {"files": "", "lines": "\n", "paragraphs": "\n\n"}

_MAX_BLANKS = 1000
_REST_OF_LINE = f"[ \t]{{0,{_MAX_BLANKS}}}\n"


@dataclasses.dataclass(frozen=True)
class Documents:
    """Each file starts one, and so does the text after each end. A token is of the one that it starts in.

    Attributes:
      kind: a key of `ENDS`, or `None` if there is a separator.
      separator: it ends a document, together with the rest of its line if that is blank.
      end: a separator as the training text writes it, which is how a model will.
    """

    kind: str | None
    separator: str | None = None
    end: str | None = None

    def as_in(self, text: Text) -> Self:
        """With the `end` that comes first in this training text."""
        if not self.separator:
            return self
        for _, end in self._ends(text.pieces()):
            return dataclasses.replace(self, end=end)
        raise UsageError(f"--document_separator is {shortened(self.separator)}, which {text.name} never has")

    def marked(self, text: Text) -> Text:
        """`text` with all their starts, which its parts then keep."""

        def make() -> Iterator[bytes]:
            places = (place for place, _ in self._ends(text.pieces()))
            while len(block := np.fromiter(itertools.islice(places, 2**20), "<i8")):
                yield block.tobytes()

        found = cached_bytes(["ends of documents", text.sha256, self.kind, self.separator], make).view("<i8")
        return dataclasses.replace(text, starts=np.union1d(text.starts, found))

    def encode(self, tokenizer: Tokenizer, text: str) -> list[np.ndarray]:
        """The ids of each document in a short text. If the text ends one, the last is empty."""
        offsets = np.concatenate([np.zeros(0, int), *tokenizer.offsets([text])])
        firsts = np.searchsorted(offsets, [place for place, _ in self._ends([text])])
        return np.split(tokenizer.encode(text), np.unique(firsts[firsts > 0]))

    def automaton(self, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray] | None:
        """Finds the ends in tokens as they come: by state and token, whether it ends one, and the next state.

        A state is how much of an end has just been read. A text starts in state 0.
        """
        if not (end := tokenizer.as_token_bytes(ENDS[self.kind] if self.kind else self.end or "")):
            return None
        tokens, states = tokenizer.token_bytes(), [end[:size] for size in range(len(end))]
        if self.kind == "paragraphs":  # A text starts on a new line, and a blank line counts as empty.
            end, states, tokens = b"\n\n", [b"\n", b""], [each.translate(None, b" \t") for each in tokens]
        longest_first = sorted(enumerate(states), key=lambda state: -len(state[1]))

        def follow(read: bytes) -> tuple[bool, int]:
            rest = read if self.kind == "paragraphs" else read.split(end)[-1]
            return end in read, next(index for index, state in longest_first if rest.endswith(state))

        table = np.array([[follow(state + token) for token in tokens] for state in states], np.int32)
        return table[..., 0].astype(bool), table[..., 1]

    def _ends(self, pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
        """The position after each, and its text."""
        if self.separator:
            pattern = re.escape(self.separator) + f"(?:{_REST_OF_LINE})?" * (self.separator[-1] != "\n")
        elif self.kind == "files":
            return
        else:
            pattern = "\n" if self.kind == "lines" else f"(?m)^{_REST_OF_LINE}"
        search, longest = re.compile(pattern).finditer, len(self.separator or "") + _MAX_BLANKS + 1
        position, held, start = 0, "", 0
        for piece in itertools.chain(pieces, [None]):
            held += piece or ""
            # One that starts later may go on in the next piece.
            limit = len(held) - (0 if piece is None else longest)
            for match in search(held, start):
                if match.start() >= limit:
                    break
                start = match.end()
                yield position + start, match.group()
            start = max(start, limit)
            passed = max(0, start - 1)  # The character before tells whether a line starts.
            position, held, start = position + passed, held[passed:], start - passed


def tokenize_documents(tokenizer: Tokenizer, text: Text) -> TokenizedText:
    """The tokens that `tokenizer` gives anyway, with the first of each document marked."""

    def make() -> Iterator[bytes]:
        last = -1
        for offsets in filter(len, tokenizer.offsets(text.pieces())):
            numbers = np.searchsorted(text.starts, offsets, "right")
            yield (np.diff(numbers, prepend=last) > 0).tobytes()
            last = numbers[-1]

    starts = hashlib.sha256(text.starts.tobytes()).hexdigest()
    key = ["first tokens of documents", text.sha256, starts, tokenizer.kind, tokenizer.to_json()]
    return dataclasses.replace(tokenizer.tokenize(text), starts=cached_bytes(key, make).view(bool))
