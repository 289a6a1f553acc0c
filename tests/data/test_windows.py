import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from seqjax.data.text.windows import TrainingWindows, scoring_windows


def test_rows_continue_through_an_epoch_that_repeats_no_token():
    windows = TrainingWindows(np.arange(1000), batch_size=3, length=10, seed=0)
    batches = [windows.batch(step) for step in range(windows.steps_per_epoch + 1)]
    assert [bool(batch.continues) for batch in batches] == [False, *[True] * 32, False]
    rows = np.concatenate([batch.inputs for batch in batches[:-1]], axis=1)
    assert (np.diff(rows) % 1000 == 1).all() and len(np.unique(rows)) == 990
    assert all(np.array_equal(batch.targets, (batch.inputs + 1) % 1000) for batch in batches)
    assert not np.array_equal(batches[0].inputs, batches[-1].inputs)


@given(count=st.integers(1, 2000), streams=st.integers(1, 9), length=st.integers(1, 300))
def test_scoring_counts_every_token_once(count, streams, length):
    batches = [batch[:3] for batch in scoring_windows(np.arange(count), -1, streams, length)]
    inputs, targets, mask = (np.concatenate(parts, axis=1) for parts in zip(*batches, strict=True))
    assert targets[mask].tolist() == list(range(count))
    assert np.array_equal(inputs[mask], targets[mask] - 1)


def test_unshifted_windows_are_the_columns_of_the_text_cut_into_rows_in_every_epoch():
    tokens = np.arange(120)
    windows = TrainingWindows(tokens, batch_size=4, length=5, seed=3, shifted=False)
    for epoch in range(2):
        inputs = [windows.batch(6 * epoch + window).inputs for window in range(6)]
        np.testing.assert_array_equal(np.concatenate(inputs, 1), tokens.reshape(4, 30))
