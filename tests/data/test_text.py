import gzip
import os
import threading

import pytest

from seqjax.data.io import text
from seqjax.data.text.corpus import Text, read_text
from seqjax.errors import UsageError
from tests.texts import content, write

CLEAN = "naïve\n\ncafé\n"


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (CLEAN.encode("utf-8-sig"), "utf-8"),
        (CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
        (CLEAN.replace("\n", "\r").encode(), "utf-8"),
        (CLEAN.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        (CLEAN.encode("cp1252"), "cp1252"),
    ],
)
def test_files_as_people_save_them(tmp_path, monkeypatch, saved, encoding):
    assert content(read_text([write(tmp_path / "a.txt", saved)], encoding)) == CLEAN
    monkeypatch.setattr(text, "_BLOCK", 1)  # Cuts every character and line end that can be cut.
    assert content(read_text([write(tmp_path / "a.txt.gz", gzip.compress(saved))], encoding)) == CLEAN


def test_a_file_that_repeats_another_is_named_and_left_out(tmp_path, caplog):
    caplog.set_level("INFO", "seqjax")
    paths = [write(tmp_path / name, saved) for name, saved in {"a": "1\n", "b": "2\n", "c": "1\n"}.items()]
    assert content(read_text(paths)) == "1\n2\n"
    assert caplog.messages == [f"{paths[2]} repeats {paths[0]}, and is left out."]


def test_each_file_starts_a_line(tmp_path):
    paths = [write(tmp_path / name, saved) for name, saved in {"a": "1", "b": "\ufeff2\n", "c": "3"}.items()]
    assert content(read_text(paths)) == "1\n2\n3"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "a.txt is empty"),
        (gzip.compress(b"fine", mtime=0), "The name of a compressed file ends in one of .gz"),
        (b"\xef\xbb\xbf \r\n", "a.txt is empty, but for white space"),
        (b"fine\ncaf\xe9", "a.txt, line 2: cannot decode byte 0xe9 as utf-8.*--encoding"),
        ("text".encode("utf-16-le"), "a.txt holds NUL.*--encoding"),
    ],
)
def test_unusable_files_are_explained(tmp_path, saved, message):
    with pytest.raises(UsageError, match=message):
        read_text([write(tmp_path / "a.txt", saved)])


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(text.MAX_FILE_BYTES + 1)
    with pytest.raises(UsageError, match="larger than the limit"):
        read_text([tmp_path / "huge.txt"])


def test_the_held_out_tenth_can_keep_words_whole():
    whole = Text.of("t", "x" * 86 + " unbroken tail")
    assert [content(part)[-10:] for part in whole.hold_out_from(90, False)] == ["xxxxxx unb", "roken tail"]
    assert content(whole.hold_out_from(90, True)[1]) == " tail"


def test_the_held_out_tenth_is_found_across_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 4)
    head, tail = read_text([write(tmp_path / "a", "y" * 85 + " stretching end")]).hold_out_from(90, True)
    assert (content(head), content(tail), head.characters) == ("y" * 85 + " stretching", " end", 96)


def test_directories_and_patterns_stand_for_their_files(tmp_path, caplog):
    root = tmp_path / "set [1]"
    (root / "deep").mkdir(parents=True)
    for name, saved in {"b.txt": "2", "a.txt": "1", "c.txt": "", "deep/d.md": "3", ".DS_Store": "\0"}.items():
        write(root / name, saved)
    assert content(read_text([root])) == "1\n2\n3" and "c.txt is empty" in caplog.text
    assert content(read_text([tmp_path / "*/*.txt", root / "a.txt"])) == "1\n2"
    with pytest.raises(UsageError, match=r"\*.csv matches no files"):
        read_text([tmp_path / "*.csv"])


@pytest.mark.parametrize("saved", [b"plain", gzip.compress(CLEAN.encode() * 99)[:-9]], ids=["plain", "cut"])
def test_a_broken_archive_is_named(tmp_path, saved):
    with pytest.raises(UsageError, match=r"a\.gz is not a whole .gz file"):
        read_text([write(tmp_path / "a.gz", saved)])


def test_a_fault_deep_in_a_file_has_its_line(tmp_path):
    with pytest.raises(UsageError, match="line 700001: cannot decode byte 0xe9"):
        read_text([write(tmp_path / "a.txt", b"ok\r\n" * 700_000 + b"caf\xe9 au lait")])


def test_a_pipe_is_read_once_and_serves_twice(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=write, args=(tmp_path / "pipe", CLEAN)).start()
    piped = read_text([tmp_path / "pipe"])
    assert content(piped) == content(piped) == CLEAN


def test_a_file_that_changes_is_not_taken_for_the_old_one(tmp_path):
    opened = read_text([write(tmp_path / "a.txt", "old words")])
    write(tmp_path / "a.txt", "other words")
    for stale in (opened, opened.hold_out_from(8, False)[0]):
        with pytest.raises(UsageError, match="changed while it was being read"):
            content(stale)
