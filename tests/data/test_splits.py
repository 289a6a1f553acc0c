import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqjax.data.splits import SplitKeys, held_out_tenth, row_keys


def held_out(rows, earlier=None):
    texts, labels = zip(*rows, strict=True)
    return held_out_tenth(row_keys(texts), [(label,) for label in labels], earlier or SplitKeys())


def test_a_row_is_held_out_by_its_own_hash():
    rows = [(f"row{index}", index % 3) for index in range(3000)]
    digests = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text, _ in rows]
    expected = [int.from_bytes(digest, "little") / 2**64 < 0.1 for digest in digests]
    assert held_out(rows).tolist() == expected and 250 < sum(expected) < 350
    assert held_out(rows[:1000][::-1]).tolist() == expected[:1000][::-1]


@pytest.mark.parametrize(
    "copy",
    ["DON'T GO, CAFÉ", " don't\tgo ,\n café ", "don\u2019t go, cafe\u0301", "\uff44on't\u00a0go,\u200b cafe"],
)
def test_what_a_tokeniser_may_ignore_leaves_the_key(copy):
    first, same, other = row_keys(["don't go, café", copy, "don't go, cafés"])
    assert first == same != other


def test_numbers_are_compared_as_a_model_reads_them():
    row = np.array([[0.0, 0.1], [2, 3]])
    first, *same, other = row_keys(
        [row, row.astype("f"), np.asfortranarray(row), row * [[-1, 1], [1, 1]], row.T]
    )
    assert set(same) == {first} != {other}


@given(st.lists(st.tuples(st.integers(0, 40).map(str), st.integers(0, 5)), min_size=1, max_size=30))
def test_copies_stay_together_and_every_class_trains(rows):
    held = held_out(rows)
    valid, train = ([row for row, side in zip(rows, held, strict=True) if side == s] for s in (True, False))
    labels = {label for _, label in rows}
    assert not {text for text, _ in valid} & {text for text, _ in train}
    assert {label for _, label in train} == labels
    can_spare = any({label for other, label in rows if other != text} == labels for text, _ in rows)
    assert bool(valid) == can_spare


@given(st.integers(4, 30), st.integers(0, 30), st.integers(0, 1000))
def test_a_row_keeps_its_side_even_where_an_exception_chose_it(first, more, start):
    rows = [(str(start + index), index % 2) for index in range(first + more)]
    keys, before = row_keys(text for text, _ in rows[:first]), held_out(rows[:first])
    after = held_out(rows[::-1], SplitKeys(keys[~before], keys[before]))[::-1]
    assert after[:first].tolist() == before.tolist()
