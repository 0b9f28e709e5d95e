"""Confidence intervals by a circular block bootstrap over dates.

The symbols of one date move together, and so do forecasts whose horizons overlap. A resample therefore draws blocks of
whole, successive dates.

Each statistic comes as an array of *draws*: first its value on the real sample, and then its value in each resample.
The same resamples serve every statistic, so the difference of two such arrays is a paired comparison.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kronos_rt.research.metrics import correlation, pearson

RESAMPLES = 1000
MIN_BLOCKS = 5  # With fewer, an interval says more about the blocks than about the market.
# Ten independent normal statistics need 1.43. Much more comes only from one with a very lopsided interval.
_LARGEST_STRETCH = 1.6


class Estimate(NamedTuple):
    """A value and its 95% interval, which is NaN where there are too few dates."""

    value: float
    low: float
    high: float


UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def dates_needed(overlap: int) -> int:
    """Return the fewest dates that give an interval, where the horizons of `overlap` successive dates share a bar."""
    return MIN_BLOCKS * max(_overlap_block(overlap), 3)


def _overlap_block(overlap: int) -> int:
    # A block of three overlaps keeps 89% of the variance that they cause.
    return 3 * (overlap - 1) + 1


class Bootstrap:
    """A fixed set of resamples. Its methods take arrays with a value for each window, and return draws.

    Args:
        dates: each window's date.
        overlap: the number of successive dates whose horizons share a bar.
        seed: the seed of the resamples.

    Attributes:
        dates: the number of distinct dates.
        date_of: the index of each window's date among those.
        block: the number of dates in a block.
        dates_needed: the fewest dates for which `estimate` gives an interval.
    """

    def __init__(self, dates: np.ndarray, overlap: int = 1, seed: int = 0) -> None:
        distinct, self.date_of = np.unique(dates, return_inverse=True)
        self.dates = len(distinct)
        # The cube root of the number of dates allows for dependence that fades more slowly than the overlap's.
        self.block = min(max(_overlap_block(overlap), math.ceil(self.dates ** (1 / 3))), self.dates)
        self.dates_needed = dates_needed(overlap)

        # The blocks' bounds are [draws, blocks], and row 0 is the real sample. A block may wrap past the last date, so
        # the bounds index the dates repeated twice.
        offsets = np.arange(0, self.dates, self.block)
        random_starts = np.random.default_rng(seed).integers(self.dates, size=(RESAMPLES, len(offsets)))
        self._starts = np.vstack([offsets, random_starts])
        self._stops = self._starts + np.minimum(self.block, self.dates - offsets)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Return draws of the sum of `values`."""
        by_date = np.bincount(self.date_of, values, self.dates)
        cumulative = np.insert(np.tile(by_date, 2).cumsum(), 0, 0)
        return (cumulative[self._stops] - cumulative[self._starts]).sum(1)

    def mean(self, values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Return draws of the mean of the finite `values`, weighted by `weights`."""
        finite = np.isfinite(values)
        total_weight = self.total(finite * weights)
        return self.total(np.where(finite, values, 0) * weights) / np.where(total_weight > 0, total_weight, np.nan)

    def covariance(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return draws of the covariance of `x` and `y`."""
        # Centring first keeps the subtraction below from cancelling most of the digits.
        x, y = x - np.median(x), y - np.median(y)
        return self.mean(x * y) - self.mean(x) * self.mean(y)

    def pearson(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Return draws of the correlation of `predicted` and `actual`."""
        return correlation(
            self.covariance(predicted, actual), self.covariance(predicted, predicted), self.covariance(actual, actual)
        )

    def r_squared(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Return draws of the share of the variance of `actual` that `predicted` explains."""
        variance = self.covariance(actual, actual)
        return 1 - self.mean(np.square(predicted - actual)) / np.where(variance > 0, variance, np.nan)

    def spearman(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Return draws of the rank correlation of `predicted` and `actual`. Each resample is ranked again."""
        _, predicted_order = np.unique(predicted, return_inverse=True)
        _, actual_order = np.unique(actual, return_inverse=True)
        draws = np.empty(len(self._starts))
        for draw in range(len(draws)):
            repeats = self._repeats(draw)
            draws[draw] = pearson(_mean_ranks(predicted_order, repeats), _mean_ranks(actual_order, repeats), repeats)
        return draws

    def _repeats(self, draw: int) -> np.ndarray:
        """Return how many times a draw holds each window."""
        opened = np.bincount(self._starts[draw], minlength=2 * self.dates)
        closed = np.bincount(self._stops[draw], minlength=2 * self.dates)
        by_date = (opened - closed).cumsum().reshape(2, -1).sum(0)
        return by_date[self.date_of].astype(float)

    def estimate(self, draws: np.ndarray, stretch: float = 1.0) -> Estimate:
        """Return a statistic's value and 95% interval from its `draws`. `stretch` multiplies the interval's width."""
        value, resampled = float(draws[0]), draws[1:][np.isfinite(draws[1:])]
        if self.dates < self.dates_needed or len(resampled) < 0.9 * RESAMPLES or not math.isfinite(value):
            return Estimate(value, math.nan, math.nan)
        # With few blocks the spread is itself uncertain, and too small, so we widen the interval. A block bootstrap's
        # variance is that of the Bartlett kernel. The factor is that kernel's fixed-b critical value, to first order,
        # divided by the normal distribution's 1.96.
        widening = 1 + 2.97 * self.block / self.dates / 1.96
        low, high = value + stretch * widening * (np.quantile(resampled, [0.025, 0.975]) - value)
        return Estimate(value, min(float(low), value), max(float(high), value))

    def joint_stretch(self, statistics: Sequence[np.ndarray]) -> float:
        """Return the `stretch` at which the intervals of several statistics' draws all hold together 95% of the time.

        This is the max-t method. It allows for the statistics' correlation, so two that agree cost no more than one.
        """
        largest = np.zeros(RESAMPLES)
        for draws in statistics:
            errors = np.nan_to_num(draws[1:] - draws[0])
            low, high = np.quantile(errors, [0.025, 0.975])
            # Each error is measured against the shorter arm of its own interval, which is what gets stretched.
            if (arm := min(-low, high)) > 0:
                largest = np.maximum(largest, np.abs(errors) / arm)
        critical = 1.96 * float(np.clip(np.quantile(largest, 0.95), 1.0, _LARGEST_STRETCH))
        # As in Student's t, the widening for few blocks grows with the square of the critical value.
        return critical / 1.96 * (1 + (critical**2 - 1.96**2) / 6 * self.block / self.dates)


def _mean_ranks(order: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Return each window's rank in a sample that holds it `repeats` times. Ties share their mean rank.

    `order` gives the position of each window's value among the sorted distinct values.
    """
    ties = np.bincount(order, repeats)
    return (ties.cumsum() - ties / 2)[order]
