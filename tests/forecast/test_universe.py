"""Which symbols are forecast at a common date, and what their notes say of their last bars."""

import pandas as pd
import pytest

from kronos_rt.errors import DataError
from tests.data.bars import PRICES, known_bars

QUICK = {"horizon": 2, "samples": 1, "lookback": 32}


def table(symbols="ABCDE"):
    return pd.concat(
        [known_bars(60, i, freq="B").assign(symbol=name) for i, name in enumerate(symbols)], ignore_index=True
    )


@pytest.mark.parametrize("clean", [True, False])
@pytest.mark.parametrize("date", ["2042-04-02", "2024-05-02"])
def test_a_mistyped_last_date_leaves_out_its_own_symbol(rt, date, clean):
    bars = table()
    bars.loc[59, "timestamp"] = pd.Timestamp(date)
    forecast = rt.forecast(bars, clean=clean, **QUICK)
    assert list(forecast.symbols) == list("BCDE")
    assert forecast.left_out[0].symbol == "A"


def test_one_symbol_that_goes_on_trading_makes_the_others_stale(rt):
    bars = table()
    assert list(rt.forecast(bars[(bars.index < 60) | (bars.index % 60 < 30)], **QUICK).symbols) == ["A"]


@pytest.mark.parametrize("as_of", [None, "2024-05-08"])
def test_a_long_run_of_filler_is_stale(rt, as_of):
    bars = known_bars(120)
    bars.loc[60:, PRICES], bars.loc[60:, "volume"] = bars.loc[59, "close"], 0
    with pytest.raises(DataError, match="stale: nothing has traded since 2024-03-09"):
        rt.forecast(bars, as_of=as_of, **QUICK)


@pytest.mark.parametrize(
    ("freq", "late_by", "as_of", "is_unfinished"),
    [
        ("h", "0h", "20min", True),
        ("h", "0h", "0h", False),
        ("h", "0h", "1h", False),
        ("h", "-25min", None, True),
        ("B", "0h", "11h", True),
        ("B", "11h23min", None, True),
        ("B", "0h", None, False),
        ("W-MON", "0h", "2D", True),
        ("W-MON", "0h", "5D", False),
        ("W-FRI", "0h", "3D", False),
        ("W-FRI", "-2D", None, True),
        ("W-FRI", "-1D", None, False),
        ("MS", "0h", "10D", True),
        ("ME", "-12D", None, True),
    ],
)
def test_an_unfinished_last_bar_is_noted(rt, freq, late_by, as_of, is_unfinished):
    bars = known_bars(60, freq=freq)
    bars.loc[59, "timestamp"] += pd.Timedelta(late_by)
    forecast = rt.forecast(bars, as_of=as_of and bars["timestamp"][59] + pd.Timedelta(as_of), **QUICK)
    assert any("may be unfinished" in note for note in forecast.notes) == is_unfinished


@pytest.mark.parametrize(("freq", "offset"), [("W-MON", "4D"), ("h", "47min")])
def test_the_forecast_after_a_live_row_is_on_the_timetable(rt, freq, offset):
    bars = known_bars(61, freq=freq)
    following = bars["timestamp"][60]
    bars.loc[60, "timestamp"] = bars["timestamp"][59] + pd.Timedelta(offset)
    forecast = rt.forecast(bars, **QUICK)
    assert forecast.to_frame()["timestamp"][0] == following
    assert "merged 1 live row" in forecast.health["reason"][0]


def test_holes_are_noted(rt):
    bars = known_bars(900, freq="5min", start="2024-03-04")
    assert "missing in 1 hole" in rt.forecast(bars.drop(range(820, 892)), **QUICK).notes[-1]
    assert "after a hole of 33 hours" in rt.forecast(bars.drop(range(480, 880)), **QUICK).notes[-1]
