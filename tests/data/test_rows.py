import bz2
import csv
import gzip
import json
import lzma
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqjax.data.io import npz
from seqjax.data.io.row_settings import RowSettings
from seqjax.data.io.rows import RowReader
from seqjax.data.io.schema import Schema
from seqjax.data.labelled import read_labelled
from seqjax.errors import UsageError
from tests.labelled import as_csv
from tests.texts import write

ROWS = [
    ("NA", "007"),
    ("null", "7"),
    ('she said "no", twice; then\nleft', "007"),
    ("", "NA"),
    ("café\u0085au\u2028lait", "7"),
    ("# 1.50", "NA"),
]
CLEAN = as_csv(ROWS)


def read(tmp_path, content, name="rows.csv", **settings):
    return read_labelled([str(write(tmp_path / name, content))], RowSettings(**settings))[0]


def pairs(rows):
    return list(zip(rows.frame["sequence"], rows.frame["label"], strict=True))


SAVED = {
    "semicolons": as_csv(ROWS, delimiter=";"),
    "tabs": as_csv(ROWS, delimiter="\t"),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip("\n"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "all quoted": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "title": f'Reviews, text, and more\n"2020",\n\n{CLEAN}',
    "sep line": "sep=;\n" + as_csv(ROWS, delimiter=";"),
    "empty rows": "\n" + as_csv([ROWS[0], ("", ""), (), ("  ",), *ROWS[1:], ("", "")]),
    "header case and spaces": as_csv(ROWS, (" TEXT", "Label\u00a0")),
    "padded values": as_csv([(f" {text} ", f" {label} ") for text, label in ROWS]),
    "spaces around separators": "text , label\n"
    + as_csv(ROWS, None, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "unnamed columns": as_csv(
        [(i, *row, "", "x" * (i == 1)) for i, row in enumerate(ROWS)], ("", "text", "label", "", "")
    ),
    "trailing separator": as_csv([(*row, "") for row in ROWS]),
    "other order": as_csv([(label, 1, text) for text, label in ROWS], ("label", "id", "text")),
    "two files joined": as_csv(ROWS[:2]) + "\ufeff" + as_csv(ROWS[2:]),
    "joined with another header": as_csv(ROWS[:2]) + as_csv(ROWS[2:], ("Text ", " LABEL")),
    "doubled returns": CLEAN.replace("\n", "\r\r\n"),
    "settings above": f"Exported,2020-01-01\n{CLEAN}",
    "footer": f"{CLEAN}\nSource: our survey\n\nAll rights reserved\n",
    "the other of two": as_csv(ROWS, ("review", "label")),
}


@pytest.mark.parametrize("suffix", [".CSV", ".txt"])
@pytest.mark.parametrize("kind", SAVED)
def test_a_file_as_it_was_saved_gives_the_clean_rows(tmp_path, kind, suffix):
    settings = {"label_column": "label"} if suffix == ".txt" else {}
    rows = read(tmp_path, SAVED[kind], f"rows{suffix}", **settings)
    assert pairs(rows) == ROWS and rows.sha256() == read(tmp_path, CLEAN).sha256()


@given(
    st.lists(st.tuples(st.text('ab ,;"\n', max_size=8).map(str.strip), st.sampled_from("xy")), min_size=1),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, label_first):
    order = slice(None, None, -1 if label_first else 1)
    content = as_csv([row[order] for row in rows], ("text", "label")[order], delimiter=delimiter)
    assert pairs(read(tmp_path_factory.getbasetemp(), content)) == rows


def test_lines_that_are_no_rows_are_counted_and_rows_know_their_line(tmp_path):
    rows = read(tmp_path, 'Title\n\ntext,label\n"a\nb",x\n,\nc,y\ntext,label\nd,x\n')
    assert rows.frame["line"].tolist() == [4, 7, 9]
    assert rows.skipped == {"above_header": 1, "empty": 2, "repeated_header": 1}


def test_stray_quotes_between_tabs_swallow_no_rows(tmp_path):
    rows = [
        ('"Open, never shut', "a"),
        ("middle", "b"),
        ('shut"', "a"),
        ('"Hi" he said', "b"),
        ('"last', "a"),
    ]
    for template in ("{1}\t{0}\n", "{0}\t{1}\n"):
        assert (
            pairs(read(tmp_path, "".join(template.format(*row) for row in rows), "a.tsv", header=False))
            == rows
        )


def test_json_lines_keep_values_as_they_were_written(tmp_path):
    content = "".join(json.dumps({"id": [1], " Text": text, "label": label}) + "\n\n" for text, label in ROWS)
    assert pairs(read(tmp_path, content, "rows.txt")) == ROWS
    odd = '{"text": null, "label": 1.50}\n{"text": "\\ud83d", "label": true}\n'
    assert pairs(read(tmp_path, odd, "rows.jsonl")) == [("", "1.50"), ("\ufffd", "true")]


def test_label_text_lines_may_all_hold_a_comma(tmp_path):
    rows = read(
        tmp_path, "A:x good, really\n\nB:y  bad, text, label?\nA:z\n", "rows.txt", label_delimiter=":"
    )
    assert pairs(rows) == [("good, really", "A"), ("bad, text, label?", "B"), ("", "A")]
    assert pairs(read(tmp_path, "1 good, yes\n0 bad, no\n", "rows.txt")) == [
        ("good, yes", "1"),
        ("bad, no", "0"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "one, two\n\ntext\n", ["one, two", "", "text"]),
        ("a.txt", "hello\ncall, text, or write\n", ["hello", "call, text, or write"]),
        ("a.csv", 'text\n"a, ""b"""\nc, d\n""\n', ['a, "b"', "c, d", ""]),
        ("a.txt", "hello\ntext, please\n", ["hello", "text, please"]),
        ("a.txt", "hi\ncall, text, mail\na, b, c\n", ["hi", "call, text, mail", "a, b, c"]),
        ("a.txt", "id;text\n1;a\n", ["a"]),
        ("a.txt", "My export\nid;text\n1;a\n", ["a"]),
        ("a.txt", "Text, or call me\nfine, thanks\n", ["Text, or call me", "fine, thanks"]),
        ("a.txt", "won 1,000 now\nlost 2,000\n", ["won 1,000 now", "lost 2,000"]),
        ("a.txt", "__label__x one\ntwo __label__y __label__x\n", ["one", "two"]),
        ("a.txt", "x one\nz two\nx three\n", ["x one", "z two", "x three"]),
    ],
)
def test_rows_to_predict_need_no_labels(tmp_path, name, content, texts):
    reader = RowReader(str(write(tmp_path / name, content)), RowSettings(), labelled=False, known_labels="xy")
    assert [text for frame in reader for text in frame["sequence"]] == texts


@pytest.mark.parametrize(
    ("trained_on", "content", "texts"),
    [
        (Schema(header=False, text_column="1", label_column="0"), "a, b\nc, d\n", ["a, b", "c, d"]),
        (Schema(header=False, text_column="1", label_column="0"), "x,a\ny,b\n", ["a", "b"]),
        (Schema(header=False, text_column="1", label_column="0"), "id,text\n1,a\n2,b\n", ["a", "b"]),
        (Schema(text_column="review"), "id,text,n\n1,a,2\n", ["a"]),
        (Schema(text_column="review"), "text,review\na,b\n", ["b"]),
    ],
)
def test_the_runs_columns_are_tried_before_the_usual_ones(tmp_path, trained_on, content, texts):
    reader = RowReader(
        str(write(tmp_path / "a.txt", content)), RowSettings(), labelled=False, trained_on=trained_on
    )
    assert [text for frame in reader for text in frame["sequence"]] == texts


@pytest.mark.parametrize(
    ("settings", "trained_on"),
    [(RowSettings(), Schema(text_column="review")), (RowSettings(text_column="review"), None)],
)
def test_a_table_without_the_texts_column_does_not_pass_for_lines(tmp_path, settings, trained_on):
    path = str(write(tmp_path / "a.txt", "id,comment\n1,a\n2,b\n"))
    with pytest.raises(UsageError, match="no column 'review'; its columns are 'id', 'comment'"):
        list(RowReader(path, settings, labelled=False, trained_on=trained_on))


@pytest.mark.parametrize(
    ("rows", "separator"),
    [
        ([("Li", "Chinese"), ("Wu", "Chinese"), ("Roy", "French")], ","),
        ([("a, b", "x"), ("c, d", "y"), ("e, f", "x")], ";"),
        ([("a " * 100_000 + "b", "x"), ("c", "x"), ("d", "y")], "\t"),
    ],
)
def test_without_a_header_the_column_with_fewer_values_is_the_label(tmp_path, rows, separator):
    for order in (1, -1):
        content = "".join(separator.join(row[::order]) + "\n" for row in rows)
        assert pairs(read(tmp_path, content, header=False)) == rows


def test_a_header_cell_may_hold_a_line_break(tmp_path):
    content = as_csv(ROWS, ("Your\nreview", "label"))
    assert pairs(read(tmp_path, content, text_column="your review")) == ROWS


def test_a_quotation_across_lines_that_look_like_rows_gets_a_warning(tmp_path, caplog):
    rows = read(tmp_path, 'label\ttext\nx\t"a\n\nb"\ny\t"c\nx\td"\n', "a.tsv")
    assert pairs(rows) == [("a\n\nb", "x"), ('"c', "y"), ('d"', "x")]
    assert "line 5: the quotation" in caplog.text and "line 2" not in caplog.text


LONG = "text,label\n" + "a,x\n" * 5000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "review,stars,id\nok,3,1\n",
            "a.csv has no column 'text'; its columns are 'review', 'stars', 'id'",
        ),
        ("a.txt", "ham\tHi there\nspam\tWin\n", "--noheader"),
        ("a.csv", "text,Text,label\na,b,c\n", "2 columns named 'text'"),
        ("a.csv", 'text,label\n"a\nb",x\nc, \n', "a.csv, line 4: the row has no label"),
        ("a.csv", LONG + "good, really,x\n", "line 5002: expected 2 fields, and found 3"),
        ("a.csv", "label,text\nx,a\nb\n", "line 3: expected 2 fields, and found 1"),
        ("a.csv", "id,text,label,age\n1,a,x,3\n2,b,4\n", "line 3: expected 4 fields, and found 3"),
        ("a.csv", "text,label\na,x\ngood, really,\n", "line 3: expected 2 fields, and found 3"),
        ("a.csv", "content,kind\nhi,mail\nyo,text\nho,mail\n", "its columns are 'content', 'kind'"),
        ("a.csv", "Survey,\nreview,mood\na,x\nb,y\n", "its columns are 'review', 'mood'"),
        ("a.xlsx", "PK", "not a text file. Save or unpack it as CSV"),
        ("a.csv", 'label,text\nx,"a\ny,b\nx,"c"\n', "line 2: a field starts with a quotation mark"),
        ("a.csv", 'label,text\nx,a\ny,"cut sh', "line 3: a field starts with a quotation mark"),
        ("a.csv", LONG.encode() + b"caf\xe9,x\n", "line 5002: cannot decode byte 0xe9.*--encoding"),
        ("a.csv", "text,label\na,x\n".encode("utf-16-le"), "NUL.*--encoding"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", " \n", "is empty"),
        ("a.json", '[\n{"text": "a"}]', "line 1: not valid JSON.*a whole object on a line"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n[1]\n', "line 2: not an object"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n{"text": "b"}\n', "line 2: the field 'label' is missing"),
        ("a.jsonl", '{"text": "a", "label": ["x"]}\n', "line 1: the field 'label' is.*expected text"),
        ("a.parquet", "text", "not a whole Parquet file"),
        ("a.csv.xz", "text", "not a whole .xz file"),
        ("a.csv", "id,label\n1,x\n2,y\n", "'id' looks like a column of ids.*--text_column=id"),
        ("a.csv", "doc,label\nd01,x\nd02,x\nd03,y\n", "'doc' looks like a column of ids"),
        ("a.csv", "name,label\nDoc 1,x\nDoc 20,x\nDoc 3,y\n", "'name' looks like a column of ids"),
        ("a.txt", "x doc_1.txt\nx doc_2.txt\ny doc_3.txt\n", "only a number or a code"),
        ("a.csv", "text,reviewID\na,r\nb,s\n", "'reviewID' looks like a column of ids.*--label_column"),
        ("a.csv", "a,x\nb,y\ntext,label\nc,x\n", "its columns are 'a', 'x'"),
        ("a.csv", "text,label\na,x\n\nb\nc,y\n", "line 4: expected 2 fields"),
        ("a.txt", "__label__x a\n__label__x __label__y b\n", "line 2: the row has several labels"),
        ("a.txt", "a __label__x\nb __label__y\nc d\n", "line 3: the row has no label"),
        ("a.txt", "".join(f"w{n} is {n % 2}\n" for n in range(9)), "may be the lines' last words"),
        ("a.ts", "@classLabel true a\n@data\n1,2:3,4:a\n1,2:3:a\n", "line 4: expected 2 channels of equal"),
        ("a.ts", "@classLabel true a\n@data\n1,?:a\n", "line 3: .*no value missing"),
        ("a.txt", '"label" "text"\n"x" "a b"\n"x" "c d"\n"y" "e f"\n', "quoted fields with spaces"),
        ("a.txt", 'label text\nx "a b"\nx c\ny "e f"\n', "'x \"a b\"' looks like quoted fields"),
        ("a.txt", "x 1\nx 2\ny 3\n", "only a number or a code, as an id is"),
        ("a.ts", "@timeStamps true\n@data\n(0,1):a\n", "line 1: time stamps"),
        ("a.ts", "@classLabel false\n@data\n1,2\n", "line 3: the row has no label"),
        ("a.npz", "text", "not a whole .npz"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_ambiguous_or_broken_gets_a_message(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content, name)


def test_the_label_cannot_be_an_input(tmp_path):
    with pytest.raises(UsageError, match="cannot also be an input"):
        read(tmp_path, CLEAN, category_columns="LABEL")


def test_a_long_text_is_read_and_an_endless_line_refused(tmp_path, monkeypatch):
    content = as_csv([("a, " * 100_000 + "b", "x")])
    assert len(pairs(read(tmp_path, content))[0][0]) == 300_001
    monkeypatch.setattr("seqjax.data.io.text.MAX_LINE_LENGTH", 1000)
    with pytest.raises(UsageError, match="line 2: longer than the limit"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("decimal", "cells", "values"),
    [
        (
            None,
            ["1.5", "2,5", "0,125", "1.2345", "−3e2", "", "NA"],
            [1.5, 2.5, 0.125, 1.2345, -300, np.nan, np.nan],
        ),
        (None, ["1,234.5", "1.234,5", "1 234,5", "1,234,567"], [1234.5, 1234.5, 1234.5, 1234567]),
        (".", ["1,234", "1.234"], [1234, 1.234]),
        (",", ["1,234", "1.234"], [1.234, 1234]),
    ],
)
def test_numbers_as_people_write_them(tmp_path, decimal, cells, values):
    content = as_csv([("a", "x", cell) for cell in cells], ("text", "label", "Price"), delimiter=";")
    rows = read(tmp_path, content, numeric_columns="price", decimal=decimal)
    np.testing.assert_array_equal(rows.frame["number:price"], values)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("1,234", "--decimal"), ("1.234", "decimal comma"), ("5 kg", "not a plain"), ("inf", "finite")],
)
def test_a_number_that_is_ambiguous_or_none_gets_a_message(tmp_path, cell, message):
    with pytest.raises(UsageError, match=f"line 3: 'n' is '{cell}'.*{message}"):
        read(tmp_path, f"text;label;n\na;x;1,5\nb;y;{cell}\n", numeric_columns="n")


def read_arrays(tmp_path, **contents):
    np.savez(tmp_path / "a.npz", **contents)
    return read_labelled([str(tmp_path / "a.npz")], RowSettings())[0]


STEPS = np.array([2, 5, 3])
MASK = np.arange(5) < STEPS[:, None]


@pytest.mark.parametrize("marks", [STEPS, 1.0 * STEPS[:, None], np.array([2, 90, 3]), MASK, ~MASK], ids=str)
def test_lengths_under_an_unknown_name_are_refused(tmp_path, marks):
    arrays = {"x": np.arange(15.0).reshape(3, 5, 1) * MASK[..., None], "label": [0, 2, 0], "n_steps": marks}
    with pytest.raises(UsageError, match=r"'n_steps' is not used.*named \"lengths\""):
        read_arrays(tmp_path, **arrays)
    with pytest.raises(UsageError, match="'n_steps' is not used"):
        read_labelled(arrays, RowSettings())
    assert [len(row) for row, _ in pairs(read_arrays(tmp_path, **arrays, lengths=STEPS))] == [2, 5, 3]


def test_whole_numbers_that_are_used_or_cannot_be_lengths_are_let_be(tmp_path):
    arrays = {"x": np.arange(15.0).reshape(3, 5, 1), "kind": STEPS, "age": STEPS, "year": 2000 + STEPS}
    np.savez(tmp_path / "a.npz", **arrays)
    for source in (str(tmp_path / "a.npz"), arrays):
        rows = read_labelled(source, RowSettings(label_column="kind", numeric_columns="age"))[0]
        assert [(len(row), label) for row, label in pairs(rows)] == [(5, "2"), (5, "5"), (5, "3")]


def test_an_archive_gives_each_rows_real_steps(tmp_path):
    x = np.arange(12.0).reshape(2, 3, 2)
    x[1, 1:] = np.nan
    rows = read_arrays(tmp_path, X=x, lengths=[3, 1], y=[1.0, 0.0])
    assert [(row.tolist(), label) for row, label in pairs(rows)] == [(x[0].tolist(), "1"), ([[6, 7]], "0")]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"y": np.array(["a", None], object)}, "Pickles can run code"),
        ({"x": np.ones((2, 3))}, r"one array of shape \[N, T, D\]"),
        ({"lengths": [3, 4]}, "row 1: a length of 4; expected 0 to 3"),
        ({"y": [1, 2, 3]}, r"'y' has shape \(3,\); expected \(2,\)"),
        ({"y": [1, np.nan]}, "row 1: the row has no label"),
        ({"x": np.full((2, 3, 1), np.nan)}, "row 0: NaN or infinity"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_archive_gets_a_message(tmp_path, contents, message):
    with pytest.raises(UsageError, match=message):
        read_arrays(tmp_path, **{"x": np.ones((2, 3, 1)), "y": [0, 1]} | contents)


def test_a_huge_archive_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "MAX_ARCHIVE_BYTES", 100)
    with pytest.raises(UsageError, match="more than the limit"):
        read_arrays(tmp_path, x=np.ones((2, 3, 1)), y=[0, 1])


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_a_compressed_table_is_known_by_its_suffixes(tmp_path, suffix, library):
    content = library.compress(as_csv(ROWS, ("review", "label")).encode("utf-16"))
    assert pairs(read(tmp_path, content, f"a.csv.{suffix}", encoding="utf-16")) == ROWS


def test_parquet_and_a_dataframe_give_the_rows_of_their_csv(tmp_path):
    frame = pd.DataFrame(
        {"text": ["a ", None, "é"], "label": [7, 8, 7], "n": [0.1, np.nan, 2], "c": [1, None, 1]}
    )
    frame = frame.astype({"n": "float32", "c": "Int64"}).set_index("label")
    frame.to_parquet(tmp_path / "a.parquet")
    settings = RowSettings(numeric_columns="n", category_columns="c")
    sources = (str(write(tmp_path / "a.csv", frame.to_csv())), str(tmp_path / "a.parquet"), frame)
    found = [read_labelled([source], settings)[0] for source in sources]
    assert (
        pairs(found[2]) == [("a", "7"), ("", "8"), ("é", "7")] and len({each.sha256() for each in found}) == 1
    )
    with pytest.raises(UsageError, match="the DataFrame, row 1: the row has no label"):
        read_labelled([frame], RowSettings(label_column="c"))


def test_nested_objects_give_dotted_columns(tmp_path):
    content = "".join(json.dumps({"a": {"b": {"body": text}, "y": label}}) + "\n" for text, label in ROWS)
    assert pairs(read(tmp_path, content, "a.jsonl", text_column="a.b.body", label_column="A.y")) == ROWS


def test_a_ts_file_gives_each_cases_steps(tmp_path):
    content = "# By: us\n@classLabel true up down\n@DATA\n1,2,3:4,5,6:up\r\n\n-1.5:2e1:down\n"
    found = [(steps.tolist(), label) for steps, label in pairs(read(tmp_path, content, "a.ts"))]
    assert found == [([[1, 4], [2, 5], [3, 6]], "up"), ([[-1.5, 20]], "down")]


def test_fasttext_labels_may_stand_anywhere(tmp_path):
    content = "the soup __label__food\n__label__tech a  chip\n\nnew __label__tech robot\n"
    labels = ["__label__food", "__label__tech", "__label__tech"]
    assert pairs(read(tmp_path, content, "a.txt")) == list(
        zip(["the soup", "a  chip", "new robot"], labels, strict=True)
    )


def test_ids_are_inputs_only_by_the_flag(tmp_path):
    content = "1,x\n2,x\n3,y\n"
    with pytest.raises(UsageError, match="--text_column=0"):
        read(tmp_path, content, header=False)
    assert pairs(read(tmp_path, content, header=False, text_column="0"))[2] == ("3", "y")


def test_a_first_word_is_dropped_only_by_the_flag(tmp_path):
    lines = ["play some jazz", "stop the music", "book a table"]
    path, labels = str(write(tmp_path / "a.txt", "\n".join(lines))), ("play", "stop", "book")

    def texts(format):
        (frame,) = RowReader(path, RowSettings(format=format), labelled=False, known_labels=labels)
        return frame["sequence"].tolist()

    with pytest.raises(UsageError, match=r"--format=labelled_lines to leave.*--format=lines"):
        texts(None)
    assert texts("lines") == lines and texts("labelled_lines") == ["some jazz", "the music", "a table"]


def test_long_reading_shows_its_progress(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "seqjax")
    monkeypatch.setattr("seqjax.data.io.progress._SECONDS_BETWEEN_LINES", 0)
    read(tmp_path, gzip.compress(LONG.encode() * 20, 0), "a.csv.gz")
    shares = [int(line.split()[-1][:-1]) for line in caplog.messages if line.startswith("Reading")]
    assert shares == sorted(shares) and 0 < shares[0] < 50 < shares[-1] < 100


@pytest.mark.parametrize("template", ["{0}\t{1}", "{1}\t{0}", "{1}{0}", '"{0} {1}"'])
def test_fasttext_lines_as_other_programs_write_them(tmp_path, template):
    rows = [("the soup.", "__label__food"), ("a chip.", "__label__tech"), ("a robot.", "__label__tech")]
    content = "".join(template.format(label, text) + "\n" for text, label in rows)
    assert pairs(read(tmp_path, content, "a.txt")) == rows


def test_ids_where_the_training_table_had_texts_are_refused(tmp_path):
    trained = str(write(tmp_path / "a.csv", "good,x\nbad,y\nfine,x\n"))
    schema = RowReader(trained, RowSettings(header=False), labelled=True).schema
    later = str(write(tmp_path / "b.csv", "1,good\n2,bad\n3,fine\n"))
    with pytest.raises(UsageError, match=r"column 0 .* look like ids.*--text_column"):
        RowReader(later, RowSettings(), labelled=False, trained_on=schema)
    (frame,) = RowReader(later, RowSettings(text_column="1"), labelled=False, trained_on=schema)
    assert frame["sequence"].tolist() == ["good", "bad", "fine"]


def test_quotations_in_labelled_lines_are_kept(tmp_path):
    some = [("x", '"a b"'), ("x", '"c" he said'), ("y", 'so "d"'), ("y", "e f")]
    every = [("x", '"a b"'), ("y", '"c d"')]
    for rows, format in ((some, None), (every, "labelled_lines")):
        lines = "".join(f"{label} {text}\n" for label, text in rows)
        assert pairs(read(tmp_path, lines, "a.txt", format=format)) == [row[::-1] for row in rows]
