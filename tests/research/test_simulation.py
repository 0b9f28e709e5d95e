import numpy as np
import pandas as pd
import pytest

import kronos_rt
from kronos_rt import OptionError
from kronos_rt.research import simulate
from tests.oracle import COLUMNS, synthetic_bars
from tests.research.markets import PRICES, market


def test_each_link_is_the_forecast_from_all_that_came_before(rt):
    bars = synthetic_bars(40)
    made = simulate(rt, bars, 20, seed=1)
    for done in (0, 8, 16):
        so_far = pd.concat([bars, made[:done]])
        link = rt.forecast(so_far, 8, preset="synthetic", seed=1, clean=False).paths[0, 0]
        np.testing.assert_array_equal(made[COLUMNS][done : done + 8], link[: 20 - done])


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
