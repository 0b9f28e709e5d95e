"""Scores of sampled forecasts, and the baselines that they must beat. Samples lie along the last axis."""

import numpy as np
import pandas as pd

from kronos_rt.forecast.calibration import ewma_volatility


def crps(samples: np.ndarray, actual: np.ndarray | float) -> np.ndarray:
    """Return the continuous ranked probability score of `samples` [..., n] against `actual` [...]. Lower is better.

    This is the fair estimator, whose expectation does not depend on n. One sample gives the absolute error.
    """
    count = samples.shape[-1]
    errors = np.sort(samples - np.asarray(actual)[..., None], axis=-1)
    # Once the errors are sorted, the sum of the distances between all pairs is one dot product.
    weights = 2 * np.arange(count) - (count - 1)
    return np.abs(errors).mean(-1) - errors @ weights / max(count * (count - 1), 1)


def covered(samples: np.ndarray, actual: np.ndarray | float, level: float = 0.8) -> np.ndarray:
    """Return whether each `actual` [...] lies in the central band that holds `level` of the `samples` [..., n].

    The quantiles are Weibull's, as in a forecast.
    """
    low, high = np.quantile(samples, [(1 - level) / 2, (1 + level) / 2], axis=-1, method="weibull")
    return (low <= actual) & (actual <= high)


def random_walk(closes: np.ndarray, horizon: int, samples: int, rng: np.random.Generator) -> np.ndarray:
    """Return paths [horizon, samples] from the last of `closes`, with steps that `rng` draws from their own steps.

    Steps are log returns, or differences if a price is not positive. Their mean is removed, so the walk has no drift.
    """
    positive = bool((closes > 0).all())
    steps = np.diff(np.log(closes) if positive else closes)
    walks = rng.choice(steps - steps.mean(), (horizon, samples)).cumsum(0)
    return closes[-1] * np.exp(walks) if positive else closes[-1] + walks


def ewma_walk(closes: np.ndarray, horizon: int, samples: int, rng: np.random.Generator) -> np.ndarray:
    """Return paths [horizon, samples] from the last of the positive `closes`.

    `rng` draws their log returns from a normal distribution with the recent volatility.
    """
    steps = rng.normal(0, ewma_volatility(np.diff(np.log(closes))), (horizon, samples))
    return closes[-1] * np.exp(steps.cumsum(0))


def realised_volatility(closes: np.ndarray, last_close: np.ndarray | float) -> np.ndarray:
    """Return the root of the summed squared log returns of `closes` [..., horizon] that follow `last_close` [...]."""
    log_returns = np.diff(np.log(closes / np.asarray(last_close)[..., None]), prepend=0)
    return np.sqrt(np.square(log_returns).sum(-1))


def ranks(values: np.ndarray) -> np.ndarray:
    """Return the ranks of `values` along the last axis, from 1. Ties share their mean rank."""
    return pd.DataFrame(values.reshape(-1, values.shape[-1])).rank(axis=1).to_numpy().reshape(values.shape)


def pearson(predicted: np.ndarray, actual: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the correlation of `predicted` and `actual` along the last axis, weighted by `weights` if given.

    It is NaN where the outcome is constant, and 0 where only the forecast is.
    """
    weights = np.ones(actual.shape[-1]) if weights is None else weights
    x, y = _centred(predicted, weights), _centred(actual, weights)
    return correlation((x * y) @ weights, (x * x) @ weights, (y * y) @ weights)


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # Subtracting the first value makes a constant exactly 0, which subtracting a rounded mean would not.
    values = values - values[..., :1]
    return values - (values @ weights / weights.sum())[..., None]


def correlation(xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
    """Return what `pearson` does, from the covariance `xy`, the forecast's variance `xx` and the outcome's `yy`."""
    return xy / np.sqrt(np.where(xx > 0, xx, np.inf)) / np.sqrt(np.where(yy > 0, yy, np.nan))


def spearman(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the correlation of the ranks of `predicted` and `actual` along the last axis."""
    return pearson(ranks(predicted), ranks(actual))


def direction(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Score the signs of `predicted` returns against the `actual` ones.

    Returns:
        1 where the sign was right, 0 where it was wrong, 0.5 where no move was predicted, and NaN where none came.
    """
    return np.where(actual == 0, np.nan, (1 + np.sign(predicted) * np.sign(actual)) / 2)
