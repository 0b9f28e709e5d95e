"""Scores against SciPy and scoringrules, and intervals against series whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import stats

from kronos_rt.forecast.calibration import ewma_volatility
from kronos_rt.research import metrics
from kronos_rt.research.bootstrap import Bootstrap


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("samples", [2, 10, 33])
def test_crps_is_the_fair_one(rng, samples):
    paths, actual = rng.normal(size=(7, 3, samples)).round(1), rng.normal(size=(7, 3))
    expected = scoringrules.crps_ensemble(actual, paths, estimator="fair", backend="numpy")
    np.testing.assert_allclose(metrics.crps(paths, actual), expected, atol=1e-12)


def test_few_paths_score_as_well_as_their_distribution(rng):
    actual = rng.normal(size=100_000)
    exact = scoringrules.crps_normal(actual, 0, 1, backend="numpy").mean()
    assert metrics.crps(rng.normal(size=(len(actual), 3)), actual).mean() == pytest.approx(exact, rel=0.01)
    assert metrics.crps(np.array([3.0]), 1.0) == 2


def test_correlations_match_scipy_with_ties(rng):
    x, y = rng.normal(size=(2, 5, 4, 12)).round(1)
    np.testing.assert_allclose(metrics.pearson(x + 1e4, y), stats.pearsonr(x, y, axis=-1).statistic, atol=1e-9)
    expected = [stats.spearmanr(a, b).statistic for a, b in zip(x.reshape(-1, 12), y.reshape(-1, 12), strict=True)]
    np.testing.assert_allclose(metrics.spearman(x, y).ravel(), expected, atol=1e-12)


def test_a_constant_forecast_has_no_skill_and_a_constant_outcome_no_score(rng):
    flat, moving = np.full(7, 0.1), rng.normal(size=7)
    assert metrics.pearson(flat, moving) == metrics.spearman(flat, moving) == 0
    assert np.isnan(metrics.pearson(moving, flat))
    np.testing.assert_array_equal(
        metrics.direction(np.array([1, 1, 0, 1]), np.array([2, -2, 2, 0])), [1, 0, 0.5, np.nan]
    )


def test_volatility_and_the_walks(rng):
    assert metrics.realised_volatility(100 * np.exp([0.03, -0.01]), 100.0) == pytest.approx(0.05)
    steps = rng.normal(0.01, 0.02, 200) * np.linspace(2, 1, 200)
    assert ewma_volatility(steps) ** 2 == pytest.approx(pd.Series(steps**2).ewm(alpha=0.06).mean().iloc[-1])
    closes = 50 * np.exp(np.insert(steps.cumsum(), 0, 0))
    for walk, size in ((metrics.random_walk, steps.std()), (metrics.ewma_walk, ewma_volatility(steps))):
        ends = np.log(walk(closes, 9, 20_000, rng)[-1] / closes[-1])
        assert ends.std() == pytest.approx(3 * size, rel=0.02)
        assert abs(ends.mean()) < 0.003


def test_each_draw_is_the_statistic_of_whole_dates_in_runs(rng):
    dates = rng.permutation(np.repeat(np.arange(23) * 10, rng.integers(1, 6, 23)))
    x, y = rng.normal(size=(2, len(dates))).round(1)
    bootstrap = Bootstrap(dates, overlap=2)
    draws = bootstrap.mean(x), bootstrap.pearson(x, y), bootstrap.spearman(x, y), bootstrap.r_squared(x, y)
    for i in (0, 1, 500):
        runs = (
            np.concatenate([np.arange(*ends) for ends in zip(bootstrap._starts[i], bootstrap._stops[i], strict=True)])
            % 23
        )
        rows = np.concatenate([np.flatnonzero(dates == 10 * date) for date in runs])
        a, b = (x[rows], y[rows]) if i else (x, y)
        fit = 1 - np.square(a - b).mean() / b.var()
        assert len(runs) == 23
        assert [values[i] for values in draws] == pytest.approx(
            [a.mean(), stats.pearsonr(a, b).statistic, stats.spearmanr(a, b).statistic, fit]
        )


@pytest.mark.parametrize(("dates", "overlap"), [(15, 1), (60, 1), (70, 5), (300, 10)])
def test_intervals_cover_the_truth_though_symbols_and_dates_move_together(rng, dates, overlap):
    bootstrap, hits, naive = Bootstrap(np.repeat(np.arange(dates), 20), overlap), [], []
    for _ in range(600):
        shared = np.convolve(rng.normal(size=dates + overlap - 1), np.ones(overlap), "valid")
        values = np.repeat(shared, 20) + rng.normal(size=20 * dates)
        estimate = bootstrap.estimate(bootstrap.mean(values))
        hits.append(estimate.low < 0 < estimate.high)
        naive.append(abs(values.mean()) < 1.96 * stats.sem(values))
    assert 0.91 < np.mean(hits) < 0.98
    assert np.mean(naive) < 0.6


def test_too_few_dates_give_no_interval(rng):
    for bootstrap in (Bootstrap(np.repeat(np.arange(14), 50)), Bootstrap(np.arange(700) // 7, overlap=10)):
        estimate = bootstrap.estimate(bootstrap.mean(rng.normal(size=700)))
        assert np.isfinite(estimate).tolist() == [True, False, False]
