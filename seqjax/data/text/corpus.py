"""A text of any size, which is read in pieces and never held whole."""

import bisect
import dataclasses
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from seqjax.data.cache import cached_json
from seqjax.data.io.text import TextFile, find_files
from seqjax.errors import UsageError

# The start and the stop of each, in characters.
Spans: TypeAlias = list[list[int]]

_SPACE = re.compile(r"\s")

_log = logging.getLogger(__name__)


class _InMemory(TextFile):
    """Text that no file holds."""


class SourceFile(NamedTuple):
    file: TextFile
    sha256: str  # of its bytes
    content: str | None  # the same for its copies, however they were saved; `None` if it is all white space
    end: int  # in the characters of the whole text


@dataclasses.dataclass(frozen=True)
class Text:
    """Text with LF line ends."""

    name: str
    pieces: Callable[[], Iterable[str]]
    characters: int
    # Identifies the content, however it was encoded and wherever it was stored.
    sha256: str
    sources: tuple[SourceFile, ...] = ()
    # The positions at which its files start, and any further documents. They are in order.
    starts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64), compare=False)

    @classmethod
    def of(cls, name: str, content: str) -> Self:
        return cls(name, lambda: [content], len(content), hashlib.sha256(content.encode()).hexdigest())

    @property
    def files(self) -> dict[str, str]:
        """The sha256 of each file that it came from."""
        named = (source for source in self.sources if not isinstance(source.file, _InMemory))
        return {str(source.file.path): source.sha256 for source in named}

    @property
    def contents(self) -> dict[str, SourceFile]:
        """The first file with each content."""
        return {source.content: source for source in reversed(self.sources) if source.content}

    def only(self, kept: Sequence[SourceFile]) -> "Text":
        """The text of these of its files."""
        return self if len(kept) == len(self.sources) else _joined(self.name, [each[:2] for each in kept])

    def hold_out_from(self, cut: int, whole_words: bool) -> tuple["Text", "Text"]:
        if whole_words:
            cut = cached_json(["next space", self.sha256, cut], lambda: self._next_space(cut))
        return self.part(self.name, 0, cut), self.part(f"the end of {self.name}", cut, self.characters)

    def part(self, name: str, start: int, stop: int) -> "Text":
        def pieces() -> Iterator[str]:
            position = 0
            for piece in self.pieces():
                if position >= stop:
                    return
                yield piece[max(0, start - position) : stop - position]
                position += len(piece)

        sha256 = hashlib.sha256(f"{self.sha256} {start} {stop}".encode()).hexdigest()
        starts = self.starts[slice(*np.searchsorted(self.starts, [start, stop]))] - start
        return Text(name, pieces, stop - start, sha256, starts=starts)

    def without(self, spans: Spans) -> "Text":
        """The text outside these spans of characters, which are in order and apart."""
        if not spans:
            return self

        def pieces() -> Iterator[str]:
            position = 0
            for piece in self.pieces():
                edges = [edge for span in clipped(spans, position, position + len(piece)) for edge in span]
                yield "".join(piece[a:b] for a, b in zip([0, *edges[1::2]], [*edges[::2], None], strict=True))
                position += len(piece)

        firsts, stops = np.array([[0, 0], *spans]).T
        removed, sha256 = np.cumsum(stops - firsts), hashlib.sha256(f"{self.sha256} {spans}".encode())
        # A start inside a span moves to its end, so that what is left of two documents stays apart.
        before = np.searchsorted(firsts, self.starts, "right") - 1
        starts = np.maximum(self.starts, stops[before]) - removed[before]
        return Text(self.name, pieces, self.characters - int(removed[-1]), sha256.hexdigest(), starts=starts)

    def _next_space(self, position: int) -> int:
        """Where the word at `position` ends, unless the text ends first."""
        passed = 0
        for piece in self.part("", position, self.characters).pieces():
            if space := _SPACE.search(piece):
                return position + passed + space.start()
            passed += len(piece)
        return position


def clipped(spans: Spans, start: int, stop: int) -> Spans:
    """Their parts between `start` and `stop`, counted from `start`."""
    first = bisect.bisect_right(spans, start, key=lambda span: span[1])
    last = bisect.bisect_left(spans, stop, key=lambda span: span[0])
    return [[max(a, start) - start, min(b, stop) - start] for a, b in spans[first:last]]


def read_text(
    paths: Sequence[str | os.PathLike[str]], encoding: str = "utf-8", *, keep_repeats: bool = False
) -> Text:
    """Files, directories or patterns, one file after another, each starting on a new line.

    A file that repeats an earlier one is left out.
    """
    files = [TextFile.find(file, encoding) for path in paths for file in find_files(Path(path))]
    text = _joined(", ".join(map(str, paths)), [(file, file.sha256()) for file in files])
    kept, seen = [], text.contents
    for source in text.sources:
        if source.content is None:
            _log.warning("%s is empty.", source.file.path)
        elif seen[source.content] is not source and not keep_repeats:
            _log.info("%s repeats %s, and is left out.", source.file.path, seen[source.content].file.path)
            continue
        kept.append(source)
    return text.only(kept)


def text_in_memory(name: str, content: str) -> Text:
    """The text that a file of this content has."""
    file = _InMemory(Path(name), "utf-8", None, content.encode())
    return _joined(name, [(file, file.sha256())])


def _joined(name: str, files: Sequence[tuple[TextFile, str]]) -> Text:
    """From files, each with the sha256 of its bytes."""

    def numbered() -> Iterator[tuple[int, str, str]]:
        """Each piece with its file's number, and any line break that the file before it lacks."""
        ended = True
        for number, (file, _) in enumerate(files):
            for index, piece in enumerate(file.pieces()):
                yield number, "" if index or ended else "\n", piece
                ended = piece.endswith("\n")

    def survey() -> tuple[int, str, list[tuple[str | None, int]], list[int]]:
        digest, characters, contents = hashlib.sha256(), 0, [_StrippedHash() for _ in files]
        ends, starts = [0] * len(files), dict[int, int]()
        for number, line_break, own in numbered():
            starts.setdefault(number, characters + len(line_break))
            piece = line_break + own
            digest.update(piece.encode())
            contents[number].update(piece)
            ends[number] = characters = characters + len(piece)
        if not any(each.value for each in contents):
            raise UsageError(f"{name} is empty" + (", but for white space" if characters else ""))
        found = [*zip((each.value for each in contents), ends, strict=True)]
        return characters, digest.hexdigest(), found, [*starts.values()]

    key = [(sha256, file.path.suffix.lower(), file.encoding) for file, sha256 in files]
    characters, sha256, contents, starts = cached_json(["survey of files and starts", key], survey)
    sources = tuple(SourceFile(*pair, *found) for pair, found in zip(files, contents, strict=True))

    def pieces() -> Iterator[str]:
        return (line_break + piece for _, line_break, piece in numbered())

    return Text(name, pieces, characters, sha256, sources, np.array(starts, np.int64))


class _StrippedHash:
    """The sha256 of a text that comes in pieces, without the white space at its two ends."""

    def __init__(self) -> None:
        self.value: str | None = None
        self._digest = hashlib.sha256()

    def update(self, piece: str) -> None:
        piece = piece if self.value else piece.lstrip()
        if body := piece.rstrip():
            self._digest.update(body.encode())
            self.value = self._digest.hexdigest()
        self._digest.update(piece[len(body) :].encode())


def with_lf_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
