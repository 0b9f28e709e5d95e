"""Each forecast's scores beside the baselines', which see the same history. This is `evaluate`'s work on a shard."""

import zlib

import numpy as np
import pyarrow as pa

from kronos_rt.data.series import CLOSE
from kronos_rt.forecast.calibration import misses
from kronos_rt.research import metrics
from kronos_rt.research.shards import ShardForecasts

MODEL, LAST_CLOSE, RANDOM_WALK, EWMA = "model", "last close", "random walk", "EWMA"
# Two rules that look skilled and need not be. One gains from any rising market. The other calls a return to the
# history's mean, and in a finite sample that correlates with what follows even on a random walk.
ALWAYS_UP, REVERSION = "always up", "reversion"
WALKS = {RANDOM_WALK: metrics.random_walk, EWMA: metrics.ewma_walk}
BANDS = np.array([0.2, 0.4, 0.6, 0.8, 0.9])
BAND = 3  # the one that is reported
_WALKS = 199  # paths of a baseline. The CRPS is the fair one, so having more than the model is no advantage there
_LEVELS = np.concatenate([(1 - BANDS) / 2, (1 + BANDS) / 2])
_RANKS = np.round(_LEVELS * (_WALKS + 1)).astype(int) - 1  # Weibull's quantiles of that many need no interpolation


def score_batch(batch: ShardForecasts) -> pa.Table:
    """A row for each window whose outcome is whole and whose prices are positive, as returns need."""
    forecast, horizon = batch.forecast, batch.forecast.settings.horizon
    histories = [origin.history.values[:, CLOSE] for origin in forecast.inputs]
    positive = np.array([closes.min() > 0 for closes in histories])
    kept = np.flatnonzero(positive & (batch.actual.values[..., :4] > 0).all((1, 2))).tolist()
    if not kept:
        return pa.table({})
    last, bars = forecast.last_close[kept], batch.actual.values[kept, :, :4]
    closes = bars[..., CLOSE]
    columns = {
        "symbol": np.array([forecast.inputs[i].symbol or "" for i in kept]),
        "cutoff": batch.cutoffs[kept],
        "until": batch.actual.instants[kept, -1],
        "splits": np.take(batch.actual.splits, kept),
        "unreliable": ~forecast.reliable[kept],
        "miss": misses(forecast, batch.actual.values[..., CLOSE])[kept],
        "actual return": closes[:, -1] / last - 1,
        "actual volatility": metrics.realised_volatility(closes, last),
        f"{MODEL} return": forecast.expected_return[kept, -1],
        f"{REVERSION} return": np.array([histories[i].mean() for i in kept]) / last - 1,
        f"{MODEL} volatility": forecast.volatility[kept],
        f"{LAST_CLOSE} crps": np.abs(closes / last[:, None] - 1),
    }

    # The paper's price task: the correlation along each window, averaged over open, high, low and close.
    prices, rising = bars.swapaxes(1, 2), np.arange(horizon, dtype=float)
    reverting = columns[f"{REVERSION} return"][:, None, None] * rising
    lines = {MODEL: forecast.mean[kept, :, :4].swapaxes(1, 2), ALWAYS_UP: rising, REVERSION: reverting}
    for name, predicted in lines.items():
        for measure, correlate in {"ic": metrics.pearson, "rank_ic": metrics.spearman}.items():
            columns[f"{name} price_{measure}"] = correlate(predicted, prices).mean(1)

    paths = forecast.paths[kept, :, :, CLOSE].swapaxes(1, 2)
    columns |= _distribution(MODEL, metrics.crps(paths, closes), forecast.quantiles(_LEVELS)[kept], closes, last)
    for name, walk in WALKS.items():
        errors, quantiles, volatility = [], [], []
        for i, actual in zip(kept, closes, strict=True):
            key = forecast.settings.seed, zlib.crc32(repr(forecast.inputs[i].symbol).encode()), int(batch.cutoffs[i])
            walks = walk(histories[i], horizon, _WALKS, np.random.default_rng([part % 2**64 for part in key]))
            volatility.append(metrics.realised_volatility(walks.T, histories[i][-1]).mean())
            walks.sort()
            errors.append(metrics.crps(walks, actual))
            quantiles.append(walks[:, _RANKS])
        columns |= _distribution(name, np.array(errors), np.array(quantiles), closes, last)
        columns[f"{name} volatility"] = np.array(volatility)
    return pa.table({name: _to_arrow(values) for name, values in columns.items()})


def _distribution(
    name: str, errors: np.ndarray, quantiles: np.ndarray, closes: np.ndarray, last: np.ndarray
) -> dict[str, np.ndarray]:
    lows, highs = np.split(quantiles, 2, axis=-1)
    inside = (lows <= closes[..., None]) & (closes[..., None] <= highs)
    return {
        f"{name} crps": errors / last[:, None],
        f"{name} inside": inside[..., BAND],
        f"{name} bands": inside.mean(1),
    }


def _to_arrow(values: np.ndarray) -> pa.Array:
    return pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def to_arrays(table: pa.Table) -> dict[str, np.ndarray]:
    """The scores by name, each [windows] or [windows, n]."""

    def to_numpy(column: pa.Array) -> np.ndarray:
        if pa.types.is_fixed_size_list(column.type):
            return to_numpy(column.flatten()).reshape(len(column), -1)
        return column.to_numpy(zero_copy_only=False)

    return {name: to_numpy(table[name].combine_chunks()) for name in table.column_names}
