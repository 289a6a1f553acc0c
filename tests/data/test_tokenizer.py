import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from seqjax.data.text import vocabulary
from seqjax.data.text.corpus import Text
from seqjax.data.text.tokenizer import Tokenizer
from tests.texts import sentences, write


def trained(kind, text, max_size):
    return Tokenizer.train(kind, Text.of("text", text), max_size)


def test_characters_by_frequency_with_a_cap():
    tokenizer = trained("char", "abbcccdddd", max_size=3)
    assert tokenizer.encode("dcba😀").tolist() == [1, 2, 0, 0, 0]


def test_words_by_frequency_with_a_token_for_line_ends():
    tokenizer = trained("word", "b a b <unk>\nb  a c\n b", max_size=4)
    assert tokenizer.encode("b\ta c <unk>\n").tolist() == [1, 3, 0, 0, 2]
    assert tokenizer.continuation("Say", [1, 2, 2, 3, 1]) == "Say b\n\na b"


@pytest.fixture(scope="module")
def subwords():
    return trained("bpe", sentences(200), max_size=280)


@pytest.mark.slow
@given(st.text())
def test_subwords_spell_any_text(subwords, text):
    assert subwords.continuation("", subwords.encode(text).tolist()) == text


@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_the_saved_file_encodes_as_we_do(kind, tmp_path):
    tokenizer = trained(kind, sentences(200), max_size=280)
    path = write(tmp_path / "tokenizer.json", tokenizer.to_json())
    text = (
        sentences(8000, seed=1) + "unseen  <unk> 字\x1cthe\x85the\u2003\n\n"
    )  # Long enough to be encoded in pieces.
    expected = tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
    assert tokenizer.encode(text).tolist() == Tokenizer.load(kind, path).encode(text).tolist() == expected
    assert tokenizer.tokenize(Text.of("text", text)).tokens.tolist() == expected
    assert tokenizer.vocab_size <= 280


def test_cuts_depend_on_the_text_alone(monkeypatch):
    monkeypatch.setattr(vocabulary, "_MIN_PIECE_LENGTH", 8)
    monkeypatch.setattr(vocabulary, "_MAX_PIECE_LENGTH", 32)
    text = sentences(9) + "x" * 100 + sentences(3)
    whole = list(vocabulary.cut_between_words([text]))
    assert "".join(whole) == text and max(map(len, whole)) == 32
    assert all(piece[0].isspace() or piece[0] == "x" for piece in whole[1:])
    for size in (1, 7, 50):
        assert (
            list(vocabulary.cut_between_words(text[i : i + size] for i in range(0, len(text), size))) == whole
        )


def test_frequent_words_outlast_a_flood_of_rare_ones(monkeypatch):
    monkeypatch.setattr(vocabulary, "_MAX_COUNTED_WORDS", 1000)
    text = " ".join(f"rare{i} {'aab'[i % 3]}" for i in range(30_000))
    assert trained("word", text, 3).tokens() == ["<unk>", "a", "b"]


def test_ids_past_a_byte_and_past_two_survive_the_cache():
    for size in (256, 257, 65_537):
        text = Text.of("text", " ".join(f"{i:05}" for i in range(1, size)) + " new")
        tokenized = Tokenizer.train("word", text, size).tokenize(text)
        assert tokenized.tokens.tolist() == [*range(1, size), 0] and tokenized.unknown_tokens == 1
