import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from seqjax.data.batching import MAX_BUCKETS, Ragged, TrainingBuckets, scoring_batches
from seqjax.data.standardiser import Standardiser
from seqjax.data.text.tfidf import TfidfNgrams
from seqjax.training.migration.rows import _stratified_tenth

LENGTHS = np.sort(np.random.default_rng(0).lognormal(3, 0.6, 5000).astype(int))


def epoch(buckets, number=0):
    return [buckets.batch(number * buckets.steps_per_epoch + i) for i in range(buckets.steps_per_epoch)]


def test_an_epoch_shows_every_row_whole_in_few_shapes_with_little_padding():
    batches = epoch(TrainingBuckets(LENGTHS, 32, seed=0))
    assert set(np.concatenate([rows for rows, _ in batches])) == set(range(5000))
    assert all(len(rows) == 32 and LENGTHS[rows].max() <= width for rows, width in batches)
    assert len({width for _, width in batches}) <= MAX_BUCKETS
    assert sum(32 * width for _, width in batches) < 1.6 * LENGTHS.sum() < 0.3 * 5000 * LENGTHS.max()


def test_one_very_long_row_neither_widens_the_others_nor_is_repeated():
    batches = epoch(TrainingBuckets(np.array([2000, *[10] * 3199]), 32, seed=0))
    assert sorted(width for _, width in batches) == [*[10] * 100, 2000]
    assert np.count_nonzero(np.concatenate([rows for rows, _ in batches]) == 0) <= 2


def test_outliers_are_shown_whole_in_batches_of_the_usual_size():
    lengths = np.array([100_000, 30_000, 29_000, *range(600, 700), *LENGTHS])
    buckets = TrainingBuckets(lengths, 32, seed=0, usual_width=512)
    batches = epoch(buckets)
    assert set(np.concatenate([rows for rows, _ in batches])) == set(range(len(lengths)))
    assert all(lengths[rows].max() <= width for rows, width in batches)
    assert all(len(rows) == 1 or len(rows) * width <= 32 * 512 for rows, width in batches)
    assert all(len(rows) == 32 for rows, width in batches if width <= 512)
    assert len(buckets.widths) <= MAX_BUCKETS + 3
    assert 32 * buckets.mean_width == pytest.approx(np.mean([len(rows) * width for rows, width in batches]))


def test_rows_that_are_all_long_fill_their_batches():
    assert TrainingBuckets(np.arange(3000, 3100), 32, seed=0, usual_width=512).sizes == {3099: 32}


def test_batches_are_mixed_and_depend_only_on_seed_and_step():
    buckets = TrainingBuckets(LENGTHS, 32, seed=0)
    first, second = epoch(buckets), epoch(buckets, 1)
    assert min(len(set(LENGTHS[rows])) for rows, _ in first) >= 5
    assert np.count_nonzero(np.diff([width for _, width in first])) > len(first) / 3
    assert not {frozenset(rows) for rows, _ in first} & {frozenset(rows) for rows, _ in second}
    step = buckets.steps_per_epoch + 3
    assert (TrainingBuckets(LENGTHS, 32, seed=0).batch(step)[0] == second[3][0]).all()
    assert set(TrainingBuckets(LENGTHS, 32, seed=1).batch(step)[0]) != set(second[3][0])


def test_a_few_empty_rows_still_make_a_batch():
    rows, width = TrainingBuckets(np.zeros(3, int), 8, seed=0).batch(5)
    assert (len(rows), set(rows), width) == (8, {0, 1, 2}, 1)


def test_scoring_sees_each_row_once_in_a_shape_that_its_own_length_decides():
    def shapes(lengths):
        batches = scoring_batches(lengths, 300, fixed_width=False)
        return sorted((row, len(rows), width) for rows, real, width in batches for row in rows[:real])

    whole = shapes(LENGTHS)
    assert [row for row, _, _ in whole] == list(range(5000))
    assert all(width >= LENGTHS[row] for row, _, width in whole)
    assert all(shapes(LENGTHS[[row]])[0][1:] == whole[row][1:] for row in range(0, 5000, 499))


def test_a_stored_runs_tenth_is_stratified_and_empties_no_class():
    labels = np.repeat(np.arange(14), [600, 290, 99, *[1] * 11])
    held_out = _stratified_tenth(labels)
    assert held_out.sum() == 100 and not held_out[989:].any()
    np.testing.assert_allclose(np.bincount(labels[held_out]), [60, 29, 10], atol=1)
    assert np.ptp(np.flatnonzero(held_out[:600])) > 400


@pytest.mark.parametrize("order", [1, 3])
def test_ngram_weights_are_scikit_learns_tf_idf(order):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 6, rng.integers(0, 20)) for _ in range(40)]
    tokens = Ragged(np.concatenate(rows), list(map(len, rows)))
    ngrams = TfidfNgrams.fit(Ragged(tokens.values, tokens.lengths[:30]), order, limit=1000)
    indices, weights = ngrams(tokens.padded(np.arange(40), 25), tokens.lengths)
    ours = np.zeros((40, len(ngrams.keys)))
    np.add.at(ours, (np.arange(40)[:, None], indices), weights)
    texts = [" ".join(map(str, row)) for row in rows]
    oracle = TfidfVectorizer(ngram_range=(1, order), binary=True, token_pattern=r"\d").fit(texts[:30])
    theirs = oracle.transform(texts).toarray()
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=1e-6)


def test_standardising_leaves_out_what_is_missing_and_survives_a_constant():
    scale = Standardiser.fit(np.array([[1, 0.1, np.nan], [3, 0.1, np.nan], [np.nan, 0.1, np.nan]]))
    np.testing.assert_allclose(
        scale(np.array([[4, 1.1, 2], [np.nan, 0.1, np.nan]])), [[2, 1, 2], [0, 0, 0]], atol=1e-6
    )
