import pytest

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
