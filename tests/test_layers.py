import jax
import numpy as np
import pytest

import seqjax
from seqjax import GRU, LSTM, Bidirectional, Elman, Stack, unroll
from seqjax.layers import dropout
from tests import reference
from tests.arrays import assert_close, problem


def test_a_stack_takes_single_steps():
    stack = Stack([LSTM(4), Stack([GRU(3), Elman(2)])])
    p = problem(stack, steps=1)
    carry, ys, _ = reference.unroll(stack, *p.inputs)
    assert_close(stack(p.params, p.carry, p.xs[:, 0]), (carry, ys[:, 0]))


@pytest.mark.slow
def test_residual_layers_add_their_input_from_before_dropout():
    stack = Stack([LSTM(4), GRU(4), Elman(4)], dropout=0.5, residual=True)
    p = problem(stack, features=4)
    assert_close(unroll(stack, *p.inputs, mask=p.mask), reference.unroll(stack, *p.inputs, p.mask)[:2])
    first = reference.unroll(stack.layers[0], p.params[0], p.xs, p.carry[0])[1]
    # With no weights and no state the upper layers emit zeros.
    params, carry = ((tree[0], *jax.tree.map(np.zeros_like, tree[1:])) for tree in (p.params, p.carry))
    assert_close(unroll(stack, params, p.xs, carry, key=jax.random.key(0))[1], first)
    assert_close(stack(params, carry, p.xs[:, 0], key=jax.random.key(0))[1], first[:, 0])


def test_a_stack_with_two_directions_cannot_take_single_steps():
    stack = Stack([Bidirectional(GRU(3))])
    p = problem(stack)
    with pytest.raises(TypeError, match="needs the whole sequence"):
        stack(p.params, p.carry, p.xs[:, 0])


def test_sizes_follow_through_nested_layers():
    layer = Stack([Bidirectional(GRU(3), Elman(2)), Bidirectional(LSTM(4))])
    params = layer.init(jax.random.key(0), 7)
    assert layer.output_size == 8
    assert params[1].backward.w_input.shape == (5, 16)
    assert not np.array_equal(params[1].forward.w_input, params[1].backward.w_input)
    assert layer == Stack([Bidirectional(GRU(3), Elman(2)), Bidirectional(LSTM(4), LSTM(4))])


@pytest.mark.slow
def test_dropout_draws_are_those_that_stored_runs_were_trained_with():
    stack, key = Stack([GRU(4), Bidirectional(Stack([GRU(3), GRU(2)], dropout=0.5))]), jax.random.key(1)
    p = problem(stack, steps=2)
    xs = reference.unroll(GRU(4), p.params[0], p.xs, p.carry[0])[1]

    def split(key, index):
        return jax.random.split(jax.random.fold_in(key, index))

    expected = []
    for way, (params, carry) in enumerate(zip(p.params[1], p.carry[1], strict=True)):
        keys = [split(jax.random.split(split(jax.random.fold_in(key, t), 1)[1])[way], 1)[0] for t in (0, 1)]
        kept = np.stack([jax.random.bernoulli(each, 0.5, (4, 3)) for each in keys], 1)
        hidden = reference.unroll(GRU(3), params[0], xs, carry[0], reverse=way)[1]
        expected.append(reference.unroll(GRU(2), params[1], 2 * kept * hidden, carry[1], reverse=way)[1])
    assert_close(unroll(stack, *p.inputs, key=key)[1], np.concatenate(expected, -1))


def test_dropout_keeps_the_mean():
    dropped = np.asarray(dropout(jax.random.key(0), np.ones(100_000, np.float32), 0.2))
    assert set(dropped) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stack([]), "layers is empty"),
        (lambda: Stack([GRU(2)], dropout=1), "dropout is 1"),
        (lambda: Stack([GRU(2), GRU(3)], residual=True), r"output sizes are \[2, 3\]"),
        (lambda: Stack([GRU]), r"layers\[0\] is <class"),
        (lambda: Bidirectional(GRU(2), 3), "backward is 3"),
    ],
)
def test_wrong_layers_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("kind", "first", "option"),
    [
        (seqjax.GRU, 3, "reset_after"),
        (seqjax.CausalConv, 3, "use_bias"),
        (seqjax.GatedDeltaNet, 3, "negative_eigenvalues"),
        (seqjax.Stack, [seqjax.GRU(3)], "residual"),
        (seqjax.Block, seqjax.GRU(3), "final_norm"),
        (seqjax.Block, seqjax.GRU(3), "expansion"),
    ],
)
def test_an_option_that_is_given_as_text_is_refused(kind, first, option):
    with pytest.raises(ValueError, match=f"{option} is 'false'; expected"):
        kind(first, **{option: "false"})
