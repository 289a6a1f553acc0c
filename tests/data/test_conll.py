import csv
import gzip
import json

import pandas as pd
import pytest

from seqjax.data.io.conll import TaggedFile
from seqjax.data.io.row_settings import TagFormat
from seqjax.errors import UsageError
from tests.labelled import as_csv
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
    def make(text, label_column=None, name="a.txt", trained_on=None, known_tags=None, **settings):
        path, given = str(write(tmp_path / name, text)), TagFormat(label_column=label_column, **settings)
        return TaggedFile(path, given, trained_on, known_tags)

    return make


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
        ("#a b c\n#d e\n", "#a/T b/T c/T\n#d/T e/T\n"),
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
        ("a\nb\n", None, "line 1: expected a token and its tag"),
        (NUMBERED, "1", "column 1 cannot hold both"),
        (COLUMNS, "3", "has no header, and the columns 0 to 2"),
        (CONLLU, "pos", "--label_column=pos: .* 'lemma', 'upos'"),
        (CONLLU.replace("PRON", "_"), None, "line 4: 'nos' has no upos tag"),
        (CONLLU.replace("\tobj", ""), None, "line 4: expected a number and 9 more fields"),
        (CONLLU.replace("\n\n", "\n"), None, "line 9: a sentence starts here"),
        ("O see\nB-Actor meg\nI-Actor li\nO now\n", None, "look like tags"),
        ("Wort Etikett\n" + "a O\nb B-X\n" * 3, None, "may be a header or a word"),
        ("a O\n" * 10_001, None, "longer than the limit of 10,000 words"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named(file, text, column, message):
    with pytest.raises(UsageError, match=message):
        content(file(text, column))


SENTENCES = [
    (["#tbt", "Ada", "said", '"', "hi", ",", "twice"], ["O", "B-PER", "O", "O", "O", "O", "O"]),
    (["#", "1", "is", "Lima"], ["O", "O", "O", "B-LOC"]),
    (["word", "tag", "NA"], ["O", "B-LOC", "I-LOC"]),
]
WORDS = [(number, *word) for number, each in enumerate(SENTENCES, 1) for word in zip(*each, strict=True)]


def as_columns(row, top="", before=""):
    """`row` and `before` are templates for a word's line and for what precedes its sentence."""
    blocks = [
        before.format(n=n)
        + "".join(f"{row.format(n=n, word=word, tag=tag)}\n" for m, word, tag in WORDS if m == n)
        for n in (1, 2, 3)
    ]
    return top + "\n".join(blocks)


def quoted(delimiter, quoting=csv.QUOTE_ALL, header=None):
    blocks = [
        as_csv(zip(*each, strict=True), None, delimiter=delimiter, quoting=quoting) for each in SENTENCES
    ]
    return as_csv([], header, delimiter=delimiter, quoting=quoting) + "\n".join(blocks)


def with_sentence_column(every_row, **dialect):
    starts = [not index or WORDS[index - 1][0] != word[0] for index, word in enumerate(WORDS)]
    rows = [
        (f"Sentence: {n}" * (every_row or start), word, "X", tag)
        for (n, word, tag), start in zip(WORDS, starts, strict=True)
    ]
    return as_csv(rows, ("Sentence #", "Word", "POS", "Tag"), **dialect)


LAYOUTS = {
    "tags between.txt": as_columns("{word} {tag} X", "word tag pos\n"),
    "tags first.txt": as_columns("{tag}\t{word}", "tag\ttoken\n"),
    "last of two.txt": as_columns("{word} X {tag}", "word upos ner\n"),
    "title.txt": as_columns("{word} {tag}", "Our own corpus, 2020\n\nWORD Label\n"),
    "short title.txt": as_columns("{word} {tag}", "Our corpus\n\nword label\n"),
    "unnamed index.tsv": as_columns("{n}\t{word}\t{tag}", "\tword\ttag\n"),
    "joined.txt": as_columns("{word} {tag}", before="word tag\n"),
    "settings.txt": as_columns("{word} {tag}", before="# id={n}\n"),
    "spaced settings.txt": as_columns("{word} X X {tag}", before="# sent_id = {n}\n"),
    "prose comments.txt": as_columns("{word}\t{tag}", before="# the next one, {n}\n#id={n}\n"),
    "quoted.txt": quoted("\t"),
    "quoted with spaces.txt": quoted(" ", header=("word", "tag")),
    "quoted where needed.tsv": quoted("\t", csv.QUOTE_MINIMAL),
    "commas.txt": quoted(",", csv.QUOTE_MINIMAL),
    "semicolons.csv": quoted(";", header=("Token", "NER")).replace("\n\n", "\n;\n"),
    "first word has the sentence.csv": with_sentence_column(False),
    "first word has the sentence.tsv": with_sentence_column(False, delimiter="\t"),
    "empty rows.csv": with_sentence_column(False).replace("\n,Ada", "\n,,,\n\n,Ada"),
    "padded title.csv": "Export,,,\n,,,\n" + with_sentence_column(True),
    "packed.csv.gz": gzip.compress(with_sentence_column(True).encode()),
    "lists.jsonl": "\n".join(
        json.dumps({"sentence_id": 1, "tokens": w, "x": [], "ner_tags": t}) for w, t in SENTENCES
    ),
    "missing as R writes it.csv": with_sentence_column(False).replace("\n,", "\nNA,"),
    "ids under any name.csv": as_csv([(f"s{n}", *word) for n, *word in WORDS], ("Satz", "word", "tag")),
    "numbers outside quotes.tsv": as_csv(
        [(*word, 1) for word in WORDS],
        ("sentence", "word", "tag", "n"),
        delimiter="\t",
        quoting=csv.QUOTE_NONNUMERIC,
    ),
    "an intent too.jsonl": "\n".join(
        json.dumps({"tokens": w, "ner_tags": t, "label": "x"}) for w, t in SENTENCES
    ),
    "a text.jsonl": "\n".join(json.dumps({"text": " ".join(w), "tags": t}) for w, t in SENTENCES),
    "a list named sentence.jsonl": "\n".join(
        json.dumps({"sentence": w, "ner_tags": t}) for w, t in SENTENCES
    ),
    "words.jsonl": "\n".join(json.dumps({"sentence_id": n, "word": w, "tag": t}) for n, w, t in WORDS),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_same_sentences(file, name):
    trained = file(LAYOUTS[name], name=name)
    assert content(trained) == SENTENCES
    if name != "commas.txt":  # Without a header or a suffix, that is a file of one column.
        later = file(LAYOUTS[name], name=name, trained_on=trained.schema, known_tags={"O"})
        assert content(later) == [(words, []) for words, _ in SENTENCES]


def test_a_dataframe_or_parquet_may_hold_a_sentence_in_each_row(tmp_path):
    frame = pd.DataFrame(SENTENCES, columns=["tokens", "tags"])
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, frame.map(tuple), str(tmp_path / "a.parquet")):
        assert content(TaggedFile(source, TagFormat())) == SENTENCES


def test_a_table_is_written_back_with_a_named_column(file):
    tagged = file('sentence,word\n1,"a,b"\n1,c\n2,d\n', name="a.csv", known_tags={"O"})
    written = "".join(tagged.with_tags(each, [",", "=O"][: len(each.words)]) for each in tagged)
    assert written == 'sentence,word,predicted\n1,"a,b",","\n1,c,\'=O\n2,d,","\n'


@pytest.mark.parametrize(
    "text", ["a\tX\n \tO\nb\tX\n", "a,X\n ,O\nb,X\n", "a X\n  O\nb X\n", "1\ta\tX\n2\t \tO\n3\tb\tX\n"]
)
def test_a_token_may_be_a_space(file, text):
    assert content(file(text)) == [(["a", " ", "b"], list("XOX"))]


DOUBTS = [
    (as_columns("{n} {word} {tag}"), "look like ids.*--text_column", {"text_column": "1"}),
    (as_columns("s{n}\t{word}\t{tag}"), "look like ids.*--text_column", {"text_column": "1"}),
    (as_columns("{tag} {word}"), "look like tags.*--label_column", {"label_column": "0"}),
    (as_columns("{n}-1\t{word}\t{tag}"), "look like ids", {"text_column": "1"}),
    (as_columns("news {word} {tag}"), "look like ids", {"text_column": "1"}),
    (as_columns("{word} {tag} 0.{n}"), "look like scores.*--label_column", {"label_column": "1"}),
    (as_columns("{word} {tag} X", "word iob pos\n"), "--label_column", {"label_column": "iob"}),
    (as_columns("{word} {tag} X", "word ner pos\n"), "--label_column", {"label_column": "NER"}),
    (as_columns("{word} {tag} x", "word upos lemma\n"), "--label_column", {"label_column": "upos"}),
    (as_columns("{word} {tag}", "word class\n"), "may be a header or a word", {"header": True}),
]


@pytest.mark.parametrize(("text", "message", "flags"), DOUBTS, ids=lambda value: str(value)[:20])
def test_a_doubt_names_the_flag_that_settles_it(file, text, message, flags):
    with pytest.raises(UsageError, match=message):
        content(file(text))
    trained = file(text, **flags)
    assert content(trained) == SENTENCES == content(file(text, trained_on=trained.schema))


@pytest.mark.parametrize("line", ["# newdoc", "# S1", "// s1", "<s id=1>"])
def test_a_comment_that_could_be_a_word_needs_the_flag(file, line):
    text, (mark, rest) = f"a X\n\n{line}\nb Y\n", line.split()
    with pytest.raises(UsageError, match=r"line 3: this may be a comment.*--comments"):
        content(file(text))
    assert content(file(text, comments=True))[1] == (["b"], ["Y"])
    assert content(file(text, comments=False))[1] == ([mark, "b"], [rest, "Y"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,text\n1,Ada met Bea\n2,Dan left Oslo\n", "has sentences"),
        ("a.csv", "text\nAda met Bea\nDan left Oslo today\n", "has sentences"),
        ("a.jsonl", '{"text": "Ada met Bea"}', "has sentences"),
        ("a.txt", "Ada met Bea\nBea saw Rome\n\nDan left Oslo\n", "--format=lines or --format=table"),
    ],
)
def test_a_sentence_is_never_tagged_as_one_word(file, name, text, message):
    with pytest.raises(UsageError, match=message):
        file(text, name=name, known_tags={"O"})


def test_the_tokens_position_is_not_used_in_a_file_of_another_width(file):
    schema = file(as_columns("s{n} {word} {tag}"), text_column="1").schema
    later = file(as_columns("{word} {tag}"), trained_on=schema, known_tags={"O"})
    assert content(later) == [(words, []) for words, _ in SENTENCES]


def test_a_word_with_features_is_no_comment(file):
    assert content(file("# Num=Sym X\ndogs Num=Plur Y\n")) == [(["#", "dogs"], ["X", "Y"])]


def test_the_flag_beats_the_last_column(file):
    text = as_columns("{word} {tag} X", "word upos ner\n")
    assert content(file(text, "upos")) == SENTENCES
    with pytest.raises(UsageError, match=r"--label_column=upos: .* has no header"):
        file(text.partition("\n")[2], "upos")


@pytest.mark.parametrize(
    ("words", "tags"), [("9632", ["odd", "even", "odd", "even"]), ("ACGTA", ["a", "b", "c", "d", "e"])]
)
def test_digits_and_letters_may_be_tokens(file, words, tags):
    text = "".join(f"{word} {tag}\n" for word, tag in zip(words, tags, strict=True))
    assert content(file(text)) == [(list(words), tags)]
    assert content(file(text, known_tags=set(tags))) == [(list(words), [])]
