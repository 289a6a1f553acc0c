import functools
import hashlib
import http.server
import os
import re
import threading
from pathlib import Path

import pytest

from seqjax.data.datasets.corpora import CORPORA, read_corpus
from seqjax.data.datasets.downloads import RemoteFile
from seqjax.data.datasets.python_prose import plain_sentences
from seqjax.data.text.tokenizer import Tokenizer
from seqjax.errors import UsageError
from tests.texts import content, write

SHA256 = hashlib.sha256(b"content").hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQJAX_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write(tmp_path / "served.txt", "content")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_a_download_is_cached(server, tmp_path):
    file = RemoteFile("set/a.txt", f"{server}/served.txt", SHA256)
    assert file.fetch() == tmp_path / "data/set/a.txt"
    (tmp_path / "served.txt").unlink()
    assert file.fetch().read_text() == "content"


@pytest.mark.parametrize(("name", "sha256"), [("absent.txt", SHA256), ("served.txt", "0" * 64)])
def test_a_failed_download_says_what_to_put_where(server, tmp_path, name, sha256):
    with pytest.raises(UsageError, match=f"Fetch {server}/{name} yourself and save it as .*a.txt"):
        RemoteFile("set/a.txt", f"{server}/{name}", sha256).fetch()
    assert not (tmp_path / "data/set/a.txt").exists()


def test_a_changed_file_is_refused_and_kept(server, tmp_path):
    file = RemoteFile("a.txt", f"{server}/served.txt", SHA256)
    file.fetch().write_text("my edits")
    with pytest.raises(UsageError, match="sha256"):
        file.fetch()
    assert (tmp_path / "data/a.txt").read_text() == "my edits"


def test_python_docs_repeat_no_paragraph():
    paragraphs = content(read_corpus("python_docs")["train"]).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


@pytest.mark.slow
def test_python_prose_is_sentences_of_which_none_recurs():
    text = content(read_corpus("python_prose")["train"])
    lines = text.splitlines()
    assert len(text) > 300_000 and re.fullmatch(r"[A-Za-z0-9 ,;.'\n-]+", text)
    assert all(line[0].isupper() and line.endswith(".") for line in lines) and len(set(lines)) == len(lines)


@pytest.mark.parametrize(
    ("paragraph", "expected"),
    [
        (
            'Return the *value* of "name" (if any)\nas len() would. Too short.',
            ["Return the value of name as len would."],
        ),
        ("The total is then given by x + y in each case.", []),
        ("Here is a list of the cases.\n    The first case is like this.", []),
        ("+-----+------+\n| The cell of a table. |", []),
    ],
)
def test_only_plain_sentences_are_kept(paragraph, expected):
    assert plain_sentences(paragraph) == expected


def test_penn_treebank_has_the_literatures_counts():
    root = Path(os.environ.get("SEQJAX_DATA", ""))
    if not all((root / file.path).exists() for (file,) in CORPORA["ptb"].files.values()):
        pytest.skip("SEQJAX_DATA does not hold Penn Treebank")
    texts = read_corpus("ptb")
    tokenizer = Tokenizer.train("word", texts["train"], 10_000)
    assert tokenizer.vocab_size == 10_000
    assert [len(tokenizer.tokenize(text).tokens) for text in texts.values()] == [929_589, 73_760, 82_430]
