"""Known bars, and the check that they were read back."""

import numpy as np
import pandas as pd

from tests.oracle import synthetic_bars

PRICES = ["open", "high", "low", "close"]


def known_bars(rows=40, seed=0, **options):
    """Bars with prices in cents, which every dialect can write exactly."""
    bars = synthetic_bars(rows, seed, **{"start": "2024-01-10", "freq": "D", "price": 1500.0, **options})
    return bars.round(dict.fromkeys([*PRICES, "amount"], 2))


def assert_read(read, bars, volume=True, amount=False):
    assert [time.isoformat() for time in read["timestamp"]] == [time.isoformat() for time in bars["timestamp"]]
    wanted = [*PRICES]
    if volume:
        wanted.append("volume")
    if amount:
        wanted.append("amount")
    assert [name for name in read if name in (*PRICES, "volume", "amount")] == wanted
    np.testing.assert_array_equal(read[wanted], bars[wanted])


def instants(times):
    return pd.DatetimeIndex(times).as_unit("ns").asi8
