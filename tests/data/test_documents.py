"""Where documents start, against the strings that a text was joined from."""

import dataclasses
import itertools

import numpy as np
import pytest

from seqjax.data.text.corpus import Text, read_text
from seqjax.data.text.documents import Documents, tokenize_documents
from seqjax.data.text.tokenizer import Tokenizer
from tests.texts import content, sentences, write

BODIES = [sentences(1 + seed % 3, seed) for seed in range(9)]
CASES = {
    "lines": (Documents("lines"), [*sentences(9).splitlines(keepends=True), "\n", "the owl\n"]),
    "paragraphs": (Documents("paragraphs"), ["\n", *(f"{each}\n" for each in BODIES), " \t\n", "owl\n \n"]),
    "own line": (Documents(None, "<|endoftext|>"), [f"{each}<|endoftext|>\n" for each in BODIES]),
    "within a line": (Documents(None, "§字"), [f" {each.rstrip()} §字" for each in BODIES]),
    "across lines": (Documents(None, "\n- -\n"), [f"{each}-\n{each}- -\n" for each in BODIES]),
}


def parts(text):
    edges = sorted({0, *text.starts.tolist(), text.characters})
    return [content(text)[start:stop] for start, stop in itertools.pairwise(edges)]


@pytest.mark.parametrize("size", [1, 7, 10**6])
@pytest.mark.parametrize("case", CASES)
def test_documents_are_found_in_pieces_of_any_size(case, size):
    documents, expected = CASES[case][0], CASES[case][1] * 9
    whole = "".join(expected)
    pieces = [whole[start : start + size] for start in range(0, len(whole), size)]
    assert parts(documents.marked(Text(case, lambda: pieces, len(whole), f"{case} {size}"))) == expected


@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
@pytest.mark.parametrize("case", CASES)
def test_a_text_a_prompt_and_tokens_as_they_come_have_the_same_documents(case, kind, monkeypatch):
    monkeypatch.setattr("seqjax.data.text.vocabulary._MIN_PIECE_LENGTH", 20)
    monkeypatch.setattr("seqjax.data.text.vocabulary._MAX_PIECE_LENGTH", 50)
    documents, expected = CASES[case]
    text = Text.of(case, "".join(expected) + " fog")
    tokenizer = Tokenizer.train(kind, Text.of("", sentences(50) + "\n<|endoftext|> §字 -\t\n"), 300)
    documents, alone = (
        documents.as_in(text),
        [tokenizer.encode(each).tolist() for each in [*expected, " fog"]],
    )
    tokenized = tokenize_documents(tokenizer, documents.marked(text))
    assert np.array_equal(tokenized.tokens, tokenizer.tokenize(text).tokens)
    assert [each.tolist() for each in tokenized.documents()] == alone
    assert [each.tolist() for each in documents.encode(tokenizer, content(text))] == alone
    (is_end, following), state, ends = documents.automaton(tokenizer), 0, []
    for token in tokenized.tokens:
        ends.append(is_end[state, token])
        state = following[state, token]
    assert ends == [*tokenized.starts[1:], False]


@pytest.mark.parametrize(
    ("kind", "expected"), [("word", ["a b|c", "d"]), ("char", ["a b<unk>", "c d"]), ("bpe", ["a b|.", "d"])]
)
def test_a_separator_counts_in_an_unknown_or_a_longer_token(kind, expected):
    text = Text.of("", "a b|.d" if kind == "bpe" else "a b|c d")
    tokenizer = Tokenizer.train(
        kind, Text.of("", "abcd " if kind == "char" else content(text) + " |." * 3), 300
    )
    found = tokenize_documents(tokenizer, Documents(None, "|").marked(text)).documents()
    assert [tokenizer.decode(each.tolist()) for each in found] == expected


def test_every_file_starts_a_document_after_the_line_break_that_the_last_one_lacks(tmp_path):
    for name, text in enumerate(["a\nb", "", "\ufeffc\r\n", "d"]):
        write(tmp_path / str(name), text)
    text = read_text([tmp_path])
    assert parts(Documents("files").marked(text)) == ["a\nb\n", "c\n", "d"]
    assert parts(Documents("paragraphs").marked(text)) == ["a\nb\n", "c\n", "d"]
    assert parts(Documents("lines").marked(text)) == ["a\n", "b\n", "c\n", "d"]


def test_what_is_left_of_two_documents_stays_apart():
    text = dataclasses.replace(Text.of("", "aaabbbcccdddeee"), starts=np.arange(0, 15, 3))
    assert parts(text.without([[0, 1], [4, 10], [12, 13]])) == ["aa", "b", "dd", "ee"]
    assert parts(text.without([[3, 6]]).part("", 1, 7)) == ["aa", "ccc", "d"]
