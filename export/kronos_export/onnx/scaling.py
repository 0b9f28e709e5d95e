"""`kronos_rt.data.scaling` as ONNX nodes, in float64. That module is the specification, and tests compare the two."""

from typing import NamedTuple

import numpy as np

from kronos_export.onnx.values import Value, concat, maximum, minimum, op, where
from kronos_rt.data.scaling import CLIP, ROUNDING
from kronos_rt.data.series import CLOSE, LOW, VOLUME


class Statistics(NamedTuple):
    mean: Value  # [S, 1, 6]
    scale: Value  # [S, 1, 6]
    lowest: Value  # [S, 1, 1]


def column(values: Value, index: int) -> Value:
    return values.slice(-1, index, index + 1)


def statistics(bars: Value) -> Statistics:
    count, last = bars.size(1).cast(np.float64), bars.slice(1, -1)
    drift = (bars - last).reduce("Sum", 1) / count
    mean, offsets = last + drift, bars - last - drift
    scale = op("Sqrt", (offsets * offsets).reduce("Sum", 1) / count)
    return Statistics(mean, where(scale <= op("Abs", mean) * ROUNDING, 0, scale), column(bars, LOW).reduce("Min", 1))


def normalise(bars: Value, stats: Statistics) -> Value:
    scores = (bars - stats.mean) / where(stats.scale > 0, stats.scale, np.inf)
    return minimum(maximum(scores, -CLIP), CLIP).cast(np.float32)


def last_close_clipped(bars: Value, stats: Statistics) -> Value:
    """bool [S]"""
    reach = maximum(stats.scale, op("Abs", stats.mean) * ROUNDING) * CLIP
    return column(op("Abs", bars.slice(1, -1) - stats.mean) > reach, CLOSE).reshape(-1)


def finish_paths(paths: Value, stats: Statistics, last_close: Value, rebuilt_close: Value) -> Value:
    """Of paths [S, N, horizon, 6], with the two closes as [S, 1, 1]."""
    shift = last_close - column(stats.mean + stats.scale * rebuilt_close.cast(np.float64), CLOSE)
    centre = stats.mean + shift * (np.arange(6) < VOLUME)
    bars = paths.cast(np.float64) * stats.scale.unsqueeze(1) + centre.unsqueeze(1)

    opens, highs, lows, closes, sizes = bars.split(3, [1, 1, 1, 1, 2])
    highs, lows = maximum(highs, maximum(opens, closes)), minimum(lows, minimum(opens, closes))
    prices, knee = concat([opens, highs, lows, closes], 3), (minimum(stats.lowest, last_close) / 2).unsqueeze(1)
    prices = where((prices < knee) & (knee > 0), knee / (op("Neg", prices / knee) + 2), prices)
    return concat([prices, maximum(sizes, 0)], 3)
