"""A text of any size, which is read in pieces and never held whole."""

import dataclasses
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from seqjax.data.cache import cached_json
from seqjax.data.text_files import TextFile, find_files
from seqjax.errors import UsageError

_SPACE = re.compile(r"\s")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Text:
    """Text with LF line ends."""

    name: str
    pieces: Callable[[], Iterable[str]]
    characters: int
    # Identifies the content, however it was encoded and wherever it was stored.
    sha256: str
    # The sha256 of each file that it came from.
    files: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, content: str) -> Self:
        return cls(name, lambda: [content], len(content), hashlib.sha256(content.encode()).hexdigest())

    def hold_out_last_tenth(self, whole_words: bool) -> tuple["Text", "Text"]:
        cut = self.characters * 9 // 10
        if whole_words:
            cut = cached_json(["next space", self.sha256, cut], lambda: self._next_space(cut))
        return self._part(self.name, 0, cut), self._part(
            f"the last tenth of {self.name}", cut, self.characters
        )

    def _part(self, name: str, start: int, stop: int) -> "Text":
        def pieces() -> Iterator[str]:
            position = 0
            for piece in self.pieces():
                if position >= stop:
                    return
                yield piece[max(0, start - position) : stop - position]
                position += len(piece)

        return Text(
            name, pieces, stop - start, hashlib.sha256(f"{self.sha256} {start} {stop}".encode()).hexdigest()
        )

    def _next_space(self, position: int) -> int:
        """Where the word at `position` ends, unless the text ends first."""
        passed = 0
        for piece in self._part("", position, self.characters).pieces():
            if space := _SPACE.search(piece):
                return position + passed + space.start()
            passed += len(piece)
        return position


def read_text(paths: Sequence[str | os.PathLike[str]], encoding: str = "utf-8") -> Text:
    """Files, directories or patterns, one file after another, each starting on a new line."""
    name = ", ".join(map(str, paths))
    files = [TextFile.find(file, encoding) for path in paths for file in find_files(Path(path))]
    hashes = [file.sha256() for file in files]

    def pieces() -> Iterator[str]:
        ended = True
        for file in files:
            for index, piece in enumerate(file.pieces()):
                yield piece if index or ended else f"\n{piece}"
                ended = piece.endswith("\n")

    def survey() -> tuple[int, str]:
        digest, characters, blank = hashlib.sha256(), 0, True
        for piece in pieces():
            digest.update(piece.encode())
            characters, blank = characters + len(piece), blank and piece.isspace()
        if blank:
            raise UsageError(f"{name} is empty" + (", but for white space" if characters else ""))
        return characters, digest.hexdigest()

    characters, sha256 = cached_json(
        ["survey", hashes, [file.is_compressed for file in files], encoding], survey
    )
    seen: dict[str, TextFile] = {}
    for file, file_hash in zip(files, hashes, strict=True):
        if not any(file.pieces()):
            _log.warning("%s is empty.", file.path)
        elif (first := seen.setdefault(file_hash, file)) is not file:
            _log.warning("%s repeats %s, so that text counts twice.", file.path, first.path)
    return Text(
        name, pieces, characters, sha256, {str(f.path): h for f, h in zip(files, hashes, strict=True)}
    )


def with_lf_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
