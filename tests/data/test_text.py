import pytest

from seqjax.data import text
from seqjax.errors import UsageError
from tests.texts import write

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
def test_files_as_people_save_them(tmp_path, saved, encoding):
    assert text.read_text([write(tmp_path / "a.txt", saved)], encoding).content == CLEAN


def test_each_file_starts_a_line(tmp_path):
    paths = [
        write(tmp_path / name, content) for name, content in {"a": "1", "b": "\ufeff2\n", "c": "3"}.items()
    ]
    assert text.read_text(paths).content == "1\n2\n3"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "a.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "a.txt is empty, but for white space"),
        (b"fine\ncaf\xe9", "a.txt, line 2: cannot decode byte 0xe9 as utf-8.*--encoding"),
        ("text".encode("utf-16-le"), "a.txt holds NUL.*--encoding"),
    ],
)
def test_unusable_files_are_explained(tmp_path, saved, message):
    with pytest.raises(UsageError, match=message):
        text.read_text([write(tmp_path / "a.txt", saved)])


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(text.MAX_FILE_BYTES + 1)
    with pytest.raises(UsageError, match="larger than the limit"):
        text.read_text([tmp_path / "huge.txt"])


def test_the_held_out_tenth_can_keep_words_whole():
    whole = text.Text("t", "x" * 86 + " unbroken tail")
    assert [part.content[-10:] for part in whole.hold_out_last_tenth(False)] == ["xxxxxx unb", "roken tail"]
    assert whole.hold_out_last_tenth(True)[1].content == " tail"
