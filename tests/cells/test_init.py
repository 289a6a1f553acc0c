import re

import jax
import numpy as np
import pytest

from seqjax import GRU, LSTM, Elman
from tests.arrays import assert_close, assert_equal


@pytest.mark.parametrize(("cell", "gates"), [(Elman(8), 1), (GRU(8), 3), (LSTM(8), 4)])
def test_each_gate_starts_orthogonal(cell, gates):
    params = cell.init(jax.random.key(0), input_size=3)
    assert params.w_input.shape == (3, 8 * gates)
    blocks = np.split(np.asarray(params.w_hidden), gates, axis=1)
    assert len({block.tobytes() for block in blocks}) == gates
    for block in blocks:
        assert_close(block.T @ block, np.eye(8))


def test_the_forget_bias_goes_to_the_forget_gate():
    assert_equal(LSTM(2, forget_bias=3).init(jax.random.key(0), 5).bias, np.array([0, 0, 3, 3, 0, 0, 0, 0]))


def test_equal_cells_hash_alike():
    assert len({LSTM(4, dtype="bfloat16"), LSTM(4, dtype=jax.numpy.bfloat16), LSTM(4), GRU(4)}) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LSTM(0), "hidden_size is 0"),
        (lambda: GRU(2.5), "hidden_size is 2.5"),
        (lambda: Elman(2, activation="gelu"), "expected one of tanh, relu"),
        (lambda: GRU(2, dtype=np.int32), "expected a floating-point type"),
        (lambda: GRU(2).init(jax.random.key(0), 0), "input_size is 0"),
    ],
)
def test_wrong_hyperparameters_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_an_ensemble_starts_as_its_members_do_with_no_batched_qr_to_deadlock():
    cell, keys = LSTM(8), jax.random.split(jax.random.key(0), 3)
    init = jax.jit(jax.vmap(lambda key: cell.init(key, 5).w_hidden))
    assert_close(init(keys), np.stack([cell.init(key, 5).w_hidden for key in keys]))
    program = init.trace(keys).lower(lowering_platforms=("cpu",)).as_text()
    assert set(re.findall(r"geqrf.*: \(tensor<(\w+)>\)", program)) == {"8x8xf32"}
