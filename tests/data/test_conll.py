import pytest

from seqjax.data.io.conll import TaggedFile
from seqjax.errors import UsageError
from tests.texts import write

CONLLU = """\
# text = Vámonos # 1 000
1-2 Vámonos _ _ _ _ _ _ _ _
1 Vamos ir VERB v _ 0 root _ _
2 nos yo PRON p _ 1 obj _ _
2.1 va ir VERB v _ _ _ 1:conj _
3 # # SYM s _ 1 dep _ _
4 1~000 _ NUM n _ 1 dep _ SpaceAfter=No

# text = _
1 _ _ PUNCT f _ 0 root _ _
"""
CONLLU = "".join(
    line if line[0] == "#" else line.replace(" ", "\t").replace("~", " ") for line in CONLLU.splitlines(True)
)
COLUMNS = "# x B-NP\n5 x I-NP\n\nNA x O\n"


@pytest.fixture
def file(tmp_path):
    return lambda text, *arguments, **options: TaggedFile(
        str(write(tmp_path / "a.txt", text)), "utf-8", *arguments, **options
    )


def content(file):
    return [(each.words, each.tags) for each in file if each.words]


NUMBERED = "1 a X\n2 b Y\n3 c X\n\n1 d Y\n"


@pytest.mark.parametrize(
    "text",
    [
        NUMBERED,
        "id word tag\n" + NUMBERED,
        "-DOCSTART- O O\n\n" + NUMBERED,
        "0 a X\n1 b Y\n2 c X\n\n0 d Y\n",
        "sentence_id tokens ner_tags\n7 a X\n7 b Y\n7 c X\n\n8 d Y\n",
    ],
)
def test_a_column_of_numbers_is_not_the_tokens(file, text):
    assert content(file(text)) == [(list("abc"), list("XYX")), (["d"], ["Y"])]
    assert content(file(text, known_tags={"X", "Y"})) == [(list("abc"), []), (["d"], [])]


def test_conllu_words_are_the_numbered_lines(file):
    words = ["Vamos", "nos", "#", "1 000"]
    assert content(file(CONLLU)) == [(words, ["VERB", "PRON", "SYM", "NUM"]), (["_"], ["PUNCT"])]
    assert content(file(CONLLU, "XPOS"))[0] == (words, list("vpsn"))


@pytest.mark.parametrize(
    "text",
    [
        COLUMNS,
        COLUMNS.replace(" ", "\t").replace("\n", "\t\r\n"),
        "\ufeff\n" + COLUMNS.replace("\n\n", "\n \t\u00a0\n\n").replace(" x", "   x").rstrip(),
        "-DOCSTART- -X- O\n\n" + COLUMNS,
        "word pos tag\n" + COLUMNS,
        "Word POS NE\n" + COLUMNS,
    ],
)
def test_column_files_as_people_save_them(file, text):
    assert content(file(text)) == [(["#", "5"], ["B-NP", "I-NP"]), (["NA"], ["O"])]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            CONLLU,
            CONLLU.replace("VERB", "T", 1)
            .replace("PRON", "T")
            .replace("SYM", "T")
            .replace("NUM", "T")
            .replace("PUNCT", "T"),
        ),
        (COLUMNS + "\n\n", "# x B-NP T\n5 x I-NP T\n\nNA x O T\n\n\n"),
        ("#\n5\n", "#\tT\n5\tT\n"),
        ("New York\tx\n", "New York\tx\tT\n"),
        ("a b\n\nc d\n", "a/T b/T\n\nc/T d/T\n"),
        ("The DT\ndog NN\n. .\n", "The DT T\ndog NN T\n. . T\n"),
        ("Ada works at IBM\nBob joined the UN\n", "Ada/T works/T at/T IBM/T\nBob/T joined/T the/T UN/T\n"),
        ("Hello NYC\n", "Hello/T NYC/T\n"),
        ("the cat sat\n", "the/T cat/T sat/T\n"),
        ("a b\n\nc d e\n", "a/T b/T\n\nc/T d/T e/T\n"),
    ],
)
def test_tags_are_written_in_the_format_of_the_input(file, text, expected):
    file = file(text, known_tags={"O", "B-NP", "I-NP"})
    assert "".join(file.with_tags(each, ["T"] * len(each.words)) for each in file) == expected


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("a x O\nb x\n", None, "line 2: expected 3 fields"),
        ("a,O\nb,O\n", None, "line 1: expected a token and its tag"),
        (NUMBERED, "1", "a position after the token, which is 1"),
        (COLUMNS, "3", "a tag in column 3"),
        (CONLLU, "pos", "--label_column=pos: .* has lemma, upos"),
        (CONLLU.replace("PRON", "_"), None, "line 4: 'nos' has no upos tag"),
        (CONLLU.replace("\tobj", ""), None, "line 4: expected a number and 9 more fields"),
        (CONLLU.replace("\n\n", "\n"), None, "line 9: a sentence starts here"),
        ("a O\n" * 10_001, None, "longer than the limit of 10,000 words"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named(file, text, column, message):
    with pytest.raises(UsageError, match=message):
        content(file(text, column))
