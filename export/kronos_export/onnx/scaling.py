"""`kronos_rt.data.scaling` as ONNX nodes, in float64. That module is the specification, and tests compare the two."""

from typing import NamedTuple

import numpy as np

from kronos_export.onnx.values import Value, concat, maximum, minimum, op, where
from kronos_rt.data.scaling import CLIP, ROUNDING
from kronos_rt.data.series import CLOSE, LOW, VOLUME
from kronos_rt.model.config import BAR_WIDTH


class OnnxStatistics(NamedTuple):
    """`kronos_rt.data.scaling.Statistics`, as a graph's values."""

    mean: Value  # [S, 1, 6]
    scale: Value  # [S, 1, 6]
    lowest: Value  # [S, 1, 1]


def column(values: Value, index: int) -> Value:
    """Return column `index` of the last axis of `values`, and keep that axis."""
    return values.slice(-1, index, index + 1)


def statistics(bars: Value) -> OnnxStatistics:
    """Return the statistics of `bars` [S, lookback, 6]."""
    count, last = bars.size(1).cast(np.float64), bars.slice(1, -1)
    drift = (bars - last).reduce("Sum", 1) / count
    mean, offsets = last + drift, bars - last - drift
    scale = op("Sqrt", (offsets * offsets).reduce("Sum", 1) / count)
    scale = where(scale <= op("Abs", mean) * ROUNDING, 0, scale)
    return OnnxStatistics(mean, scale, column(bars, LOW).reduce("Min", 1))


def normalise(bars: Value, stats: OnnxStatistics) -> Value:
    """Return `bars` as the model reads them: z-scored with `stats`, clipped, and float32."""
    scores = (bars - stats.mean) / where(stats.scale > 0, stats.scale, np.inf)
    return minimum(maximum(scores, -CLIP), CLIP).cast(np.float32)


def last_close_clipped(bars: Value, stats: OnnxStatistics) -> Value:
    """Return whether the last close of `bars` is beyond what the model sees under `stats`, as bool [S]."""
    reach = maximum(stats.scale, op("Abs", stats.mean) * ROUNDING) * CLIP
    return column(op("Abs", bars.slice(1, -1) - stats.mean) > reach, CLOSE).reshape(-1)


def finish_paths(paths: Value, stats: OnnxStatistics, last_close: Value, rebuilt_close: Value) -> Value:
    """Return the decoder's bars as valid candles that continue from the last close.

    Args:
        paths: [S, N, horizon, 6], normalised.
        stats: the history's statistics.
        last_close: [S, 1, 1], as a price.
        rebuilt_close: [S, 1, 1], the last close as the tokenizer rebuilds it, normalised.
    """
    shift = last_close - column(stats.mean + stats.scale * rebuilt_close.cast(np.float64), CLOSE)
    centre = stats.mean + shift * (np.arange(BAR_WIDTH) < VOLUME)  # Only prices are shifted.
    bars = paths.cast(np.float64) * stats.scale.unsqueeze(1) + centre.unsqueeze(1)

    opens, highs, lows, closes, volume_and_amount = bars.split(3, [1, 1, 1, 1, 2])
    highs, lows = maximum(highs, maximum(opens, closes)), minimum(lows, minimum(opens, closes))
    prices = concat([opens, highs, lows, closes], 3)
    # Under half its lowest value, a price that has always been positive bends towards 0 and stays above it.
    knee = (minimum(stats.lowest, last_close) / 2).unsqueeze(1)
    prices = where((prices < knee) & (knee > 0), knee / (op("Neg", prices / knee) + 2), prices)
    return concat([prices, maximum(volume_and_amount, 0)], 3)
