"""Intervals by a circular block bootstrap over dates.

The symbols of one date move together, and so do forecasts whose horizons overlap. A resample therefore draws runs of
whole dates. Each statistic comes as an array of draws: the estimate first, and then its value in each resample. The
same resamples serve every statistic, so the difference of two such arrays is a paired comparison.
"""

import math
from typing import NamedTuple

import numpy as np

from kronos_rt.research.metrics import correlation, pearson

RESAMPLES = 1000
MIN_BLOCKS = 5  # with fewer, an interval says more about the blocks than about the market


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN where there are too few dates."""

    value: float
    low: float
    high: float


class Bootstrap:
    def __init__(self, dates: np.ndarray, overlap: int = 1, seed: int = 0) -> None:
        """`dates` holds each window's date. `overlap` is how many successive dates share a bar of their horizons."""
        unique, self.date_of = np.unique(dates, return_inverse=True)
        self.dates = count = len(unique)
        # A block of three overlaps keeps 89% of the variance that they cause; the cube root is for slower dependence.
        self.block = min(max(3 * (overlap - 1) + 1, math.ceil(count ** (1 / 3))), count)
        self.dates_needed = MIN_BLOCKS * max(3 * (overlap - 1) + 1, 3)
        offsets = np.arange(0, count, self.block)
        drawn = np.random.default_rng(seed).integers(count, size=(RESAMPLES, len(offsets)))
        self._starts = np.vstack([offsets, drawn])
        self._stops = self._starts + np.minimum(self.block, count - offsets)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Draws of the sum over windows."""
        running = np.insert(np.tile(np.bincount(self.date_of, values, self.dates), 2).cumsum(), 0, 0)
        return (running[self._stops] - running[self._starts]).sum(1)

    def mean(self, values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Draws of the mean over the windows that have a value."""
        known = np.isfinite(values)
        mass = self.total(known * weights)
        return self.total(np.where(known, values, 0) * weights) / np.where(mass > 0, mass, np.nan)

    def covariance(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        x, y = x - np.median(x), y - np.median(y)
        return self.mean(x * y) - self.mean(x) * self.mean(y)

    def pearson(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        pairs = (predicted, actual), (predicted, predicted), (actual, actual)
        return correlation(*(self.covariance(*pair) for pair in pairs))

    def r_squared(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        variance = self.covariance(actual, actual)
        return 1 - self.mean(np.square(predicted - actual)) / np.where(variance > 0, variance, np.nan)

    def spearman(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Each resample is ranked afresh, from how often it holds each window."""
        orders = [np.unique(values, return_inverse=True)[1] for values in (predicted, actual)]
        draws = np.empty(len(self._starts))
        for i, (starts, stops) in enumerate(zip(self._starts, self._stops, strict=True)):
            opened, closed = (np.bincount(edges, minlength=2 * self.dates) for edges in (starts, stops))
            times = (opened - closed).cumsum().reshape(2, -1).sum(0)[self.date_of].astype(float)
            tied = [np.bincount(order, times) for order in orders]
            x, y = ((ties.cumsum() - ties / 2)[order] for ties, order in zip(tied, orders, strict=True))
            draws[i] = pearson(x, y, times)
        return draws

    def estimate(self, draws: np.ndarray) -> Estimate:
        value, resampled = float(draws[0]), draws[1:][np.isfinite(draws[1:])]
        if self.dates < self.dates_needed or len(resampled) < 0.9 * RESAMPLES or not math.isfinite(value):
            return Estimate(value, math.nan, math.nan)
        # With few blocks the spread is itself uncertain, and too small. This is to first order the fixed-b critical
        # value for the Bartlett kernel, which a block bootstrap's variance amounts to, over the normal's 1.96.
        widening = 1 + 2.97 * self.block / self.dates / 1.96
        low, high = value + widening * (np.quantile(resampled, [0.025, 0.975]) - value)
        return Estimate(value, min(float(low), value), max(float(high), value))
