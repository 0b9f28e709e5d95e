"""The uniform numbers: stratified together, and independent within each path."""

import numpy as np
import pytest
from scipy import stats

from kronos_rt.engine.job import draw_uniforms


@pytest.mark.parametrize("paths", [2, 3, 10, 33, 1000])
def test_pairs_are_antithetic_and_fill_every_stratum(paths):
    paired = draw_uniforms(3, "BTC", 10**18, paths, 5)[: paths // 2 * 2].astype(np.float64)
    assert (paired[::2] + paired[1::2] == 1 - 2**-24).all()
    # A stratum's edge may lie between two float32 numbers.
    starts = np.arange(len(paired))[:, None, None] / len(paired)
    ordered = np.sort(paired, axis=0)
    assert (ordered > starts - 2**-24).all() and (ordered < starts + 1 / len(paired)).all()


@pytest.mark.parametrize(("paths", "independent"), [(1, False), (2, False), (7, False), (32, False), (4, True)])
def test_each_path_has_independent_uniform_numbers(paths, independent):
    numbers = np.stack([draw_uniforms(seed, 0, 0, paths, 2, independent) for seed in range(4000)])
    assert numbers.dtype == np.float32 and numbers.min() >= 0 and numbers.max() < 1
    for path in {0, paths // 2, paths - 1}:
        own = numbers[:, path].reshape(-1, 4)
        cells = (own * 4).astype(int) @ 4 ** np.arange(4)
        assert stats.chisquare(np.bincount(cells, minlength=256)).pvalue > 1e-3
        assert stats.kstest(own.ravel(), "uniform").pvalue > 1e-3


def test_independent_paths_are_uncorrelated_and_do_not_depend_on_their_number():
    numbers = draw_uniforms(0, "A", 5, 6, 2000, independent=True)
    assert np.abs(np.corrcoef(numbers.reshape(6, -1)) - np.eye(6)).max() < 0.06
    np.testing.assert_array_equal(numbers[:3], draw_uniforms(0, "A", 5, 3, 2000, independent=True))


@pytest.mark.parametrize("independent", [False, True])
def test_a_longer_horizon_begins_with_the_shorter_one(independent):
    short, long = (draw_uniforms(1, "A", -7, 9, horizon, independent) for horizon in (3, 20))
    np.testing.assert_array_equal(short, long[:, :3])


def test_every_part_of_the_key_counts():
    seeds = [0, 1, 2**63 - 1, 2**63, 2**64, 2**64 + 1, 10**5000]
    keys = [(seed, 0, 0) for seed in seeds] + [(0, 1, 0), (0, "1", 0), (0, "", 0), (0, 0, 1), (1, 1, 0)]
    assert len({draw_uniforms(*key, 4, 2).tobytes() for key in keys}) == len(keys)


def test_the_paths_spread_at_a_steadier_rate_than_strata_alone_would_give():
    scores = stats.norm.ppf(np.stack([draw_uniforms(seed, 0, 0, 32, 12)[..., 0] for seed in range(300)]) + 2**-25)
    variances = np.square(scores.sum(2)).mean(1) / 12
    assert variances.mean() == pytest.approx(1, abs=0.05)
    assert variances.std() < 0.6 * np.sqrt(2 / 16)  # That is the deviation for 16 independent pairs.
