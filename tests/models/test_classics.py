"""The classical forecasters against statsmodels."""

import jax
import numpy as np
import pytest
from statsmodels.tsa.ar_model import AutoReg
from statsmodels.tsa.holtwinters import SimpleExpSmoothing
from statsmodels.tsa.statespace.mlemodel import MLEModel
from statsmodels.tsa.statespace.sarimax import SARIMAX

import seqjax
from seqjax.cells.kalman import KalmanFilter, KalmanParams
from seqjax.cells.smoothing import ExponentialSmoothing, SmoothingParams
from seqjax.models.autoregression import Autoregression
from seqjax.models.filters import Smoothing, StateSpace
from tests.sequences import series


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def values():
    table = series(300)[["wave", "drift"]].to_numpy()
    return (table - table.mean(0)) / table.std(0)


def forecast(model, params, values):
    return np.asarray(model.forecast(params, model.states(params, values[None])[:, -model.memory :]))[0]


def smoothed(params, xs):
    matrices = dict(zip(("transition", "design", "state_cov"), map(np.asarray, params), strict=False))
    size = len(params.transition)
    model = MLEModel(
        xs, size, initialization="known", initial_state=np.zeros(size), initial_state_cov=params[-1]
    )
    for name, matrix in (
        matrices | {"obs_cov": np.diag(params.observation_noise), "selection": np.eye(size)}
    ).items():
        model[name] = matrix
    model.ssm.tolerance = 0
    return model.smooth([])


def test_autoregression(values):
    model = Autoregression(order=4, horizon=6)
    params = model.fit([values + 3])
    for column in range(2):
        theirs = AutoReg(values[:, column] + 3, 4).fit()
        np.testing.assert_allclose(
            [params["constant"][column], *params["weights"][column]], theirs.params, atol=1e-9
        )
        np.testing.assert_allclose(
            forecast(model, params, values + 3)[:, column], theirs.forecast(6), atol=1e-9
        )


def test_autoregression_leaves_out_runs_with_a_hole(values):
    values[100] = np.nan
    rows = np.array([values[t - 2 : t + 1, 1] for t in range(2, 300) if not 100 <= t <= 102])
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(rows)), rows[:, 1], rows[:, 0]]), rows[:, 2])[0]
    np.testing.assert_allclose(Autoregression(2, 1).fit([values])["weights"][1], expected[1:], atol=1e-9)


def test_smoothing(values):
    values[:, 0] = np.cumsum(values[:, 1]) / 20 + np.random.default_rng(1).normal(size=300)
    params = Smoothing(3).fit([values])
    for column, xs in enumerate(values.T):
        theirs = SimpleExpSmoothing(xs, initialization_method="known", initial_level=xs[0]).fit()
        assert params["alpha"][column] == pytest.approx(theirs.params["smoothing_level"], abs=2e-4)
        np.testing.assert_allclose(
            forecast(Smoothing(3), params, values)[:, column], theirs.forecast(3), atol=1e-3
        )


def test_smoothing_skips_what_is_missing():
    xs = np.array([np.nan, 4, np.nan, 8])[:, None]
    _, ys = seqjax.unroll(ExponentialSmoothing(1), SmoothingParams(np.array([0.25])), xs)
    assert ys[1:, 0].tolist() == [4, 4, 5]


def test_the_kalman_filter_with_any_matrices_and_missing_values(values):
    rng = np.random.default_rng(0)
    a, c, q, p = (rng.normal(size=shape) for shape in ((3, 3), (2, 3), (3, 3), (3, 3)))
    params = KalmanParams(a / 3, c, q @ q.T, np.array([0.5, 2.0]), p @ p.T)
    values[rng.random(values.shape) < 0.2] = np.nan
    (carry, means), theirs = seqjax.unroll(KalmanFilter(3), params, values), smoothed(params, values)
    assert carry.log_likelihood == pytest.approx(theirs.llf, abs=1e-8)
    np.testing.assert_allclose(means, theirs.predicted_state.T[1:], atol=1e-9)
    np.testing.assert_allclose(carry.covariance, theirs.predicted_state_cov[..., -1], atol=1e-9)


@pytest.mark.slow
def test_one_state_has_the_likeliest_parameters(values):
    xs = values[:, 1] + np.random.default_rng(1).normal(0, 0.7, 300)
    params = StateSpace(1, 4).fit([xs[:, None]])
    theirs = SARIMAX(xs, order=(1, 0, 0), measurement_error=True)
    theirs.ssm.initialize_known([0], [[10]])
    theirs = theirs.fit(disp=False, pgtol=1e-9, factr=10)
    ours = [params[name].item() for name in ("transition", "observation_noise", "state_noise")]
    np.testing.assert_allclose(ours, theirs.params, atol=2e-3)
    np.testing.assert_allclose(
        forecast(StateSpace(1, 4), params, xs[:, None])[:, 0], theirs.forecast(4), atol=2e-3
    )


@pytest.mark.slow
def test_a_state_space_model_finds_a_cycle_unaided(values):
    model, xs = StateSpace(5, 7), values[:, :1]
    params = model.fit([xs[:-7]])
    found = forecast(model, params, xs[:-7])
    matrices = KalmanParams(*(params[name][0] for name in KalmanParams._fields))
    np.testing.assert_allclose(found[:, 0], smoothed(matrices, xs[:-7]).forecast(7), atol=1e-6)
    assert np.mean((found - xs[-7:]) ** 2) < 0.06  # The noise alone gives 0.02.
