"""Backtests of signals that were recorded elsewhere."""

import numpy as np
import pandas as pd
import polars
import pytest

from kronos_rt import DataError, OptionError
from kronos_rt.research import backtest
from tests.research.markets import SMALL, as_signals, market

RULES = {"top": 2, "drop": 1, "hold": 2}
BARS = market(["sz.000001", "600000.SH", "000002", "NA", "@ES#"], 60)


@pytest.fixture(scope="module")
def original(rt):
    return backtest(rt, BARS, seed=7, **SMALL | RULES)


def assert_same_result(again, original):
    pd.testing.assert_frame_equal(again.to_frame(), original.to_frame(), check_exact=True)
    pd.testing.assert_frame_equal(again.trades(), original.trades(), check_exact=True)
    np.testing.assert_equal(again.results | {"seed_deviation": 0}, original.results | {"seed_deviation": 0})
    assert again.verdict == original.verdict


@pytest.mark.parametrize("form", ["parquet", "csv", "tsv", "json", "jsonl"])
def test_a_backtests_own_file_gives_its_result(original, tmp_path, form):
    original.save_signals(tmp_path / f"signals.{form}")
    assert_same_result(backtest(tmp_path / f"signals.{form}", BARS, **RULES), original)


def test_a_backtests_own_frame_gives_its_result_in_any_order_and_shape(original):
    signals = original.signals()
    flat = signals.reset_index().set_axis(["Timestamp", "Symbol", "Signal"], axis=1).sample(frac=1, random_state=0)
    for source in (signals, signals["score"], flat, polars.from_pandas(flat)):
        assert_same_result(backtest(source, BARS, **RULES), original)
    assert str(backtest(signals, BARS, **RULES)).startswith("recorded signals: the top 2 of 5 symbols")


def test_signals_keep_their_bars_when_the_clocks_go_back(rt):
    bars = market("ABC", 60, freq="h", start="2024-11-01 12:00")
    bars["timestamp"] = bars["timestamp"].dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    original = backtest(rt, bars, **SMALL | RULES)
    assert original.signals().index.duplicated().sum() == 3
    assert_same_result(backtest(original.signals(), bars, **RULES), original)

    in_utc = as_signals(original.traded.scores, bars[bars["timestamp"] >= bars["timestamp"][23]])
    in_utc["timestamp"] = in_utc["timestamp"].dt.tz_convert("UTC")
    assert_same_result(backtest(in_utc, bars, **RULES), original)


def test_what_is_ignored_is_said(original):
    signals = original.signals()
    result = backtest(signals.loc[:"2024-02-29"], BARS, start="2024-02-05", samples=4, **RULES)
    assert result.to_frame()["timestamp"].iloc[[0, -1]].tolist() == [
        pd.Timestamp("2024-02-05"),
        BARS["timestamp"].max(),
    ]
    notes = "\n".join(result.notes)
    assert "ignored 10 signals" in notes and "stop at 2024-02-29" in notes and "no use of `samples`" in notes


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda f: f.drop(columns="score"), "named score or signal, and have datetime, instrument"),
        (lambda f: f.drop(columns="instrument"), "named instrument or symbol"),
        (lambda f: f.assign(score="high"), "not a number"),
        (lambda f: f.assign(score=np.nan), "no signal among the bars"),
        (lambda f: f[:0], "no signal among the bars"),
        (lambda f: f.assign(datetime="yesterday"), "'yesterday' is not a timestamp"),
        (lambda f: f.assign(datetime=f["datetime"].mask(f.index == 3)), "NaT is not a timestamp"),
        (lambda f: f.assign(datetime=f["datetime"] + pd.Timedelta("16h")), "no bar is at 2024-02-01 16:00"),
        (lambda f: f.assign(datetime=f["datetime"].dt.tz_localize("UTC")), "the bars' have none"),
        (lambda f: f.replace({"NA": "NB"}), "signals for 'NB', but no bars"),
        (lambda f: pd.concat([f, f[:1]]), "000002 has two signals at 2024-02-01"),
        (lambda f: f[-5:], "no bar to trade on"),
        (lambda f: "absent.csv", "can't read the signals in absent.csv"),
        (lambda f: "kronos-small", "its name must end in"),
    ],
)
def test_bad_signals_name_their_cause(original, change, words):
    with pytest.raises(DataError, match=words):
        backtest(change(original.signals().reset_index()), BARS, **RULES)


def test_neither_a_runtime_nor_signals_is_refused():
    with pytest.raises(OptionError, match="a runtime from `load`, or a frame or file of signals, not None"):
        backtest(None, BARS, **RULES)
