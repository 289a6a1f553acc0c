import itertools

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from seqjax.data.text.row_tokenizer import RowTokenizer, suitable_kind


def pieces(kind, text, max_length=20, lowercase=True):
    options = {"max_size": 99, "max_length": max_length, "lowercase": lowercase, "kmer_size": 3}
    tokenizer = RowTokenizer.train(kind, [text, "<unk> <unk>"], **options)
    ids, cut = tokenizer.encode([text, ""])
    assert ids.lengths.tolist() == [len(ids.values), 0] and tokenizer.tokens()[0] == "<unk>"
    return [tokenizer.tokens()[index] for index in ids.values], cut.sum()


@pytest.mark.parametrize(
    ("kind", "text", "tokens"),
    [
        ("word", "Don\u2019t\u00a0STOP,\ncafé!🙂", ["don't", "stop", ",", "café", "!", "🙂"]),
        ("word", "好吃 नमस्ते", ["好", "吃", "नमस्ते"]),
        ("char", "Ab é", ["a", "b", " ", "é"]),
        ("kmer", "ACG\nTA", ["acg", "cgt", "gta"]),
        ("bpe", "low low lot", ["low", "low", "lo", "t"]),
    ],
)
def test_tokens(kind, text, tokens):
    assert pieces(kind, text) == (tokens, 0)


def test_case_can_be_kept():
    assert pieces("word", "US us", lowercase=False)[0] == ["US", "us"]


@pytest.mark.parametrize(("kind", "text"), [("word", "a b c d"), ("char", "abcd"), ("kmer", "abcdef")])
def test_only_a_longer_text_is_cut(kind, text):
    whole, cut = pieces(kind, text, max_length=4)
    assert (len(whole), cut) == (4, 0) and pieces(kind, text, max_length=3) == (whole[:3], 1)


def test_unbroken_strings_are_read_as_characters():
    assert suitable_kind(["ACGT", "", "Smith"]) == "char"
    assert suitable_kind(["a b", "", "ok"]) == "word"


TEXTS = st.lists(
    st.lists(st.sampled_from([*"aB ,'\n\x1c\u0301\ufb01\u00a0好Σ", "<unk>"])).map("".join), min_size=1
)


@given(TEXTS, st.sampled_from(["word", "char", "kmer", "bpe"]))
@pytest.mark.slow
def test_the_library_gives_the_same_vocabulary_and_tokens_for_whole_texts(texts, kind):
    tokenizer = RowTokenizer.train(kind, texts, max_size=9, max_length=999, lowercase=True, kmer_size=2)
    if kind == "kmer":
        texts, whole = [" ".join(map("".join, itertools.pairwise("".join(t.split())))) for t in texts], texts
    ids, _ = tokenizer.encode(whole if kind == "kmer" else texts)
    assert [ids[row].tolist() for row in range(len(texts))] == [
        tokenizer.backend.encode(t).ids for t in texts
    ]
    if kind != "bpe":
        library = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        trainer = tokenizers.trainers.WordLevelTrainer(
            vocab_size=9, special_tokens=["<unk>"], show_progress=False
        )
        library.train_from_iterator([text.replace("<unk>", " ") for text in texts], trainer)
        assert library.to_str() == tokenizer.backend.to_str()
