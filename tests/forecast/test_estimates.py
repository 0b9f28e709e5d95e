"""Statistics of stratified and independent paths, on walks whose distribution is known."""

import math

import numpy as np
import pytest
from scipy import stats

from kronos_rt.engine.job import draw_uniforms
from kronos_rt.forecast import estimates

SEEDS, HORIZON = 3000, 8


def walks(paths, noise, independent=False):
    """Standard normal values [seeds, horizon, paths] of a walk, and its first numbers.

    `noise` is the share of a step's variance that does not rise with its number, as where a vocabulary's order is poor.
    """
    uniforms = np.stack([draw_uniforms(seed, 0, 0, paths, HORIZON, independent) for seed in range(SEEDS)])
    unordered = np.random.default_rng(0).standard_normal(uniforms.shape[:3])
    steps = math.sqrt(1 - noise) * stats.norm.ppf(uniforms[..., 0] + 2**-25) + math.sqrt(noise) * unordered
    return (steps.cumsum(2) / np.sqrt(np.arange(1, HORIZON + 1))).swapaxes(1, 2), uniforms[:, :, 0, 0]


@pytest.mark.parametrize("paths", [10, 11, 32])
@pytest.mark.parametrize(("noise", "independent"), [(0.05, False), (0.3, False), (1, False), (0, True)])
def test_an_80_percent_band_covers_80_percent(paths, noise, independent):
    band = estimates.quantiles(walks(paths, noise, independent)[0], np.array([0.1, 0.9]), independent)
    coverage = np.diff(stats.norm.cdf(band)).mean(0)
    assert coverage.min() >= 0.78 and coverage.max() <= 0.82


@pytest.mark.parametrize("paths", [1, 2, 3, 4, 7, 32])
def test_quantiles_rise_with_their_level_and_stay_within_the_paths(paths):
    values = walks(paths, 0.1)[0][:50]
    quantiles = estimates.quantiles(values, np.linspace(0, 1, 201), independent=False)
    assert (np.diff(quantiles) >= -1e-12).all()
    assert (quantiles[..., 0] >= values.min(-1)).all() and (quantiles[..., -1] <= values.max(-1) + 1e-12).all()
    np.testing.assert_allclose(quantiles[..., 100], np.median(values, -1), atol=1e-12)


@pytest.mark.parametrize("paths", [4, 10, 33])
@pytest.mark.parametrize("noise", [0.05, 1])
def test_the_standard_error_is_the_spread_between_seeds(paths, noise):
    values, first_uniforms = walks(paths, noise)
    error = np.sqrt(np.square(estimates.stratified_error(values, first_uniforms)).mean(0))
    np.testing.assert_allclose(error / values.mean(-1).std(0), 1, atol=0.1)


def test_the_standard_error_leaves_out_what_the_strata_remove():
    values, first_uniforms = walks(32, 0.1)
    skewed = values[:, :1] + np.abs(values[:, :1])  # The pairs of this differ much more than its mean does.
    error = np.sqrt(np.square(estimates.stratified_error(skewed, first_uniforms)).mean())
    assert 0.8 < error / skewed.mean(-1).std() < 1.3


@pytest.mark.parametrize(("noise", "independent"), [(0.05, False), (0.3, False), (0, True)])
def test_crps_favours_neither_kind_of_path(noise, independent):
    values = walks(32, noise, independent)[0]
    # This is the CRPS of a standard normal distribution against 0.7.
    exact = 0.7 * (2 * stats.norm.cdf(0.7) - 1) + 2 * stats.norm.pdf(0.7) - 1 / math.sqrt(math.pi)
    scores = estimates.crps(values, np.full(values.shape[:2], 0.7), independent)
    assert scores.mean() == pytest.approx(exact, rel=0.01)


def test_the_crps_of_one_path_is_its_absolute_error():
    assert estimates.crps(np.array([[[3.0]]]), np.array([[1.0]]), independent=False) == 2


@pytest.mark.parametrize(
    ("level", "paths"), [(0.5, 1), (0.25, 3), (0.1, 9), (0.9, 9), (0.95, 19), (0.03, 33), (0.999, 999), (1, math.inf)]
)
def test_fewest_paths(level, paths):
    assert estimates.fewest_paths(level) == paths


@pytest.mark.parametrize("error", [0.2, 0.6, 1.2, 2])
def test_ranking_noise_predicts_the_correlation_between_seeds(error):
    rng = np.random.default_rng(0)
    truth, errors = rng.standard_t(4, 3000), error * rng.lognormal(0, 0.3, 3000)

    def correlation(errors):
        return stats.spearmanr(*(truth + errors * rng.standard_normal((2, 3000)))).statistic

    noise = estimates.ranking_noise(truth + errors * rng.standard_normal(3000), errors)
    assert noise.stability == pytest.approx(correlation(errors), abs=0.08)
    assert correlation(errors / math.sqrt(noise.path_factor)) == pytest.approx(0.9, abs=0.05)
