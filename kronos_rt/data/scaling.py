"""Prices to the model's units, and its samples back to valid candles. All arithmetic is float64."""

from typing import NamedTuple

import numpy as np

from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN, VOLUME

CLIP = 5.0  # The model sees nothing further than this many standard deviations from the mean.
ROUNDING = 1e-7  # float32's relative rounding error. A column that varies by less than this counts as constant.


class Statistics(NamedTuple):
    """What a window of bars is normalised with. Leading dimensions, if any, are series.

    Attributes:
        mean: [..., 6], each column's mean.
        scale: [..., 6], each column's population standard deviation; 0 for a constant column.
        lowest: [...], the lowest price.
    """

    mean: np.ndarray
    scale: np.ndarray
    lowest: np.ndarray


def statistics(values: np.ndarray) -> Statistics:
    """Return the statistics of the finite bars `values` [..., n, 6]."""
    # With one memory layout, the sums run in one order however the caller stores its bars.
    columns = np.ascontiguousarray(values.swapaxes(-1, -2), np.float64)
    count, last = columns.shape[-1], columns[..., -1:]
    offsets = columns - last  # These are exactly 0 for a constant column, so its mean is exact.
    mean_offset = offsets.sum(-1, keepdims=True) / count
    offsets -= mean_offset
    mean = (last + mean_offset)[..., 0]
    scale = np.sqrt((offsets * offsets).sum(-1) / count)
    scale[scale <= ROUNDING * np.abs(mean)] = 0
    return Statistics(mean, scale, columns[..., LOW, :].min(-1))


def normalise(values: np.ndarray, stats: Statistics) -> np.ndarray:
    """Return the bars `values` [..., n, 6] as clipped float32 z-scores under `stats`. A constant column is 0."""
    scores = (values - stats.mean[..., None, :]) / np.where(stats.scale > 0, stats.scale, np.inf)[..., None, :]
    return np.minimum(np.maximum(scores, -CLIP), CLIP).astype(np.float32, order="C")


def clipped(values: np.ndarray, stats: Statistics) -> np.ndarray:
    """Return a mask of the entries of `values` [..., n, 6] that lie beyond the clipping limit under `stats`."""
    limit = CLIP * np.maximum(stats.scale, ROUNDING * np.abs(stats.mean))
    return np.abs(values - stats.mean[..., None, :]) > limit[..., None, :]


def denormalise(paths: np.ndarray, stats: Statistics) -> np.ndarray:
    """Return the z-scores `paths` [..., paths, horizon, 6] in the units of `stats`, with no other change."""
    bars = paths * stats.scale[..., None, None, :]
    bars += stats.mean[..., None, None, :]
    return bars


def finish_paths(
    paths: np.ndarray, stats: Statistics, last_close: np.ndarray | float, rebuilt_close: np.ndarray | float
) -> np.ndarray:
    """Turn sampled z-scores into valid candles that continue from the last close.

    Args:
        paths: the engine's normalised bars, [..., paths, horizon, 6].
        stats: the statistics that the history was normalised with.
        last_close: [...], the last close, in the series' units.
        rebuilt_close: [...], the last close as the tokenizer rebuilds it, normalised. Prices are shifted by its
            error, which would otherwise show as a jump at the first bar.

    Returns:
        float64 bars with the shape of `paths`, in the series' units.
    """
    error = last_close - (stats.mean[..., CLOSE] + stats.scale[..., CLOSE] * rebuilt_close)
    centre = stats.mean.copy()
    centre[..., :4] += error[..., None]
    bars = denormalise(paths, stats._replace(mean=centre))

    opens, highs, lows, closes = (bars[..., column] for column in (OPEN, HIGH, LOW, CLOSE))
    np.maximum(highs, np.maximum(opens, closes), out=highs)
    np.minimum(lows, np.minimum(opens, closes), out=lows)
    np.maximum(bars[..., VOLUME:], 0, out=bars[..., VOLUME:])

    # A price that has always been positive stays so. Prices under half of the lowest one are mapped to between 0
    # and that threshold, by a curve that keeps their order.
    threshold = (np.minimum(stats.lowest, last_close) / 2)[..., None, None]
    if ((lows < threshold) & (threshold > 0)).any():
        prices = bars[..., :4]
        thresholds = np.broadcast_to(threshold[..., None], prices.shape)
        under = (prices < thresholds) & (thresholds > 0)
        prices[under] = thresholds[under] / (2 - prices[under] / thresholds[under])
    return bars
