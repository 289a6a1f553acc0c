import os
import signal
import subprocess
import sys
import tracemalloc

import pytest

from seqjax.data.cache import cached_bytes
from seqjax.data.io.text import TextFile
from seqjax.data.text.corpus import read_text
from seqjax.data.text.tokenizer import Tokenizer
from tests.texts import sentences, write

KILLED_WHILE_WRITING = """
import os, signal
from seqjax.data.cache import cached_bytes

def blocks():
    yield b"half" * 10_000
    os.kill(os.getpid(), signal.SIGKILL)

cached_bytes(["key"], blocks)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/text"


def get(content, key="key"):
    return cached_bytes([key], lambda: [content]).tobytes()


def test_an_entry_is_made_once_for_its_key():
    assert [get(b"first"), get(b"second"), get(b"", "other"), get(b"x", "other")] == [b"first"] * 2 + [
        b""
    ] * 2


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: bytes(4), lambda data: b"F" + data[1:]]
)
def test_a_damaged_entry_is_made_again(cache, damage):
    get(b"first")
    (entry,) = [path for path in cache.iterdir() if not path.suffix]
    entry.write_bytes(damage(entry.read_bytes()))
    assert get(b"second") == get(b"third") == b"second"


def test_what_a_killed_process_left_is_replaced(cache):
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING]).returncode == -signal.SIGKILL
    assert list(cache.glob("*.partial"))
    assert get(b"whole") == b"whole" and not list(cache.glob("*.partial"))


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SEQJAX_CACHE", str(write(tmp_path / "a file", "")))
    assert [get(b"first"), get(b"second")] == [b"first", b"second"] and "SEQJAX_CACHE" in caplog.text


@pytest.mark.parametrize("existed", [False, True])
def test_only_the_user_can_read_the_cache(cache, existed):
    umask = os.umask(0)
    try:
        if existed:
            get(b"first")
            get(b"never asked for again", "other")
            for path in (cache, *cache.iterdir()):
                path.chmod(0o755)
        assert get(b"first") == b"first"
    finally:
        os.umask(umask)
    assert list(cache.iterdir())
    assert [path for path in (cache.parent, cache, *cache.iterdir()) if path.stat().st_mode & 0o077] == []


def test_another_users_cache_is_given_nothing(cache, monkeypatch):
    cache.mkdir(parents=True)
    monkeypatch.setattr(os, "getuid", lambda: cache.stat().st_uid + 1)
    assert get(b"private") == b"private" and not list(cache.iterdir())


def tokens_of(path):
    train, valid = (text := read_text([path])).hold_out_from(text.characters * 9 // 10, whole_words=True)
    tokenizer = Tokenizer.train("word", train, 100)
    return [tokenizer.tokenize(text).tokens for text in (train, valid)]


@pytest.mark.slow
def test_a_long_text_is_never_held_and_a_second_start_only_glances_at_it(tmp_path, monkeypatch):
    lines = sentences(1000).replace(" ", " " * 100)  # Few words, since tracing makes each one slow.
    path = write(tmp_path / "long.txt", lines * 130)
    tracemalloc.start()
    first = tokens_of(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(map(len, first)) == 5 * 130_000 and peak < path.stat().st_size / 2

    pieces, read = TextFile.pieces, []
    monkeypatch.setattr(TextFile, "pieces", lambda self: (read.append(len(p)) or p for p in pieces(self)))
    assert [part.tobytes() for part in tokens_of(path)] == [part.tobytes() for part in first]
    assert sum(read) < path.stat().st_size / 10


def test_an_edit_that_keeps_size_and_date_is_noticed(tmp_path):
    path = write(tmp_path / "a.txt", "a b b " * 20)
    before, status = tokens_of(path)[0].tolist(), path.stat()
    os.utime(write(path, "b b a " * 20), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (before[:3], tokens_of(path)[0][:3].tolist()) == ([2, 1, 1], [1, 1, 2])
