import functools

import jax
import numpy as np
import pytest

import seqjax
from tests import reference
from tests.arrays import assert_an_unread_carry_does_not_matter, assert_close, problem

CELL = seqjax.MinGRU(5)
unroll = functools.partial(seqjax.unroll, implementation="associative")


@pytest.mark.parametrize("steps", [0, 1, 7])
@pytest.mark.parametrize("reverse", [False, True])
def test_masks_resets_and_carries_match_the_equations(steps, reverse):
    p = problem(CELL, steps=steps)
    final, ys, carries = reference.unroll(CELL, *p.inputs, p.mask, p.resets, reverse)
    options = {"mask": p.mask, "resets": p.resets, "reverse": reverse}
    assert_close(unroll(CELL, *p.inputs, **options), (final, ys))
    assert_close(unroll(CELL, *p.inputs, **options, return_carries=True)[0], carries)


@pytest.mark.parametrize("reverse", [False, True])
def test_not_even_nan_crosses_a_reset_in_values_or_gradients(reverse):
    p, times = problem(CELL, steps=9), np.arange(9)
    resets, middle = np.broadcast_to(times % 3 == 0, (4, 9)), times // 3 == 1

    @jax.jit
    def run(xs):
        ys, pull = jax.vjp(lambda xs: unroll(CELL, p.params, xs, resets=resets, reverse=reverse)[1], xs)
        return ys[:, middle], pull(ys)[0][:, middle]

    assert_close(run(np.where(middle[:, None], p.xs, np.float32(np.nan))), run(p.xs))


@pytest.mark.parametrize("implementation", ["associative", "scan"])
def test_the_carry_of_an_empty_row_reaches_no_gradient(implementation):
    assert_an_unread_carry_does_not_matter(functools.partial(unroll, implementation=implementation), CELL)


@pytest.mark.slow
def test_a_hundred_thousand_steps_are_stable_and_have_no_loop():
    p = problem(CELL, batch=1, steps=100_000)
    # From gates that forget at once to ones that hold on for tens of thousands of steps.
    p.params.bias[:5] = [30, 2, -2, -6, -10]
    function = jax.jit(functools.partial(unroll, CELL))
    assert "while" not in function.lower(*p.inputs).as_text()
    sums = p.xs[0].astype(np.float64) @ p.params.w_input + p.params.bias
    h, expected = p.carry[0], []
    for z, g in zip(reference.sigmoid(sums[:, :5]), sums[:, 5:], strict=True):
        expected.append(h := (1 - z) * h + z * g)
    assert_close(function(*p.inputs)[1][0], np.array(expected))


def test_a_cell_without_a_linear_form_is_refused():
    with pytest.raises(ValueError, match="GRU has no method linear_form"):
        unroll(seqjax.GRU(5), *problem(seqjax.GRU(5)).inputs)
