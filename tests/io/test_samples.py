import pandas as pd

from kronos_rt import read_bars
from kronos_rt.io.samples import sample_bars


def test_the_sample_bars_are_what_read_bars_gives():
    bars = sample_bars()
    pd.testing.assert_frame_equal(read_bars(bars), bars)
    assert list(bars) == ["symbol", "timestamp", "open", "high", "low", "close", "volume", "adj_close"]
    assert set(bars["symbol"]) == {"GOOG"}
    assert bars["timestamp"].iloc[[0, -1]].tolist() == [pd.Timestamp("2004-08-19"), pd.Timestamp("2008-10-14")]
