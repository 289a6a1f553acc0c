"""English that comes with Python: plain sentences from its manual and the standard library's docstrings."""

import ast
import re
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

# Rich in prose for their size. tkinter and idlelib are too, but many installations lack them.
_SOURCES = """
    asyncio/*.py concurrent/futures/*.py email/*.py http/*.py importlib/*.py importlib/*/*.py logging/*.py
    unittest/*.py urllib/*.py wsgiref/*.py xml/sax/*.py xmlrpc/*.py pathlib.py pathlib/*.py
    _pydecimal.py _pyio.py abc.py ast.py bdb.py bz2.py cmd.py code.py codecs.py configparser.py contextlib.py
    difflib.py doctest.py fileinput.py ftplib.py functools.py graphlib.py gzip.py inspect.py ipaddress.py
    lzma.py mailbox.py os.py pdb.py pickle.py pkgutil.py platform.py queue.py random.py sched.py shutil.py
    site.py smtplib.py socket.py socketserver.py ssl.py statistics.py subprocess.py tarfile.py tempfile.py
    textwrap.py threading.py timeit.py traceback.py typing.py
"""
_DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
_MARKED_WORD = re.compile(r"""(?<!\S)[*"'`“‘]+([A-Za-z][A-Za-z -]*)(?:\(\))?[*"'`”’]+(?![^\s,.;])""")
_ASIDE = re.compile(r" \([^()]*\)")
_SENTENCE_BREAK = re.compile(r"(?<=[a-z\d)\"']\.)(?<!\be\.g\.)(?<!\bi\.e\.) (?=[A-Z])")
_WORD = r"(?:[A-Za-z]+(?:[-'][A-Za-z]+)*|\d+)"
_SENTENCE = re.compile(rf"(?=[A-Z](?![A-Z]))(?:{_WORD}[,;]? ){{4,}}{_WORD}\.")
_REPEAT_LENGTH = 8  # words


def python_prose() -> str:
    """A paragraph a line. No run of eight words is in two sentences, so that none is in two splits."""
    seen: set[tuple[str, ...]] = set()
    paragraphs = []
    for document in _documents():
        for paragraph in re.split(r"\n\s*\n", document):
            kept = []
            for sentence in plain_sentences(paragraph):
                runs = _runs_of_words(sentence)
                if seen.isdisjoint(runs):
                    seen.update(runs)
                    kept.append(sentence)
            if kept:
                paragraphs.append(" ".join(kept) + "\n")
    # Shuffled, so that the last tenth, which is held out, is like the rest.
    return "".join(sorted(paragraphs, key=lambda paragraph: zlib.crc32(paragraph.encode())))


def plain_sentences(paragraph: str) -> list[str]:
    """The sentences that are nothing but words, once emphasis and bracketed asides are gone."""
    # Lines that are indented unevenly are a list, a table or code.
    if len({len(line) - len(line.lstrip()) for line in paragraph.splitlines() if line.strip()}) > 1:
        return []
    text = _MARKED_WORD.sub(r"\1", _ASIDE.sub("", " ".join(paragraph.split()))).replace("’", "'")
    text = re.sub(r"(?<=[A-Za-z])\(\)", "", re.sub(r"(?<=[a-z]-) (?!and |or )", "", text))
    return [sentence for sentence in _SENTENCE_BREAK.split(text) if _SENTENCE.fullmatch(sentence)]


def _runs_of_words(sentence: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", sentence.lower())
    starts = range(max(1, len(words) - _REPEAT_LENGTH + 1))
    return {tuple(words[start : start + _REPEAT_LENGTH]) for start in starts}


def _documents() -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from (topic for _, topic in sorted(topics.items()))
    library = Path(sysconfig.get_path("stdlib"))
    for pattern in _SOURCES.split():
        for path in sorted(library.glob(pattern)):
            yield from _docstrings(ast.parse(path.read_bytes()))


def _docstrings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DOCUMENTED):
        yield ast.get_docstring(node) or ""
        for child in node.body:
            yield from _docstrings(child)
