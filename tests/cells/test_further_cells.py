import pytest

import seqjax
from tests import reference
from tests.arrays import assert_close, problem

CELLS = [seqjax.LayerNormLSTM(5), seqjax.MinGRU(5), seqjax.MogrifierLSTM(5, rounds=3, rank=2)]


@pytest.mark.parametrize("cell", [*CELLS, seqjax.MogrifierLSTM(5, rounds=2)], ids=str)
def test_sequences_match_the_equations(cell):
    p = problem(cell)
    expected = reference.unroll(cell, *p.inputs, p.mask, p.resets)[:2]
    assert_close(seqjax.unroll(cell, *p.inputs, mask=p.mask, resets=p.resets), expected)


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_they_keep_the_protocol(cell):
    seqjax.testing.check_cell(cell)
