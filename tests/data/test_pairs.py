import gzip
import json

import numpy as np
import pandas as pd
import pytest

from seqjax.data.io.pairs import read_sources
from seqjax.data.io.row_settings import FileFormat
from seqjax.data.io.schema import Schema
from seqjax.data.text.pairs import Pairs
from seqjax.errors import UsageError
from tests.labelled import as_csv
from tests.sequences import as_tsv
from tests.texts import write

PAIRS = [("Go.", "Va\u202f!"), ('"No," he said', "« Non », dit-il"), ("NA", "café"), ("7", "sept")]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))


@pytest.mark.parametrize(
    "files",
    [
        {
            "a.en": "\n".join(SOURCES),
            "a.fr": "\ufeff" + "\r\n".join(TARGETS).replace("é", "e\u0301") + "\r\n\r\n",
        },
        {"a.txt": as_tsv(PAIRS)},
        {"a.txt": as_tsv((*pair, "CC-BY 2.0") for pair in PAIRS)},
        {"a.tsv": as_tsv([("English", "French"), *PAIRS])},
        {"a.csv": as_csv(PAIRS, None)},
        {"a.csv": pd.DataFrame(PAIRS).to_csv(index=False)},
        {"a.csv": as_csv([pair[::-1] for pair in PAIRS], ("Target text", "Source text"))},
        {
            "a.csv": as_csv(
                [(i, b, a) for i, (a, b) in enumerate(PAIRS)], ("id", "target", "source"), delimiter=";"
            )
        },
        {"a.csv": as_csv([(i, *pair) for i, pair in enumerate(PAIRS)], ("id", "en", "fr"))},
        {"a.csv": as_csv([(i, *pair) for i, pair in enumerate(PAIRS)], ("", "before", "after"))},
        {"a.tsv": as_tsv((str(i), a, str(9 + i), b) for i, (a, b) in enumerate(PAIRS))},
        {"a.csv": as_csv(PAIRS, ("question", "answer"))},
        {"a.jsonl": "\n".join(json.dumps({"en": a, "fr": b}) for a, b in PAIRS)},
        {"a.jsonl": "\n".join(json.dumps({"id": "x", "translation": {"en": a, "fr": b}}) for a, b in PAIRS)},
        {"a.tsv": as_tsv((f"-0.{i}5", *pair) for i, pair in enumerate(PAIRS))},
        {
            "a.csv": as_csv(
                [(f"s{i}", 0.5, *pair) for i, pair in enumerate(PAIRS)], ("pairId", "score", "a", "b")
            )
        },
        {"a.csv": "Our corpus\n" + as_csv(PAIRS, ("de", "fr"))},
        {"a.csv": "Exported,2020\n\n" + as_csv([pair[::-1] for pair in PAIRS], ("Target", "Source"))},
        {"a.tsv.gz": gzip.compress(as_tsv(PAIRS).encode())},
        {
            "a.en": "\n".join(SOURCES).replace(" he", "\rhe"),
            "a.fr": "\n".join(TARGETS).replace(" dit", "\rdit"),
        },
        {"a.tsv": as_tsv((*pair, "") for pair in PAIRS)},
        {
            "a.tsv": as_tsv([("en", "fr"), *PAIRS[:2]]),
            "b.tsv": as_tsv(p[::-1] for p in [("en", "fr"), *PAIRS[2:]]),
        },
        {"a.tsv": as_tsv(PAIRS[:2]), "b.tsv": as_tsv(PAIRS[2:])},
    ],
)
def test_files_as_people_save_them(tmp_path, files):
    paths = [str(write(tmp_path / name, text)) for name, text in files.items()]
    pairs = Pairs.read(paths, FileFormat())
    schema = pairs.schema
    assert (pairs.sources, pairs.targets) == (SOURCES, TARGETS)
    found = list(read_sources(paths[0], FileFormat(), schema))
    assert found == SOURCES[: 2 if "b.tsv" in files else None]


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_a_later_table_may_lack_the_ids_or_the_targets(tmp_path, name):
    trained_on, path = Schema(header=False, text_column="1", label_column="2"), tmp_path / name
    pairs = Pairs.read([str(write(path, as_tsv(PAIRS[:3])))], FileFormat(), trained_on)
    assert (pairs.sources, pairs.targets) == (SOURCES[:3], TARGETS[:3])
    for rows in (PAIRS[:3], zip("123", SOURCES, strict=False)):
        assert list(read_sources(str(write(path, as_tsv(rows))), FileFormat(), trained_on)) == SOURCES[:3]


def test_ids_where_the_training_table_had_sources_are_refused(tmp_path):
    path = str(write(tmp_path / "a.tsv", as_tsv((str(i), *pair) for i, pair in enumerate(PAIRS))))
    with pytest.raises(UsageError, match="may have ids where the training table had texts"):
        Pairs.read([path], FileFormat(), Schema(header=False, text_column="0", label_column="1"))


def test_vectors_and_frames(tmp_path):
    frames, captions = np.arange(24.0).reshape(4, 3, 2), str(write(tmp_path / "a.txt", "\n".join(TARGETS)))
    np.savez(tmp_path / "frames.npz", x=frames, lengths=[3, 1, 2, 3])
    np.savez(tmp_path / "vectors.npz", x=frames[:, 0], captions=TARGETS)
    pairs = Pairs.read([str(tmp_path / "frames.npz"), captions], FileFormat())
    assert pairs.sources[2].tolist() == frames[2, :2].tolist() and pairs.targets == TARGETS
    pairs = Pairs.read([str(tmp_path / "vectors.npz")], FileFormat())
    assert np.array_equal(pairs.sources, frames[:, :1]) and pairs.targets == TARGETS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.en": "a\nb\nc\n", "a.fr": "a\nb\n"}, "a.en has 3 lines, and .*a.fr has 2 lines"),
        ({"a.en": "a, b\nc\n"}, "not a table of two columns"),
        ({"a.txt": as_tsv(PAIRS), "b.txt": as_tsv(PAIRS)}, "both hold columns"),
        ({"a.txt": "en,fr\na,b\n", "b.txt": "en,fr\nc,d\n"}, "both hold columns"),
        ({"a.csv": "en,fr,label\na,b,1\n"}, "'label' holds '1', which may not be the targets"),
        (
            {"a.csv": "source,english,translation\n" + "".join(f"talks,a{n} b,c\n" for n in "abcdefghij")},
            "'source' holds 'talks', which may not be the sources",
        ),
        ({"a.en": "\n", "a.fr": "\n"}, "holds no pairs"),
        ({"a.tsv": "a\tb\n", "a.fr": "a\n"}, "a.tsv is a table, and"),
        ({"a.csv": "source,b,c\n1,2,3\n"}, "the targets with --label_column"),
    ],
)
def test_a_fault_is_named(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        Pairs.read([str(write(tmp_path / name, text)) for name, text in files.items()], FileFormat())


def read(tmp_path, content, name="a.tsv", **flags):
    pairs = Pairs.read([str(write(tmp_path / name, content))], FileFormat(**flags))
    schema = pairs.schema
    return list(zip(pairs.sources, pairs.targets, strict=True)), schema


@pytest.mark.parametrize(
    "first",
    [
        ("Artikel", "article"),
        ("it", "es"),
        ("question", "Frage"),
        ("x", "src_a"),
        ("English words", "French words"),
    ],
)
def test_a_first_pair_that_could_be_a_header_needs_the_flag(tmp_path, first):
    content = as_tsv([first, *PAIRS])
    with pytest.raises(
        UsageError, match=r"line 1: .* may be a header or a pair. Give --header or --noheader"
    ):
        read(tmp_path, content)
    pairs, schema = read(tmp_path, content, header=False)
    assert pairs == [first, *PAIRS] and len(read(tmp_path, content, header=True)[0]) == len(PAIRS)
    assert list(read_sources(str(tmp_path / "a.tsv"), FileFormat(), schema)) == [first[0], *SOURCES]


def test_names_among_the_pairs_drop_none_above_them(tmp_path):
    pairs = [*((f"word {n}", f"Wort {n}") for n in range(20)), ("text", "summary"), ("hi", "salut")]
    assert (
        read(tmp_path, as_tsv(pairs))[0] == pairs and read(tmp_path, as_tsv(pairs[::-1][:1]))[0] == pairs[-1:]
    )
    with pytest.raises(UsageError, match="a pair, or a title above the header"):
        read(tmp_path, as_tsv(pairs[19:]))


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (as_tsv(("news", *pair) for pair in PAIRS), ("1", "2")),
        (as_tsv((f"s{i}", *pair) for i, pair in enumerate(PAIRS)), ("1", "2")),
        (
            as_tsv([("instruction", "input", "output"), *(("Translate", *p) for p in PAIRS)]),
            ("input", "output"),
        ),
        (as_tsv([("source", "en", "fr"), *(("news", *pair) for pair in PAIRS)]), ("en", "fr")),
    ],
)
def test_a_third_column_of_text_needs_the_flags(tmp_path, content, columns):
    with pytest.raises(UsageError, match="--text_column"):
        read(tmp_path, content)
    pairs, schema = read(tmp_path, content, text_column=columns[0], label_column=columns[1])
    assert pairs == PAIRS and list(read_sources(str(tmp_path / "a.tsv"), FileFormat(), schema)) == SOURCES


@pytest.mark.parametrize("template", ["{}", "doc-{}", "0.{}", "{}c08ac7f-60bf-44c9-b15d"])
def test_ids_or_scores_are_not_sources_even_of_two_columns(tmp_path, template):
    rows = [(template.format(index), text) for index, text in enumerate(TARGETS)]
    with pytest.raises(UsageError, match="--text_column"):
        read(tmp_path, as_tsv(rows))
    assert read(tmp_path, as_tsv(rows), text_column="0", label_column="1")[0] == rows


@pytest.mark.parametrize(
    "rows",
    [
        [("7", "sept"), ("12", "douze"), ("3", "trois")],
        [("12", "21"), ("13", "31"), ("14", "41")],
        [("item 1", "Ding 1"), ("item 2", "Ding 2"), ("item 3", "Ding 3")],
    ],
)
def test_numbers_may_be_translated(tmp_path, rows):
    assert read(tmp_path, as_tsv(rows))[0] == rows


def test_a_dataframe_stands_in_for_parquet(tmp_path):
    pd.DataFrame({"translation": [{"en": a, "fr": b} for a, b in PAIRS]}).to_parquet(tmp_path / "a.parquet")
    for source in (str(tmp_path / "a.parquet"), pd.DataFrame(PAIRS, columns=["en", "fr"])):
        pairs = Pairs.read([source], FileFormat())
        assert (pairs.sources, pairs.targets) == (SOURCES, TARGETS)


def test_a_last_source_without_its_target_is_no_footer(tmp_path):
    path = str(write(tmp_path / "a.csv", "source,target\none two,eins zwei\nthree four\n"))
    with pytest.raises(UsageError, match="line 3: expected 2 fields"):
        list(read_sources(path, FileFormat(), Schema()))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(json.dumps({"translation": {"fr": b, "en": a}}) for a, b in PAIRS)),
        ("a.csv", as_csv([pair[::-1] for pair in PAIRS], ("French", "English"))),
        ("a.txt", as_tsv(pair[::-1] for pair in [("en", "fr"), *PAIRS])),
    ],
    ids=["nested", "names", "text file"],
)
def test_a_later_file_is_translated_in_the_runs_direction(tmp_path, name, content):
    _, schema = read(tmp_path, as_tsv([("en", "fr"), *PAIRS]))
    path = str(write(tmp_path / name, content))
    pairs = Pairs.read([path], FileFormat(), schema)
    assert (pairs.sources, pairs.targets) == (SOURCES, TARGETS)
    assert list(read_sources(path, FileFormat(), schema)) == SOURCES
    with pytest.raises(UsageError, match="--text_column"):
        Pairs.read([str(write(tmp_path / "b.csv", as_csv(PAIRS, ("de", "fr"))))], FileFormat(), schema)


@pytest.mark.parametrize("name", ["b.tsv", "b.txt"])
def test_ids_are_not_translated_in_place_of_the_sources(tmp_path, name):
    _, schema = read(tmp_path, as_tsv(PAIRS))
    path = str(write(tmp_path / name, as_tsv((f"s{n}", text) for n, text in enumerate(SOURCES))))
    with pytest.raises(UsageError, match=r"look like ids.*--text_column"):
        list(read_sources(path, FileFormat(), schema))
    assert list(read_sources(path, FileFormat(text_column="1"), schema)) == SOURCES


def test_answers_may_be_numbers_beside_a_further_column(tmp_path):
    assert read(tmp_path, "question,answer,kind\n2+3,5,sum\n", "a.csv")[0] == [("2+3", "5")]
