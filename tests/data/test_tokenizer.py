import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from seqjax.data.tokenizer import Tokenizer
from tests.texts import sentences, write


def test_characters_by_frequency_with_a_cap():
    tokenizer = Tokenizer.train("char", "abbcccdddd", max_size=3)
    assert tokenizer.encode("dcba😀").tolist() == [1, 2, 0, 0, 0]


def test_words_by_frequency_with_a_token_for_line_ends():
    tokenizer = Tokenizer.train("word", "b a b <unk>\nb  a c\n b", max_size=4)
    assert tokenizer.encode("b\ta c <unk>\n").tolist() == [1, 3, 0, 0, 2]
    assert tokenizer.continuation("Say", [1, 2, 2, 3, 1]) == "Say b\n\na b"


@pytest.fixture(scope="module")
def subwords():
    return Tokenizer.train("bpe", sentences(200), max_size=280)


@given(st.text())
def test_subwords_spell_any_text(subwords, text):
    assert subwords.continuation("", subwords.encode(text).tolist()) == text


@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_the_saved_file_encodes_as_we_do(kind, tmp_path):
    tokenizer = Tokenizer.train(kind, sentences(200), max_size=280)
    path = write(tmp_path / "tokenizer.json", tokenizer.to_json())
    text = sentences(8000, seed=1) + "unseen  <unk> 字\n\n"  # Long enough to be encoded in pieces.
    expected = tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
    assert tokenizer.encode(text).tolist() == Tokenizer.load(kind, path).encode(text).tolist() == expected
    assert tokenizer.vocab_size <= 280
