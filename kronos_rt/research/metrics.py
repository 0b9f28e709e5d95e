"""Scores of sampled forecasts, and the baselines that they must beat. Samples lie along the last axis."""

import numpy as np
import pandas as pd

from kronos_rt.forecast.calibration import ewma_volatility


def crps(samples: np.ndarray, actual: np.ndarray | float) -> np.ndarray:
    """The continuous ranked probability score of samples [..., n] against outcomes [...]; lower is better.

    This is the fair estimator, whose expectation does not depend on n. One sample gives the absolute error.
    """
    count = samples.shape[-1]
    errors = np.sort(samples - np.asarray(actual)[..., None], axis=-1)
    weights = 2 * np.arange(count) - (count - 1)  # sorted, the sum over all pairs is one dot product
    return np.abs(errors).mean(-1) - errors @ weights / max(count * (count - 1), 1)


def covered(samples: np.ndarray, actual: np.ndarray | float, level: float = 0.8) -> np.ndarray:
    """Whether each outcome [...] lies in the central band of samples [..., n], by a forecast's quantile method."""
    low, high = np.quantile(samples, [(1 - level) / 2, (1 + level) / 2], axis=-1, method="weibull")
    return (low <= actual) & (actual <= high)


def random_walk(closes: np.ndarray, horizon: int, samples: int, rng: np.random.Generator) -> np.ndarray:
    """Paths [horizon, samples] from the last close, with steps drawn from the history's own, less their mean.

    Steps are log returns, or differences where a price is not positive.
    """
    positive = bool((closes > 0).all())
    steps = np.diff(np.log(closes) if positive else closes)
    walks = rng.choice(steps - steps.mean(), (horizon, samples)).cumsum(0)
    return closes[-1] * np.exp(walks) if positive else closes[-1] + walks


def ewma_walk(closes: np.ndarray, horizon: int, samples: int, rng: np.random.Generator) -> np.ndarray:
    """Paths [horizon, samples] from the last of positive closes, with normal log returns of the recent volatility."""
    steps = rng.normal(0, ewma_volatility(np.diff(np.log(closes))), (horizon, samples))
    return closes[-1] * np.exp(steps.cumsum(0))


def realised_volatility(closes: np.ndarray, last_close: np.ndarray | float) -> np.ndarray:
    """The root of the summed squared log returns of closes [..., horizon] that follow `last_close` [...]."""
    return np.sqrt(np.square(np.diff(np.log(closes / np.asarray(last_close)[..., None]), prepend=0)).sum(-1))


def ranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 1 along the last axis. Ties share their mean."""
    return pd.DataFrame(values.reshape(-1, values.shape[-1])).rank(axis=1).to_numpy().reshape(values.shape)


def pearson(predicted: np.ndarray, actual: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """The correlation along the last axis: NaN where the outcome is constant, and 0 where only the forecast is."""
    weights = np.ones(actual.shape[-1]) if weights is None else weights
    x, y = (values - values[..., :1] for values in (predicted, actual))  # so that a constant is exactly 0
    x, y = (values - (values @ weights / weights.sum())[..., None] for values in (x, y))
    return correlation((x * y) @ weights, (x * x) @ weights, (y * y) @ weights)


def correlation(xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
    """`pearson`, from sums of centred products."""
    return xy / np.sqrt(np.where(xx > 0, xx, np.inf)) / np.sqrt(np.where(yy > 0, yy, np.nan))


def spearman(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """The correlation of ranks along the last axis."""
    return pearson(ranks(predicted), ranks(actual))


def direction(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """1 where a return's sign was foreseen, 0 where not, a half for no call, and NaN where the price did not move."""
    return np.where(actual == 0, np.nan, (1 + np.sign(predicted) * np.sign(actual)) / 2)
