"""The default lookback, and forecasts that no lookback mends."""

import numpy as np
import pandas as pd
import pytest

import kronos_rt


@pytest.fixture(scope="module")
def demo():
    return kronos_rt.load("demo", backend="cpu", threads=1)


def bars_of(returns):
    closes = 100 * np.exp(np.cumsum(returns))
    opens = np.r_[100, closes[:-1]]
    prices = {"open": opens, "high": np.maximum(opens, closes), "low": np.minimum(opens, closes), "close": closes}
    return pd.DataFrame({"timestamp": pd.date_range("2022-01-01", periods=len(closes)), **prices, "volume": 1e3})


def noise(count, size=0.02):
    return np.random.default_rng(0).normal(0, size, count)


def width(forecast):
    low, high = forecast.quantiles([0.1, 0.9])[0, 0]
    return (high - low) / forecast.last_close[0]


def test_after_a_long_fall_the_window_is_shortened_until_the_moves_show(demo):
    bars = bars_of(noise(600) - np.r_[np.zeros(150), np.full(200, 0.016), np.zeros(250)])
    chosen, explicit = demo.forecast(bars, 1, samples=200), demo.forecast(bars, 1, samples=200, lookback=511)
    assert chosen.reliable[0] and chosen.health["bars"][0] == 255 and "lookback is 255" in chosen.notes[-1]
    assert width(chosen) < 2 * 2.56 * 0.02 < width(explicit)  # twice the true band
    assert not explicit.reliable[0] and "too small" in explicit.health["reason"][0]
    np.testing.assert_array_equal(chosen.paths, demo.forecast(bars, 1, samples=200, lookback=255).paths)


def test_an_ordinary_history_keeps_its_whole_window(demo):
    forecast = demo.forecast(bars_of(noise(600)), 8, samples=2)
    assert forecast.reliable[0] and forecast.health["bars"][0] == 504 and len(forecast.notes) == 1


def test_a_crash_gets_a_window_with_room_to_fall_or_is_unreliable(demo):
    calm = np.diff(0.01 * np.sin(np.arange(601) / 5))
    slide = bars_of(np.r_[calm, np.full(60, -0.002)])
    assert not demo.forecast(slide, 24, samples=2, lookback=488).reliable[0]
    assert demo.forecast(slide, 24, samples=2).reliable[0]
    crash = demo.forecast(bars_of(np.r_[calm, np.full(4, -0.009)]), 24, samples=2)
    assert not crash.reliable[0] and not crash.clipped[0] and "limit" in crash.health["reason"][0]


def test_a_lookback_past_the_context_is_cut_to_it(demo, caplog):
    bars = bars_of(noise(900))
    longer, fitting = (demo.forecast(bars, 2, samples=2, lookback=lookback) for lookback in (900, 512))
    np.testing.assert_array_equal(longer.paths, fitting.paths)
    assert caplog.messages == ["lookback 900 is cut to the model's context of 512 bars"]
    np.testing.assert_array_equal(demo.embed(bars, lookback=900), demo.embed(bars))


def test_real_falls(demo, test_data):
    daily = pd.read_parquet(test_data / "corpus" / "crypto_binance_1d.parquet").query("symbol == 'SOLUSDT'")
    days = pd.date_range("2022-12-01", "2023-02-28", freq="3D")
    assert np.median([width(demo.forecast(daily, 1, as_of=day, samples=100)) for day in days]) < 0.25
    bars = pd.read_parquet(test_data / "corpus" / "crypto_binance_5m.parquet").query("symbol == 'BTCUSDT'")
    assert not demo.forecast(bars, as_of="2024-08-05T01:00", samples=2).reliable[0]
