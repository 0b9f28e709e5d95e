"""Small markets, and the events that befall them."""

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.io.readers.reading import to_series
from kronos_rt.research import shards
from tests.oracle import synthetic_bars

PRICES = ["open", "high", "low", "close"]
SMALL = {"horizon": 4, "lookback": 24, "samples": 10}
LIVE = {"horizon": 2, "lookback": 24, "samples": 10}


def market(symbols="ABC", rows=80, freq="B", **options):
    frames = [synthetic_bars(rows, i, freq=freq, **options).assign(symbol=name) for i, name in enumerate(symbols)]
    return pd.concat(frames, ignore_index=True)


def rows_of(bars, symbol, start, stop=None):
    return bars.index[bars["symbol"] == symbol][start:stop]


def rescaled(bars, symbol, row, factor):
    """Prices times `factor` from a row on, as after a split."""
    bars = bars.copy()
    bars.loc[rows_of(bars, symbol, row), PRICES] *= factor
    return bars


def split(bars, symbol, row, factor):
    """A split that the volume bears out."""
    bars = rescaled(bars, symbol, row, factor)
    bars.loc[rows_of(bars, symbol, row), "volume"] /= factor
    return bars


def market_of(returns):
    """Daily bars with these log returns [rows, symbols], each of which opens at the close before."""
    closes = 100 * np.exp(returns.cumsum(0))
    opens = closes / np.exp(returns)
    prices = opens, 1.001 * np.maximum(opens, closes), 0.999 * np.minimum(opens, closes), closes
    names = [f"S{i:02}" for i in range(returns.shape[1])]
    index = pd.MultiIndex.from_product(
        [names, pd.bdate_range("2024-01-01", periods=len(returns))], names=["symbol", "timestamp"]
    )
    columns = {name: values.T.ravel() for name, values in zip(PRICES, prices, strict=True)}
    return pd.DataFrame(columns, index).assign(volume=1000.0).reset_index()


def as_signals(scores, bars):
    """Scores [rows, symbols] as recorded signals, for `bars` whose symbols all have every row."""
    return bars[["timestamp", "symbol"]].assign(score=scores.T.ravel())


def jumpy_market():
    """Two symbols in a time zone, with a fall inside a bar, a split, a bad print and a holiday."""
    bars = split(rescaled(market("AB", 151), "A", 90, 0.8), "B", 110, 0.5)
    bars.loc[90, ["open", "high"]] = bars["close"][89]
    bars.loc[rows_of(bars, "B", 80, 81), ["low", "close"]] = 1.0
    bars["timestamp"] = bars["timestamp"].dt.tz_localize("America/New_York")
    return bars[bars["timestamp"] != bars["timestamp"][70]].reset_index(drop=True)


def streamed_paths(rt, bars, first, **options):
    """A real stream's paths [symbols, cutoffs, samples, horizon, 6] and ages, from the row `first` on, bar by bar."""
    stream = rt.stream(bars[bars["timestamp"] < bars["timestamp"][first]], **options)
    later = bars[bars["timestamp"] >= bars["timestamp"][first]].sort_values("timestamp", kind="stable")
    forecasts = [stream.update(**bar) for bar in later.to_dict("records")]
    shape = -1, len(stream.symbols)
    paths = np.array([forecast.paths[0] for forecast in forecasts])
    ages = np.array([forecast.stats_age[0] for forecast in forecasts])
    return paths.reshape(shape + paths.shape[1:]).swapaxes(0, 1), ages.reshape(shape).T


def paths_table(shard):
    return pa.table({"path": shard.forecast.paths.ravel()})


def give_foresight(monkeypatch, bars, sight_by_engine):
    """Make each engine forecast the moves that really follow, times its sight."""
    known = {series.symbol: series for series in to_series(bars)}

    def peek(engine, inputs, settings, *_):
        ahead = [(known[one.symbol], known[one.symbol].instants.searchsorted(one.future)) for one in inputs]
        truth = np.array([np.array(series.columns).T.take(rows, 0, mode="clip") for series, rows in ahead])[:, None]
        last = np.array([one.last_close for one in inputs])[:, None, None, None]
        spread = np.linspace(0.9999, 1.0001, settings.samples)[:, None, None]
        return (last + sight_by_engine[engine] * (truth - last)) * spread

    monkeypatch.setattr(shards, "sample_paths", peek)
