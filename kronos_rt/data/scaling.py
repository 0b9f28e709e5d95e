"""Prices to the model's units, and its samples back to valid candles. All arithmetic is float64."""

from typing import NamedTuple

import numpy as np

from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN, VOLUME

CLIP = 5.0  # the model sees nothing further than this many deviations from the mean
ROUNDING = 1e-7  # a column that varies by less, relative to its size, is flat: float32 rounds by about this much


class Statistics(NamedTuple):
    """What a window is normalised with. Leading dimensions, if any, are series."""

    mean: np.ndarray  # [..., 6]
    scale: np.ndarray  # [..., 6]: the population deviation; 0 for a flat column
    lowest: np.ndarray  # [...]: the lowest price


def statistics(values: np.ndarray) -> Statistics:
    """The statistics of finite bars [..., n, 6]."""
    # One layout, so that the sums run in one order however the caller stores its bars.
    columns = np.ascontiguousarray(values.swapaxes(-1, -2), np.float64)
    count, last = columns.shape[-1], columns[..., -1:]
    offsets = columns - last  # exactly 0 for a constant, so its mean is exact
    drift = offsets.sum(-1, keepdims=True) / count
    offsets -= drift
    mean, scale = (last + drift)[..., 0], np.sqrt((offsets * offsets).sum(-1) / count)
    scale[scale <= ROUNDING * np.abs(mean)] = 0
    return Statistics(mean, scale, columns[..., LOW, :].min(-1))


def normalise(values: np.ndarray, stats: Statistics) -> np.ndarray:
    """Bars [..., n, 6] as the model reads them: float32, z-scored and clipped. A flat column is 0."""
    scores = (values - stats.mean[..., None, :]) / np.where(stats.scale > 0, stats.scale, np.inf)[..., None, :]
    return np.minimum(np.maximum(scores, -CLIP), CLIP).astype(np.float32, order="C")


def clipped(values: np.ndarray, stats: Statistics) -> np.ndarray:
    """Which entries of bars [..., n, 6] lie beyond what the model can see."""
    reach = CLIP * np.maximum(stats.scale, ROUNDING * np.abs(stats.mean))
    return np.abs(values - stats.mean[..., None, :]) > reach[..., None, :]


def denormalise(paths: np.ndarray, stats: Statistics) -> np.ndarray:
    """The engine's bars [..., paths, horizon, 6] in the series' own units, and otherwise untouched."""
    bars = paths * stats.scale[..., None, None, :]
    bars += stats.mean[..., None, None, :]
    return bars


def finish_paths(
    paths: np.ndarray, stats: Statistics, last_close: np.ndarray | float, rebuilt_close: np.ndarray | float
) -> np.ndarray:
    """The engine's bars [..., paths, horizon, 6] as valid candles that continue from the last close.

    `rebuilt_close` is the last close as the tokenizer rebuilds it, normalised. Prices are shifted by its error,
    which would otherwise show as a jump at the first bar.
    """
    centre = stats.mean.copy()
    centre[..., :4] += (last_close - (stats.mean[..., CLOSE] + stats.scale[..., CLOSE] * rebuilt_close))[..., None]
    bars = denormalise(paths, stats._replace(mean=centre))

    opens, highs, lows, closes = (bars[..., column] for column in (OPEN, HIGH, LOW, CLOSE))
    np.maximum(highs, np.maximum(opens, closes), out=highs)
    np.minimum(lows, np.minimum(opens, closes), out=lows)
    np.maximum(bars[..., VOLUME:], 0, out=bars[..., VOLUME:])

    # A price that has always been positive stays so: under half its lowest, it bends towards 0 and keeps its order.
    knee = (np.minimum(stats.lowest, last_close) / 2)[..., None, None]
    if ((lows < knee) & (knee > 0)).any():
        prices = bars[..., :4]
        knees = np.broadcast_to(knee[..., None], prices.shape)
        under = (prices < knees) & (knees > 0)
        prices[under] = knees[under] / (2 - prices[under] / knees[under])
    return bars
