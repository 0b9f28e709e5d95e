import numpy as np
import pandas as pd
import pytest

import kronos_rt
from kronos_rt import OptionError
from kronos_rt.research import simulate, simulation
from tests.oracle import COLUMNS, synthetic_bars
from tests.research.markets import PRICES, market


def test_the_first_segment_is_the_forecast_of_the_log_prices(rt):
    bars = synthetic_bars(24)[["timestamp", *PRICES]]
    made, last = simulate(rt, bars, 8, seed=1), bars["close"].iloc[-1]
    bars[PRICES] = np.log(bars[PRICES] / last)
    segment = rt.forecast(bars, 8, preset="synthetic", seed=1, clean=False).paths[0, 0, :, :4]
    np.testing.assert_allclose(made[PRICES], last * np.exp(segment), rtol=1e-9)


def test_a_model_that_repeats_its_history_gives_the_history_again(rt, monkeypatch):
    def repeat(engine, inputs, *_):
        (bars,) = (one.history.values.copy() for one in inputs)
        bars[:, :4] -= bars[0, 0]
        return bars[None, None]

    monkeypatch.setattr(simulation, "sample_paths", repeat)
    bars = synthetic_bars(16)
    made = simulate(rt, bars, 48, horizon=16)[COLUMNS].to_numpy().reshape(3, 16, 6)
    growth = (bars["close"][15] / bars["open"][0]) ** np.arange(1, 4)[:, None, None]
    np.testing.assert_allclose(made, bars[COLUMNS].to_numpy() * growth ** np.array([1, 1, 1, 1, 0, 1]), rtol=1e-9)


@pytest.mark.parametrize("shift", [0, -100])
def test_a_long_chain_neither_freezes_nor_explodes(rt, shift):
    bars = synthetic_bars(24)
    bars[PRICES] += shift
    made = simulate(rt, bars, 2000)
    prices = made[PRICES] if shift else np.log(made[PRICES])
    sizes = pd.DataFrame({"move": prices["close"].diff().abs(), "range": prices["high"] - prices["low"]})
    sizes = sizes.assign(volume=made["volume"], change=made["volume"].diff().abs())
    np.testing.assert_allclose(sizes[-500:].mean(), sizes[:500].mean(), rtol=0.3)
    assert 0.2 < sizes["move"].mean() / (0.5 if shift else 0.005) < 5


def test_a_flat_series_stays_flat(rt):
    assert (simulate(rt, synthetic_bars(24).assign(**dict.fromkeys(PRICES, 1.0)), 20)[PRICES] == 1).all(axis=None)


def test_a_long_run_is_valid_bars_on_the_timetable_at_a_steady_cost(rt, monkeypatch):
    seen, forecast = [], rt.engine.forecast
    monkeypatch.setattr(rt.engine, "forecast", lambda windows, *rest: seen.append(windows) or forecast(windows, *rest))
    bars = market("AB", 40)
    made = simulate(rt, bars, 403, samples=2)
    assert [[len(window.bars) for window in windows] for windows in seen] == [[24] * 4] * 51
    pd.testing.assert_frame_equal(kronos_rt.read_bars(made), made)
    assert (made["high"] == made[PRICES].max(axis=1)).all() and (made["low"] == made[PRICES].min(axis=1)).all()
    assert (made["low"] > 0).all() and (made["volume"] >= 0).all()
    closes = made.pivot(index="timestamp", columns="symbol", values="close")
    assert list(closes) == ["A#0", "A#1", "B#0", "B#1"] and closes.iloc[0].nunique() == 4
    assert closes.index.tolist() == pd.bdate_range("2024-01-01", periods=443)[40:].tolist()
    shorter = simulate(rt, bars[bars["symbol"] == "B"], 13, samples=2)
    np.testing.assert_array_equal(shorter["close"][:13], closes["B#0"][:13])


def test_prices_alone_give_prices_alone(rt):
    assert list(simulate(rt, synthetic_bars(40)[["timestamp", *PRICES]], 3)) == ["timestamp", *PRICES]


@pytest.mark.parametrize(("length", "words"), [(0, "length must be"), (10**8, "at most 20,000,000")])
def test_a_bad_length_is_refused(rt, length, words):
    with pytest.raises(OptionError, match=words):
        simulate(rt, synthetic_bars(40), length)
