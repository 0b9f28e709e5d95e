"""Bars to feed a stream, and the contract that it must keep."""

import numpy as np

from kronos_rt.forecast.sampling import sample_paths
from tests.oracle import synthetic_bars

PRICES = ["open", "high", "low", "close"]


def feed(history=60, later=100, seed=0, **options):
    bars = synthetic_bars(history + later, seed, **options)
    return bars[:history], bars[history:].to_dict("records")


def scaled(bar, factor, names=PRICES):
    return bar | {name: bar[name] * factor for name in names}


def assert_same(ours, theirs):
    """Two forecasts agree to the bit, in their paths, their timestamps and their status."""
    np.testing.assert_array_equal(ours.paths, theirs.paths)
    np.testing.assert_array_equal(ours.instants, theirs.instants)
    assert (ours.reliable.tolist(), ours.stats_age.tolist()) == (theirs.reliable.tolist(), theirs.stats_age.tolist())


def assert_stateless(rt, forecast):
    """A stream's forecast is the stateless one on the same window with the same statistics, to the bit."""
    np.testing.assert_array_equal(forecast.paths, sample_paths(rt.engine, forecast.inputs, forecast.settings))
