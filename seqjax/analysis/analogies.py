"""Files of analogy questions."""

from seqjax.data.io.text import read_lines
from seqjax.errors import UsageError, shortened


def read_analogies(path: str, encoding: str) -> dict[str, list[list[str]]]:
    """Lines of `a b c d`, by the `: section` line above them."""
    sections: dict[str, list[list[str]]] = {}
    section = ""
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        if line.startswith(":"):
            section = line[1:].strip()
        elif len(words := line.split()) == 4:
            sections.setdefault(section, []).append(words)
        elif words:
            raise UsageError(
                f"{path}, line {number}: expected four words or `: section`, and found {shortened(line)}"
            )
    if not sections:
        raise UsageError(f"{path} holds no questions")
    return sections
