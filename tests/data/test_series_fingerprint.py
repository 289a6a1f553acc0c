"""Which rows of a file repeat a run's, where the answer is known from how the file was made."""

import numpy as np
import pytest

from seqjax.data.series.fingerprint import Fingerprint

STEPS, SEEN = np.arange(900.0), 600
KINDS = {
    "wave": lambda rng: 10 + 3 * np.sin(STEPS * 2 * np.pi / 7) + rng.normal(0, 0.3, 900),
    "walk": lambda rng: 100 + rng.normal(size=900).cumsum(),
    "counts": lambda rng: rng.poisson(3 + 2 * (STEPS % 7 > 4)).astype(float),
    "whole degrees": lambda rng: (rng.normal(size=900).cumsum() / 2).round(),
    "rare sales": lambda rng: rng.poisson(0.15, 900).astype(float),
    "sunshine": lambda rng: np.maximum(0, np.sin(STEPS * 2 * np.pi / 24)).round(3) * rng.uniform(0.5, 1, 900),
    "holed": lambda rng: np.where(rng.random(900) < 0.1, np.nan, rng.normal(size=900)),
}
REVISIONS = {
    "none": lambda values, rng: values,
    "a fifth": lambda values, rng: values + (rng.random(900) < 0.2) * rng.normal(0, 0.2, 900),
    "the latest": lambda values, rng: values + (STEPS > SEEN - 20) * rng.normal(0, 5, 900),
    "rounded": lambda values, rng: values.round(1),
    "rescaled": lambda values, rng: 1.8 * values + 32,
}


def repeated(seen, values, times, season=7):
    fingerprint = Fingerprint.of(seen[:SEEN, None], STEPS[:SEEN], season)
    return fingerprint.repeated_in(values[:, None], times)[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_repeats_are_found_and_nothing_else(kind, has_times):
    times, season = STEPS if has_times else STEPS * np.nan, 24 if kind == "sunshine" else 7
    for seed in range(5):
        rng = np.random.default_rng(seed)
        values, another = KINDS[kind](rng), KINDS[kind](rng)
        for first in (0, 300, SEEN - 5, SEEN):
            found = repeated(values, values[first:], times[first:], season)
            # Without times, a few rows of a plain series may equal the last ones by chance.
            spare = 0 if has_times or kind in ("wave", "walk") else 16
            assert found[: SEEN - first].all() and not found[SEEN - first + spare :].any(), (seed, first)
        assert not repeated(values, another, times, season)[16:].any(), seed


@pytest.mark.parametrize("times", [STEPS, STEPS * np.nan, STEPS + 0.5], ids=["same times", "none", "others"])
@pytest.mark.parametrize("revision", REVISIONS)
@pytest.mark.parametrize("kind", ["wave", "walk", "holed"])
def test_revised_rows_are_repeats(kind, revision, times):
    rng = np.random.default_rng(0)
    values = KINDS[kind](rng)
    revised = REVISIONS[revision](values, rng)
    for first in (0, 450):
        assert repeated(values, revised[first:], times[first:]).tolist() == (STEPS[first:] < SEEN).tolist()


def test_rows_that_were_dropped_or_put_in_front():
    values, earlier = (KINDS["walk"](np.random.default_rng(seed)) for seed in (0, 1))
    found = repeated(values, np.r_[earlier[:50], values[:200], values[201:]], np.full(949, np.nan))
    assert not found[:49].any() and found[50:649].all() and not found[650:].any()


@pytest.mark.parametrize(
    "values", [STEPS % 7, np.sin(STEPS / 3), STEPS, 0 * STEPS], ids=["saw", "sine", "ramp", "flat"]
)
def test_a_series_without_noise_is_new_at_new_times(values):
    assert repeated(values, values, STEPS).tolist() == (STEPS < SEEN).tolist()
    assert not repeated(values, values[SEEN:], STEPS[SEEN:]).any()
    assert repeated(values, values, STEPS * np.nan).tolist() == (STEPS < SEEN).tolist()


NO_TIMES = STEPS * np.nan


def test_the_next_stretch_of_a_trend_is_no_rescaled_copy():
    values = 0.5 * np.arange(2 * SEEN) + np.sin(np.pi * np.arange(2 * SEEN) / 6)
    assert not repeated(values, values[SEEN:], NO_TIMES[:SEEN], 12).any()


@pytest.mark.parametrize("times", [STEPS, NO_TIMES], ids=["times", "none"])
def test_a_related_series_is_another_series(times):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        changes, own = rng.normal(size=(2, 900))
        walk, load = 100 + changes.cumsum(), KINDS["wave"](rng) + changes.cumsum() / 5
        assert not repeated(walk, 300 + (0.8 * changes + 0.6 * own).cumsum(), times).any(), seed
        # As the loads of one transformer are: nearly the same, at another level.
        assert not repeated(load, 0.9 * load - 3 + own / 2, times).any(), seed


@pytest.mark.parametrize("times", [STEPS, NO_TIMES], ids=["times", "none"])
def test_revisions_that_are_larger_than_the_noise_are_repeats(times):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        smooth, walk = 20 + 10 * np.sin(STEPS / 20) + rng.normal(0, 0.05, 900), KINDS["walk"](rng)
        factors = rng.normal(1, 0.01, 900)
        pairs = [(smooth, smooth.round()), (smooth.round(), smooth), (smooth, smooth * factors)]
        pairs += [(walk, walk * factors), (walk, (1.8 * walk + 32).round(1))]
        pairs += [(faint := 0.8 + (walk - walk.mean()) / walk.std() / 3, faint.round())]
        for index, (seen, values) in enumerate(pairs):
            assert repeated(seen, values, times).tolist() == (STEPS < SEEN).tolist(), (seed, index)


def test_values_alone_never_mark_a_later_time():
    values = np.tile(KINDS["walk"](np.random.default_rng(0))[:SEEN], 2)[:900]
    for first in (0, 590, SEEN):
        assert repeated(values, values[first:], STEPS[first:]).tolist() == (STEPS[first:] < SEEN).tolist()


@pytest.mark.parametrize("times", [STEPS, NO_TIMES], ids=["times", "none"])
@pytest.mark.parametrize(
    "values",
    [np.sin(STEPS / 10).round(2), STEPS % 6, STEPS % 7, STEPS % 100 // 50, 0 * STEPS + 0.1],
    ids=["rounded sine", "saw in phase", "saw", "square", "flat"],
)
def test_a_series_that_repeats_itself_is_new_when_it_goes_on(values, times):
    assert not repeated(values, values[SEEN:], times[SEEN:]).any()
    assert repeated(values, values, times).tolist() == (STEPS < SEEN).tolist()
