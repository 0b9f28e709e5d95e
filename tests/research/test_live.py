"""With `live`, a study's forecasts are those of a stream."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kronos_rt import OptionError
from kronos_rt.research import backtest, evaluate, shards
from kronos_rt.research.study import Study
from tests.oracle import COLUMNS, synthetic_bars
from tests.research.markets import LIVE, PRICES, jumpy_market, market, paths_table, streamed_paths

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.mark.parametrize("options", [LIVE, {"samples": 2, "seed": 5, "calendar": "XNYS"}])
def test_paths_are_a_streams_to_the_bit_through_renewals_and_jumps(rt, monkeypatch, options):
    monkeypatch.setattr(shards, "SHARD_WINDOWS", 37)
    bars = jumpy_market()
    expected, ages = streamed_paths(rt, bars, 60, **options)
    assert (ages == 0).any() and (np.diff(ages) < 0).sum() > 20  # Only a jump gives statistics of age 0.

    study = Study(rt, bars, live=True, start=bars["timestamp"][60], **options)
    table, _ = study.run(study.cutoff_positions(step=1, ahead=0), "paths", paths_table)
    np.testing.assert_array_equal(table["path"].to_numpy(), expected.ravel())


def test_a_step_only_chooses_among_the_streams_forecasts(rt):
    bars = jumpy_market()
    every, some = (rt.walk_forward(bars, live=True, step=step, **LIVE) for step in (1, 7))
    chosen = every[every["cutoff"].isin(some["cutoff"])].reset_index(drop=True)
    pd.testing.assert_frame_equal(some, chosen, check_exact=True)
    assert not np.allclose(some["close"][:20], rt.walk_forward(bars, step=7, **LIVE)["close"][:20], rtol=1e-9)


def test_a_backtest_trades_the_streams_signals(rt):
    bars = market("AB", 60)
    result = backtest(rt, bars, top=1, live=True, start=bars["timestamp"][40], **LIVE)
    paths, _ = streamed_paths(rt, bars, 40, preset="price", **LIVE)
    last_closes = bars["close"].to_numpy().reshape(2, -1)[:, 40:]
    expected = paths[..., 3].mean((2, 3)) / last_closes - 1
    np.testing.assert_allclose(result.signals()["score"].unstack().T, expected, atol=1e-14)
    assert "a stream's signals" in str(result)


def test_a_live_calibration_applies_to_a_stream(rt):
    bars = market("AB", 120)
    days = bars["timestamp"]
    calibration = evaluate(rt, bars, live=True, end=days[79], samples=10).calibration()
    walked = rt.walk_forward(bars, live=True, calibration=calibration, windows=1, samples=10)
    stream = rt.stream(bars[days <= days[100]], calibration=calibration, samples=10)
    frame = stream.update_many(bars[(days > days[100]) & (days <= days[118])]).to_frame()
    pd.testing.assert_frame_equal(walked[frame.columns], frame, check_exact=True)
    plain = rt.walk_forward(bars, live=True, windows=1, samples=10)
    assert (walked["close_q90"] != plain["close_q90"]).all()


def test_a_lookback_that_no_stream_can_have_is_refused(rt):
    with pytest.raises(OptionError, match="in a stream"):
        rt.walk_forward(market(), live=True, horizon=8, lookback=32)


@pytest.mark.parametrize(("zone", "columns"), [(None, COLUMNS), ("America/New_York", PRICES)])
def test_the_backtrader_example_gives_the_live_signals(rt, tiny_folder, tmp_path, monkeypatch, capsys, zone, columns):
    pytest.importorskip("backtrader")
    bars = synthetic_bars(200, freq="5min")[["timestamp", *columns]]
    bars["timestamp"] = bars["timestamp"].dt.tz_localize(zone)
    bars.to_parquet(tmp_path / "bars.parquet")
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("backtrader_stream")
    signals = example.run(tmp_path / "bars.parquet", tiny_folder)[:-1]  # The last bar has no outcome to walk to.

    walked = rt.walk_forward(bars, live=True, windows=99, **example.OPTIONS)
    assert signals.index.tolist() == walked["cutoff"].tolist()
    np.testing.assert_array_equal(signals, walked["expected_return"])
    assert "total return" in capsys.readouterr().out
