"""Each forecast's scores beside those of baselines that see the same history. This is `evaluate`'s work on a shard."""

import zlib
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.series import CLOSE
from kronos_rt.forecast.calibration import misses
from kronos_rt.forecast.result import Forecast
from kronos_rt.research import metrics
from kronos_rt.research.garch import garch_walk
from kronos_rt.research.shards import ShardForecasts

# These are the forecasters' names, in reports and in the columns of stored shards.
MODEL, AGAINST = "model", "against"
LAST_CLOSE, RANDOM_WALK, EWMA, GARCH = "last close", "random walk", "EWMA", "GARCH"
# These two baselines can look skilled without being so. The first gains from any rising market. The second predicts a
# return to the history's mean, and in a finite sample that correlates with what follows even on a random walk.
ALWAYS_UP, REVERSION = "always up", "reversion"
WALKS = {RANDOM_WALK: metrics.random_walk, EWMA: metrics.ewma_walk, GARCH: garch_walk}  # These sample paths.

BANDS = np.array([0.2, 0.4, 0.6, 0.8, 0.9])  # The central bands whose coverage is measured.
REPORTED_BAND_INDEX = 3
REPORTED_BAND = BANDS[REPORTED_BAND_INDEX]
_LEVELS = np.concatenate([(1 - BANDS) / 2, (1 + BANDS) / 2])  # The bands' lower quantiles, then their upper ones.

# With this many paths, each of Weibull's quantiles at those levels is one path, and needs no interpolation. The CRPS is
# the fair estimator, so a baseline gains nothing there from having more paths than the model.
_WALK_PATHS = 199
_WALK_RANKS = np.round(_LEVELS * (_WALK_PATHS + 1)).astype(int) - 1

Scores = dict[str, np.ndarray]  # By name, such as "model crps". The first dimension is the window.


def walks_in(scores: Scores) -> list[str]:
    """Return the names of those of `WALKS` that `scores` hold."""
    return [walk for walk in WALKS if f"{walk} crps" in scores]


def score_shard(walks: Sequence[str], shard: ShardForecasts) -> pa.Table:
    """Return a row of scores for each window of `shard` whose bars all came, and whose prices are all above zero.

    `walks` names those of `WALKS` to score beside the model.
    """
    forecast, actual = shard.forecast, shard.actual
    histories = [one.history.values[:, CLOSE] for one in forecast.inputs]
    positive = np.array([history.min() > 0 for history in histories])
    # A bar that never came is NaN, and so is not above zero either.
    kept = np.flatnonzero(positive & (actual.values[..., :4] > 0).all((1, 2))).tolist()
    if not kept:
        return pa.table({})
    histories = [histories[i] for i in kept]
    last_close, prices = forecast.last_close[kept], actual.values[kept, :, :4]
    closes = prices[..., CLOSE]
    reversion_return = np.array([history.mean() for history in histories]) / last_close - 1
    scores = {
        "symbol": np.array([forecast.inputs[i].symbol or "" for i in kept]),
        "cutoff": shard.cutoffs[kept],
        "until": actual.instants[kept, -1],
        "splits": np.take(actual.splits, kept),
        "unreliable": ~forecast.reliable[kept],
        "miss": misses(forecast, actual.values[..., CLOSE])[kept],
        "actual return": closes[:, -1] / last_close - 1,
        "actual volatility": metrics.realised_volatility(closes, last_close),
        f"{MODEL} return": forecast.expected_return[kept, -1],
        f"{REVERSION} return": reversion_return,
        f"{MODEL} volatility": forecast.volatility[kept],
        f"{LAST_CLOSE} crps": np.abs(closes / last_close[:, None] - 1),
    }
    scores |= _price_correlations(forecast.mean[kept, :, :4], reversion_return, prices)

    model_crps = forecast.crps(actual.values[..., CLOSE])[kept]
    scores |= _distribution_scores(MODEL, model_crps, _model_quantiles(forecast)[kept], closes, last_close)
    seeds = [_window_seed(forecast.settings.seed, forecast.inputs[i].symbol, int(shard.cutoffs[i])) for i in kept]
    for baseline in walks:
        scores |= _walk_scores(baseline, histories, seeds, closes, last_close)
    return pa.table({name: _to_arrow(values) for name, values in scores.items()})


def _model_quantiles(forecast: Forecast) -> np.ndarray:
    """Return the quantiles of close at `_LEVELS`, with NaN where there are too few paths."""
    # Asking for those would log a warning about levels that the user never chose.
    asked = forecast.supports(_LEVELS) | (forecast.correction is not None)
    quantiles = np.full((len(forecast.inputs), forecast.settings.horizon, len(_LEVELS)), np.nan)
    if asked.any():
        quantiles[..., asked] = forecast.quantiles(_LEVELS[asked])
    return quantiles


def _price_correlations(mean_prices: np.ndarray, reversion_return: np.ndarray, prices: np.ndarray) -> Scores:
    """Score the paper's price task: the correlation along each window, averaged over open, high, low and close."""
    rising = np.arange(prices.shape[1], dtype=float)
    predictions = {
        MODEL: mean_prices.swapaxes(1, 2),
        ALWAYS_UP: rising,
        REVERSION: reversion_return[:, None, None] * rising,
    }
    actual = prices.swapaxes(1, 2)
    scores = {}
    for forecaster, predicted in predictions.items():
        scores[f"{forecaster} price_ic"] = metrics.pearson(predicted, actual).mean(1)
        scores[f"{forecaster} price_rank_ic"] = metrics.spearman(predicted, actual).mean(1)
    return scores


def _window_seed(seed: int, symbol: str | None, cutoff: int) -> list[int]:
    """Return a seed that depends on the window alone, so that its scores are the same in any shard."""
    return [part % 2**64 for part in (seed, zlib.crc32(repr(symbol).encode()), cutoff)]


def _walk_scores(
    baseline: str, histories: list[np.ndarray], seeds: list[list[int]], closes: np.ndarray, last_close: np.ndarray
) -> Scores:
    """Sample one of `WALKS` from each history, and score it against the actual closes."""
    crps, quantiles, volatility = [], [], []
    for history, seed, actual in zip(histories, seeds, closes, strict=True):
        paths = WALKS[baseline](history, len(actual), _WALK_PATHS, np.random.default_rng(seed))
        volatility.append(metrics.realised_volatility(paths.T, history[-1]).mean())
        paths.sort()
        crps.append(metrics.crps(paths, actual))
        quantiles.append(paths[:, _WALK_RANKS])
    scores = _distribution_scores(baseline, np.array(crps), np.array(quantiles), closes, last_close)
    return scores | {f"{baseline} volatility": np.array(volatility)}


def _distribution_scores(
    forecaster: str, crps: np.ndarray, quantiles: np.ndarray, closes: np.ndarray, last_close: np.ndarray
) -> Scores:
    lows, highs = np.split(quantiles, 2, axis=-1)
    inside = (lows <= closes[..., None]) & (closes[..., None] <= highs)  # [windows, horizon, bands]
    # A band that is too wide for so few paths is NaN. It is not scored, since it would count as a miss.
    inside = np.where(np.isnan(lows + highs), np.nan, inside)
    return {
        f"{forecaster} crps": crps / last_close[:, None],
        f"{forecaster} inside": inside[..., REPORTED_BAND_INDEX],
        f"{forecaster} bands": inside.mean(1),
    }


def _to_arrow(values: np.ndarray) -> pa.Array:
    return pa.array(values) if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _to_numpy(column: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(column.type):
        return _to_numpy(column.flatten()).reshape(len(column), -1)
    return column.to_numpy(zero_copy_only=False)


def to_arrays(table: pa.Table) -> Scores:
    """Return the columns of a `table` from `score_shard` by name, each as [windows] or [windows, n]."""
    return {name: _to_numpy(table[name].combine_chunks()) for name in table.column_names}


def paired(scores: Scores, others: Scores) -> Scores:
    """Return the windows of `scores` that `others` has too, with that second model's scores under `AGAINST`."""
    own_windows, other_windows = (pd.MultiIndex.from_arrays([one["symbol"], one["cutoff"]]) for one in (scores, others))
    matches = other_windows.get_indexer(own_windows)
    both = {name: values[matches >= 0] for name, values in scores.items()}
    for name, values in others.items():
        if name.startswith(f"{MODEL} "):
            both[AGAINST + name.removeprefix(MODEL)] = values[matches[matches >= 0]]
    return both
