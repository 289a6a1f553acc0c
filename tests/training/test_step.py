"""Accumulation, averaging, and what validation does to training."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from seqjax.training.config import MAX_STEPS, TrainingConfig
from seqjax.training.schedule_state import ScheduleState, schedule_state
from seqjax.training.step import initial_state, make_accumulator, make_train_step
from tests.arrays import assert_close

ROWS = np.random.default_rng(0).standard_normal((6, 12, 3), "f")


def loss(params, buffers, carry, rows, key):
    value = jnp.mean((rows @ params - 1) ** 2)
    return value, ({"loss": value}, buffers, carry + 1)


def trajectory(schedule=None, **settings):
    """The state after each step. Each step sees the same rows, however many batches they come in."""
    config = TrainingConfig(**settings).with_defaults(steps=6, learning_rate=0.1)
    state = initial_state(lambda key: (jnp.ones(3), None, jnp.zeros(())), config)
    state, states = state.starting_from(state.params, None), []
    step, accumulate = make_train_step(loss, config), make_accumulator(loss, config)
    for count, rows in enumerate(ROWS):
        *earlier, last = np.split(rows, config.accumulation_steps)
        sums = None
        for batch in earlier:
            state, sums = accumulate(state, batch, 0, sums)
        state = step(state, last, count, schedule, sums)
        states.append(
            [
                np.array(part)
                for part in (state.params, state.optimized_params, state.train_metrics.loss, state.carry)
            ]
        )
    return [np.stack(parts) for parts in zip(*states, strict=True)]


def test_accumulated_batches_are_one_large_batch():
    whole, accumulated = trajectory(), trajectory(accumulation_steps=3)
    assert_close(accumulated[:3], whole[:3])
    assert accumulated[3].tolist() == [3, 6, 9, 12, 15, 18]


def test_the_average_is_the_mean_of_the_later_weights_and_does_not_move_them():
    plain, (averages, iterates, *_) = trajectory()[0], trajectory(averaging="tail", average_start=2)
    assert_close(iterates, plain)
    assert_close(averages, np.stack([*plain[:2], *(plain[2:end].mean(0) for end in range(3, 7))]))


def test_the_moving_average_is_optaxs():
    plain, (averages, iterates, *_) = trajectory()[0], trajectory(averaging="ema", ema_decay=0.7)
    oracle, expected = optax.ema(0.7, debias=True), []
    state = oracle.init(plain[0])
    for weights in plain:
        average, state = oracle.update(weights, state)
        expected.append(average)
    assert_close([averages, iterates], [np.stack(expected), plain])


def test_a_cut_scales_the_step():
    cut = trajectory(ScheduleState(np.float32(0.25), np.int32(MAX_STEPS)))[0]
    assert_close(cut[0] - 1, (trajectory()[0][0] - 1) / 4)


@pytest.mark.slow
@pytest.mark.parametrize("patience", [1, 3])
def test_plateau_cuts_are_pytorchs(torch, patience):
    history = (np.random.default_rng(1).random(40) - np.arange(40) / 50).round(1).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    oracle = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, "min", 0.5, patience - 1, threshold=0, eps=0
    )
    config = TrainingConfig(schedule="plateau", plateau_patience=patience)
    for count, selection_metric in enumerate(history, 1):
        oracle.step(selection_metric)
        assert schedule_state(config, history[:count]).lr_scale == optimizer.param_groups[0]["lr"]
    assert schedule_state(config, history).lr_scale < 0.1


def test_averaging_starts_when_validation_is_worse_than_it_was_a_while_ago():
    config = TrainingConfig(averaging="nonmonotone", average_patience=2, eval_every=10)
    history = [9, 5, 8, 7, 4, 4.5, 4.7, 4.2, 1, 9]  # 8 and 7 are too soon after 5, and 4.2 is worse than 4.
    starts = [schedule_state(config, history[:count]).average_start for count in range(11)]
    assert starts == [MAX_STEPS] * 8 + [80] * 3
