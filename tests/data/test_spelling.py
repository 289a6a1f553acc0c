import collections
import itertools
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqjax.data.text.corpus import Text
from seqjax.data.text.spelling import WordSpelling
from seqjax.data.text.tokenizer import Tokenizer

BLANKS = [chr(code) for code in range(0x110000) if chr(code).isspace() and chr(code) != "\n"]
PARTS = ["ab", "c", "é", "<unk>", "<eos>", " ", " ", " ", "\n", "\t", "\u3000", "\u3001"]


def trained(kind, text, size=99):
    return Tokenizer.train(kind, Text.of("", text), size)


def choices(things, usual):
    counts = collections.Counter(things)
    orders = math.factorial(len(things)) // math.prod(map(math.factorial, counts.values()))
    return math.log(orders * (len(things) + 1) ** len(counts.keys() - {usual}))


def by_the_book(text, vocabulary):
    """The code of docs/language-models.md, a word at a time."""
    parts = re.split(r"(\S+|\n)", text.removeprefix(" "))
    gaps, words = parts[::2], parts[1::2]
    symbols = collections.Counter([*range(256), "end"])
    for word in set(vocabulary) - {"<unk>", "<eos>"}:
        symbols.update([*word.encode(), "end"])
    unknown = [word for word in words if word.replace("\n", "<eos>") not in vocabulary]
    nats = sum(
        math.log(symbols.total() / symbols[symbol]) for word in unknown for symbol in [*word.encode(), "end"]
    )
    nats += choices(["spelled"] * len(unknown) + ["<unk>"] * words.count("<unk>"), "<unk>")
    if "<eos>" in vocabulary:
        nats += choices([word for word in words if word in ("\n", "<eos>")], "\n")
    places = collections.defaultdict(list)
    for gap, place in zip(gaps, itertools.pairwise(w != "\n" for w in ["\n", *words, "\n"]), strict=True):
        places[place].append(gap if gap in ("", " ") else "other")
        nats += 0 if gap in ("", " ") else (len(gap) + 1) * math.log(len(BLANKS) + 1)
    return len(unknown), nats + sum(choices(kinds, " " * all(place)) for place, kinds in places.items())


@pytest.fixture(scope="module", params=["ab c ab\n", "ab c"])
def words(request):
    return trained("word", request.param)


@given(st.lists(st.sampled_from(PARTS), max_size=30).map("".join))
def test_words_cost_what_the_docs_say(words, text):
    spelling = words.spelling(text)
    assert (spelling.unknown_tokens, spelling.nats()) == pytest.approx(by_the_book(text, words.tokens()))


@given(st.lists(st.sampled_from(PARTS), max_size=30).map("".join))
def test_the_pieces_of_a_text_do_not_matter(words, text):
    spelling = WordSpelling(words.tokens())
    for piece in re.findall(r"\S+|\s", text):
        spelling.add(piece, words.encode(piece) == words.unknown_id)
    assert spelling.nats() == pytest.approx(words.spelling(text).nats())


def test_unknown_words_share_one_unit_of_probability(words):
    spellings = ("".join(each) for size in range(1, 6) for each in itertools.product("abc", repeat=size))
    assert (
        0 < sum(math.exp(-words.spelling(word).nats()) for word in spellings if word not in ("ab", "c")) < 1
    )


def test_known_words_and_a_literal_unk_cost_nothing_more():
    tokenized = trained("word", "a b\n").tokenize(Text.of("", "a <unk> b\n\n<unk> a\n"))
    assert (tokenized.unknown_tokens, tokenized.spelling) == (0, pytest.approx(0))
    assert np.count_nonzero(tokenized.tokens == 0) == 2


def test_an_unknown_character_costs_its_bytes_and_a_subword_nothing():
    text = Text.of("", "abzé字😀a")
    characters, subwords = trained("char", "ab").tokenize(text), trained("bpe", "ab", 256).tokenize(text)
    assert (characters.unknown_tokens, characters.spelling / math.log(2)) == (4, pytest.approx(80))
    assert (subwords.unknown_tokens, subwords.spelling) == (0, 0)
