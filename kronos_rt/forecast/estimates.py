"""Statistics of sampled paths that allow for how they were drawn. Paths lie along the last axis of every array.

Stratified paths come in antithetic pairs, 2j and 2j + 1, and are spread more evenly than independent ones. How much
more depends on the model and on the quantity, so it is measured from the pairs themselves.
"""

import math
from typing import NamedTuple

import numpy as np

# The k-th of n sorted paths is taken to lie at the level (k - a) / (n + 1 - 2a). For independent paths, a is 0, which
# is Weibull's rule. For stratified ones it is the pairs' negative correlation, times one of these. They were fitted so
# that 80% bands cover 80%, on three models whose correlations are near -0.2, -0.7 and -0.95. The first bar is
# stratified directly, and the later ones only through their steps. bench/score_sampling.py checks the result.
_FIRST_BAR_OFFSET, _LATER_BAR_OFFSET = 0.6, 0.45
# In the same runs, the variance of the paths' empirical CDF was that of independent paths times 1 - 1.4a.
_CDF_GAIN = 1.4
_ROUNDING = 1e-9  # The level 0.9 needs 9 paths, although 1 - 0.9 is a little less than 0.1 as a float.

STABLE_RANKING = 0.9  # the rank correlation between two seeds at which a ranking counts as stable
_REACH = 0.6  # Neighbours are counted within this many errors. Then a ranking of pure noise gets a stability of 0.
_LEAST_STABILITY = 0.05  # A smaller estimate can't be told from 0.


def fewest_paths(level: float) -> float:
    """Return the number of paths that a quantile at `level` needs. It is infinite for the levels 0 and 1.

    With fewer, even the most extreme path is passed more often than the level says.
    """
    tail = min(level, 1 - level)
    return math.ceil(min((1 - _ROUNDING) / tail, 1e18)) - 1 if tail > 0 else math.inf


def _pairs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the second path of each pair. An odd last path is left out."""
    paired = values.shape[-1] // 2 * 2
    return values[..., 0:paired:2], values[..., 1:paired:2]


def rank_offsets(values: np.ndarray, independent: bool, first_step: int = 0) -> np.ndarray:
    """Return the offset `a` of the plotting positions (k - a) / (n + 1 - 2a) that suit these paths.

    Args:
        values: [series, steps, paths].
        independent: whether the paths were sampled independently.
        first_step: the step of the horizon, from 0, at which `values` begin.

    Returns:
        [series, steps].
    """
    firsts, seconds = _pairs(values)
    pairs = firsts.shape[-1]
    if independent or pairs < 2:
        return np.zeros(values.shape[:-1])
    sums = firsts + seconds
    between = np.square(sums - sums.mean(-1, keepdims=True)).sum(-1) / (pairs - 1)
    within = np.square(firsts - seconds).sum(-1) / pairs
    offsets = _LATER_BAR_OFFSET * (within - between) / np.maximum(within + between, np.finfo(float).tiny)
    offsets *= 2 * pairs / values.shape[-1]  # An odd last path is not stratified.
    if first_step == 0:
        offsets[:, 0] *= _FIRST_BAR_OFFSET / _LATER_BAR_OFFSET
    return offsets


def quantiles(values: np.ndarray, levels: np.ndarray, independent: bool, first_step: int = 0) -> np.ndarray:
    """Return quantiles of the paths, such that a new path falls below each about as often as its level says.

    Args:
        values: [series, steps, paths].
        levels: [levels]. One that needs more paths than there are gives nearly the most extreme path.
        independent: whether the paths were sampled independently.
        first_step: as for `rank_offsets`.

    Returns:
        [series, steps, levels].
    """
    count = values.shape[-1]
    offsets = rank_offsets(values, independent, first_step)[..., None]
    ranks = np.minimum(np.maximum(levels * (count + 1 - 2 * offsets) + offsets, 1), count)  # counted from 1
    below = np.floor(ranks)
    weights = ranks - below
    if not independent and count > 1:
        # The outermost stratum is the widest, so a straight line to its path would overshoot. We interpolate in the
        # log-odds of the level instead.
        def log_odds(rank: np.ndarray) -> np.ndarray:
            return np.log((rank - offsets) / (count + 1 - offsets - rank))

        below = np.minimum(below, count - 1)
        start = log_odds(below)
        weights = (log_odds(ranks) - start) / (log_odds(below + 1) - start)
    ordered, index = np.sort(values).ravel(), below.astype(np.intp) - 1
    starts = np.arange(0, ordered.size, count).reshape(offsets.shape)
    low, high = ordered[starts + index], ordered[starts + np.minimum(index + 1, count - 1)]
    return low + (high - low) * weights


def independent_error(values: np.ndarray) -> np.ndarray:
    """Return the standard error of the mean of independent paths. It is NaN for one path."""
    count = values.shape[-1]
    if count < 2:
        return np.full(values.shape[:-1], np.nan)
    return (values - values[..., :1]).std(-1, ddof=1) / math.sqrt(count)  # Equal paths give exactly 0.


def stratified_error(values: np.ndarray, first_uniforms: np.ndarray) -> np.ndarray:
    """Return the standard error of the mean of stratified paths. It is NaN for fewer than two pairs.

    The spread of the pairs would count differences between strata, which are the same for every seed. So each pair is
    compared with its neighbour in the strata of the first step: the successive-difference estimator of surveys.

    Args:
        values: [series, steps, paths].
        first_uniforms: [series, paths], the number that drew each path's first coarse subtoken.

    Returns:
        [series, steps].
    """
    count = values.shape[-1]
    pairs = count // 2
    if pairs < 2:
        return np.full(values.shape[:-1], np.nan)
    by_stratum = np.argsort(np.minimum(*_pairs(first_uniforms)))
    sums = np.take_along_axis(np.add(*_pairs(values)), by_stratum[:, None], -1)
    variance = np.square(np.diff(sums)).sum(-1) * (pairs / (2 * (pairs - 1)))
    if count % 2:  # The last path is independent of the pairs.
        variance += (values - values[..., :1]).var(-1)
    return np.sqrt(variance) / count


def crps(values: np.ndarray, actual: np.ndarray, independent: bool) -> np.ndarray:
    """Return the continuous ranked probability score of the distribution that the paths come from.

    For independent paths this is the fair estimator. That would flatter stratified ones, which are further apart.

    Args:
        values: [series, horizon, paths].
        actual: what happened, [series, horizon].
        independent: whether the paths were sampled independently.

    Returns:
        [series, horizon], in the units of `values`.
    """
    count = values.shape[-1]
    # Once the paths are sorted, the sum of the distances between all pairs of them is one dot product.
    distances = np.sort(values - values[..., :1]) @ (2 * np.arange(count) - (count - 1))
    cdf_noise = 1 - _CDF_GAIN * rank_offsets(values, independent)
    return np.abs(values - actual[..., None]).mean(-1) - distances / (count * np.maximum(count - cdf_noise, 1))


class RankingNoise(NamedTuple):
    """How much of a ranking of symbols is sampling noise.

    Attributes:
        stability: the rank correlation, from 0 to 1, to expect between this ranking and another seed's.
        path_factor: about how many times as many paths would bring that to STABLE_RANKING.
    """

    stability: float
    path_factor: float


def ranking_noise(scores: np.ndarray, errors: np.ndarray) -> RankingNoise:
    """Estimate the noise in the ranking of three or more `scores` from their standard `errors`.

    It works on ranks throughout, so a few very volatile symbols don't decide it. The result is NaN if any error is.
    """
    if np.isnan(errors).any():
        return RankingNoise(math.nan, math.nan)
    ordered, others = np.sort(scores), len(scores) - 1
    # An error of one deviation moves a symbol past a share of the others, which we take from its neighbours' density.
    above, below = (
        ordered.searchsorted(scores + _REACH * errors),
        ordered.searchsorted(scores - _REACH * errors, "right"),
    )
    neighbours = np.maximum(above - below - 1, 0)
    squared_moves = neighbours * (neighbours - 1) / (others * (others - 1) * (2 * _REACH) ** 2)  # This is unbiased.
    stability = max(1 - 12 * float(squared_moves.mean()), 0.0)  # Ranks, as shares, have a variance of 1/12.
    # The ratio of signal to noise, in variance, grows in proportion to the paths.
    least = max(stability, _LEAST_STABILITY)
    return RankingNoise(stability, STABLE_RANKING / (1 - STABLE_RANKING) * (1 - least) / least)
