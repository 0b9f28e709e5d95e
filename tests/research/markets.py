"""Small markets, and the events that befall them."""

import pandas as pd

from tests.oracle import synthetic_bars

PRICES = ["open", "high", "low", "close"]
SMALL = {"horizon": 4, "lookback": 24, "samples": 4}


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
