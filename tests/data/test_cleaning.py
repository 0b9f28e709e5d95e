"""Bars that are finite and still wrong."""

import subprocess
import sys

import numpy as np
import pytest

from kronos_rt.data.cleaning import recent_history, stretches
from kronos_rt.data.series import Changes
from kronos_rt.io.readers.reading import to_series
from tests.data.bars import PRICES, known_bars

VALUES = [*PRICES, "volume", "amount"]


def cleaned(bars, lookback=500, **options):
    return recent_history(to_series(bars)[0], lookback, **options)


def unadjusted(bars, at, ratio):
    """As the bars were quoted before a split."""
    quoted = bars.copy()
    quoted.loc[: at - 1, PRICES] *= ratio
    quoted.loc[: at - 1, "volume"] /= ratio
    return quoted


def test_good_bars_are_untouched():
    bars = known_bars(300, volatility=0.04)
    history = cleaned(bars, 100)
    np.testing.assert_array_equal(history.values, bars[VALUES].tail(100))
    assert history.changes == Changes()


@pytest.mark.parametrize("ratio", [2, 10, 0.1, 1.1])
@pytest.mark.parametrize("column", ["Adj Close", "pre_close", "adj_factor"])
def test_a_split_is_adjusted_where_the_data_gives_its_factor(column, ratio):
    bars = known_bars(200)
    factors = np.where(bars.index < 150, 1, ratio)
    given = {
        "Adj Close": 0.9 * bars["close"],
        "adj_factor": factors,
        "pre_close": bars["close"].shift() * ratio / factors,
    }
    history = cleaned(unadjusted(bars, 150, ratio).assign(**{column: given[column]}))
    np.testing.assert_allclose(history.values, bars[VALUES], rtol=1e-12)
    assert history.changes == Changes(adjustments=1)


def test_yesterdays_close_on_intraday_bars_is_no_factor():
    bars = known_bars(200, freq="h")
    history = cleaned(bars.assign(pre_close=bars["close"].shift().groupby(bars.index // 24).transform("first")))
    np.testing.assert_array_equal(history.values, bars[VALUES])


def test_a_bad_close_is_no_split():
    bars = known_bars(200)
    spoilt = bars.assign(pre_close=bars["close"].shift())
    spoilt.loc[100, ["close", "high"]] *= 10
    np.testing.assert_array_equal(cleaned(spoilt).values, bars[VALUES].drop(100))


@pytest.mark.parametrize(("freq", "limit"), [("min", 0.10), ("5min", 0.15), ("h", 0.20), ("D", 0.30)])
def test_the_history_starts_after_a_jump_too_large_for_its_bars(freq, limit):
    bars = known_bars(200, freq=freq, volatility=0.001)
    assert len(cleaned(unadjusted(bars, 150, 1 / (1.01 - limit))).values) == 200
    split = unadjusted(bars, 150, 1 / (0.99 - limit))
    history = cleaned(split)
    np.testing.assert_array_equal(history.values, bars[VALUES][150:])
    assert history.changes.jump == pytest.approx(-limit - 0.01, abs=0.002)
    assert [len(stretch.values) for stretch in stretches(to_series(split)[0])] == [150, 50]
    assert cleaned(split, 40).changes == Changes()
    assert len(cleaned(split, clean=False).values) == 200


@pytest.mark.parametrize("volatility", [0.001, 0.05])
@pytest.mark.parametrize("row", [0, 1, 3, 100, 198])
@pytest.mark.parametrize(
    ("columns", "factor"),
    [
        (PRICES, 10),
        (PRICES, 0.1),
        (["high"], 10),
        (["close"], 10),
        (["open"], 0.1),
        (["low"], 0.1),
        (["low"], 0),
        (VALUES, 0),
        (PRICES, -1),
    ],
)
def test_an_isolated_bad_bar_is_dropped(columns, factor, row, volatility):
    bars = known_bars(200, volatility=volatility)
    spoilt = bars.copy()
    spoilt.loc[row, columns] *= factor
    history = cleaned(spoilt)
    np.testing.assert_array_equal(history.values, bars[VALUES].drop(row))
    assert history.changes == Changes(bad_bars=1)


def test_a_tick_that_closes_one_bar_and_opens_the_next():
    bars = known_bars(200)
    bars.loc[100, ["close", "high"]] *= 10
    bars.loc[101, ["open", "high"]] *= 10
    assert cleaned(bars).changes == Changes(bad_bars=2)


def test_the_last_bar_keeps_its_close_and_loses_a_wild_wick():
    bars = known_bars(200)
    bars.loc[199, "high"] *= 10
    history = cleaned(bars)
    assert history.values[-1, 1] == bars.loc[199, ["open", "close"]].max()
    assert history.changes == Changes(repaired_bars=1)


def test_real_moves_stay():
    crash = unadjusted(known_bars(200), 100, 2)
    crash.loc[100, ["open", "high"]] = crash.loc[99, "close"]  # halved within the bar
    flash = known_bars(200)
    flash.loc[100, "low"] *= 0.6
    penny = known_bars(200)
    penny[PRICES] = np.random.default_rng(0).choice([0.01, 0.02], (200, 1)).repeat(4, 1)
    spread = known_bars(200)
    spread[PRICES] = (spread[PRICES] - spread["close"].median()).round()
    for bars in (crash, flash, penny, spread):
        assert cleaned(bars).changes == Changes()


def test_ticks_are_found_among_negative_prices():
    bars = known_bars(200)
    bars[PRICES] -= 3000
    bars.loc[50, PRICES] *= 10
    bars.loc[100, PRICES] = 0
    assert cleaned(bars).changes == Changes(bad_bars=2)


@pytest.mark.parametrize(("start", "stop"), [(200, 290), (150, 399)])
def test_a_halts_filler_is_dropped_and_the_lookback_reaches_past_it(start, stop):
    bars = known_bars(400)
    bars.loc[start:stop, PRICES], bars.loc[start:stop, "volume"] = bars.loc[start - 1, "close"], 0
    history = cleaned(bars, 120)
    np.testing.assert_array_equal(history.values, bars[bars["volume"] > 0][VALUES].tail(120))
    assert history.changes == Changes(halted_bars=stop - start + 1)


def test_flat_bars_stay_in_a_series_without_volume():
    bars = known_bars(50).assign(open=1.0, high=1.0, low=1.0, close=1.0, volume=0.0)
    assert len(cleaned(bars).values) == len(cleaned(bars.drop(columns="volume")).values) == 50


def test_unknown_volumes_and_amounts_are_filled():
    bars = known_bars(50)
    np.testing.assert_allclose(
        cleaned(bars.drop(columns="amount")).values[:, 5], bars["volume"] * bars[PRICES].mean(axis=1)
    )
    assert not cleaned(bars.drop(columns=["volume", "amount"])).values[:, 4:].any()
    lots = bars.assign(volume=bars["volume"] / 100)
    lots.loc[10, "amount"] = lots.loc[20, "volume"] = np.nan
    history = cleaned(lots)
    assert history.values[10, 5] == pytest.approx(bars.loc[10, "amount"], rel=0.01)
    assert (history.values[20, 4], history.changes) == (lots["volume"].median(), Changes(filled_volumes=1))


def test_the_recent_history_is_the_end_of_the_last_stretch():
    """Training cleans a whole series, and a forecast only its end. They must see the same bars."""
    rng = np.random.default_rng(0)
    bars = unadjusted(known_bars(900, volatility=0.02), 300, 3)
    bars.loc[rng.choice(900, 12), PRICES] *= 10
    bars.loc[rng.choice(900, 12), VALUES] = 0
    (series,) = to_series(bars)
    for end in range(100, 900, 13):
        past = series.cut(0, end)
        np.testing.assert_array_equal(recent_history(past, 64).values, stretches(past)[-1].values[-64:])


def test_the_rules_take_little_from_real_markets(test_data):
    bars = dropped = jumps = 0
    for path in (test_data / "corpus").glob("*.parquet"):
        for series in to_series(path):
            kept = stretches(series)
            bars += len(series.instants)
            dropped += len(series.instants) - sum(len(stretch.instants) for stretch in kept)
            jumps += len(kept) - 1
    assert bars > 1_300_000
    assert (dropped, jumps) == (0, 60)


def test_a_streams_pieces_need_no_pandas():
    code = "import sys, kronos_rt.forecast.result, kronos_rt.data.schedule; sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
