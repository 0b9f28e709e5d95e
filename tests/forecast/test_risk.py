"""Risk figures, on paths that are small enough to work out exactly."""

from dataclasses import replace

import numpy as np
import pytest

from kronos_rt import OptionError
from tests.data.bars import PRICES
from tests.oracle import synthetic_bars

# Each path has two bars of open, high, low and close, after a last close of 100.
PATHS = [
    [[100, 101, 99, 100], [100, 102, 98, 101]],  # touches neither 95 nor 108
    [[100, 100, 95, 96], [96, 97, 90, 91]],  # touches 95 exactly
    [[100, 109, 100, 107], [107, 112, 106, 111]],  # the high side alone
    [[100, 100, 94, 99], [99, 110, 99, 104]],  # low, then high
    [[100, 108, 100, 103], [103, 103, 80, 82]],  # high, then low
    [[100, 110, 93, 100], [100, 100, 97, 98]],  # both within one bar
    [[100, 104, 99, 104], [109, 109, 92, 94]],  # opens beyond the high side, then falls through the low one
    [[100, 101, 96, 97], [94, 115, 94, 113]],  # opens beyond the low side, then rises through the high one
    [[100, 103, 100, 102], [102, 106, 101, 105]],  # neither
]


def forecast_of(rt, last_close=100.0, shift=0.0, **options):
    bars = synthetic_bars(30)
    bars[PRICES] += last_close - bars["close"].iloc[-1]
    bars.loc[29, "close"] = last_close
    forecast = rt.forecast(bars, 2, samples=9, independent=True, clean=False, **options)
    forecast.paths[0, ..., :4] = np.array(PATHS) + shift
    return forecast


def chances(row):
    return [round(9 * row[f"prob_{name}"], 9) for name in ("stop", "target", "stop_first", "target_first")]


def test_a_long_position(rt):
    row = forecast_of(rt).risk(stop=-0.05, target=0.08, level=0.8, quantiles=[0.1, 0.5, 0.9]).iloc[0]
    assert row["side"] == "long" and chances(row) == [6, 6, 4, 3]
    # The losses are 18%, 9%, 6% and less. The 80% quantile of nine is the second, and their worst fifth is 1.8 paths.
    assert row["value_at_risk"] == pytest.approx(0.09)
    assert row["expected_shortfall"] == pytest.approx((0.18 + 0.8 * 0.09) / 1.8)
    assert row[["highest_q10", "highest_q50", "highest_q90"]].tolist() == pytest.approx([100, 109, 115])
    assert row[["lowest_q10", "lowest_q50", "lowest_q90"]].tolist() == pytest.approx([80, 94, 100])


def test_a_short_position(rt):
    row = forecast_of(rt).risk(stop=0.08, target=-0.05, level=0.8).iloc[0]
    assert row["side"] == "short" and chances(row) == [6, 6, 4, 3]
    assert row["value_at_risk"] == pytest.approx(0.11)
    assert row["expected_shortfall"] == pytest.approx((0.13 + 0.8 * 0.11) / 1.8)


def test_a_negative_price_moves_by_fractions_of_its_size(rt):
    row = forecast_of(rt, last_close=-100.0, shift=-200).risk(stop=-0.05, target=0.08, level=0.8).iloc[0]
    assert chances(row) == [6, 6, 4, 3] and row["value_at_risk"] == pytest.approx(0.09)


def test_a_stop_or_a_target_alone(rt):
    forecast = forecast_of(rt)
    for arguments, columns in [({}, []), ({"stop": -0.1}, ["prob_stop"]), ({"target": -0.1}, ["prob_target"])]:
        frame = forecast.risk(**arguments, level=0.9)
        assert [name for name in frame if name.startswith("prob_")] == columns
        assert (frame[columns] == 2 / 9).all(axis=None)
        assert frame["side"][0] == ("short" if "target" in arguments else "long")


def test_a_level_that_needs_more_paths(rt):
    forecast = forecast_of(rt)
    row = forecast.risk(stop=-0.05).iloc[0]
    assert np.isnan(row["value_at_risk"]) and np.isnan(row["expected_shortfall"]) and row["prob_stop"] == 6 / 9
    assert "with 9 paths, the value at risk at 95% is NaN: that needs `samples` of at least 19" in forecast.notes


def test_the_value_at_risk_of_stratified_paths_is_their_quantile(rt):
    forecast = rt.forecast(synthetic_bars(30), 3)
    row = forecast.risk().iloc[0]
    assert row["value_at_risk"] == pytest.approx(1 - forecast.quantiles(0.05)[0, -1, 0] / forecast.last_close[0])
    assert row["expected_shortfall"] >= row["value_at_risk"]
    calibrated = replace(forecast, correction=lambda _, levels, values: values + 1)
    assert calibrated.risk().equals(forecast.risk())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *(({"stop": value}, "`stop` is a move") for value in (0, -1, -5, 95, np.nan, "5%", True)),
        ({"target": np.inf}, "`target` is a move"),
        ({"stop": 0.05, "target": 0.08}, "opposite signs"),
        *(({"level": value}, "`level` must be") for value in (0.05, 1, 95, None)),
        ({"quantiles": 2}, "quantiles must be"),
    ],
    ids=str,
)
def test_bad_arguments(rt, arguments, words):
    with pytest.raises(OptionError, match=words):
        forecast_of(rt).risk(**arguments)
