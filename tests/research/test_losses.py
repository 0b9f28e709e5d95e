"""A loss stays a loss, from the bars to the printed report, and each gap that was closed is listed."""

import json

import numpy as np
import pandas as pd
import pytest

from kronos_rt.research import backtest
from tests.research.markets import PRICES, SMALL, as_signals, market, rescaled, rows_of, split

NAMES = "ABCDEFGHIJ"


def hold_first(bars, top, **options):
    """Buy the first symbols at the second bar, and keep them."""
    scores = np.tile(-np.arange(bars["symbol"].nunique(), dtype=float), (bars["timestamp"].nunique(), 1))
    return backtest(as_signals(scores, bars), bars, top=top, cost=0, **options)


def true_return(bars, symbols, first=1):
    return (
        np.mean([rows["close"].iloc[-1] / rows["open"].iloc[first] for rows in map(by_symbol(bars).get, symbols)]) - 1
    )


def by_symbol(bars):
    return dict(iter(bars.groupby("symbol")))


@pytest.mark.parametrize("factor", [0.63, 0.5])
def test_a_crash_of_the_whole_market_is_a_loss(rt, factor):
    bars = market(NAMES, 70)
    for name in NAMES:
        bars = split(bars, name, 50, factor)  # The volume rises, as it does in a crash.
    result = backtest(rt, bars, top=10, drop=0, cost=0, start=bars["timestamp"][30], **SMALL)
    assert result.results["total_return"] == pytest.approx(true_return(bars, NAMES, first=31))
    assert result.results["benchmark_max_drawdown"] < factor - 0.98
    assert result.gaps().empty and "gap" not in str(result)


@pytest.mark.parametrize(("freq", "factor"), [("min", 0.88), ("B", 0.62), ("D", 0.5)])
def test_one_symbols_gap_with_no_evidence_of_a_split_is_a_loss(freq, factor):
    bars = rescaled(market("ABC", 70, freq=freq, volatility=0.001), "A", 50, factor)
    result = hold_first(bars, 1)
    assert result.results["total_return"] == pytest.approx(true_return(bars, "A"))
    assert result.results["total_return"] == pytest.approx(factor - 1, abs=0.03)


def test_a_takeover_that_was_missed_counts_in_the_benchmark():
    bars = rescaled(rescaled(market("ABCD", 70), "C", 40, 1.6), "D", 50, 1.6)
    result = hold_first(bars, 2)
    closes = bars.pivot(index="timestamp", columns="symbol", values="close")[1:]
    growth = closes / closes.shift().fillna({name: rows["open"].iloc[1] for name, rows in by_symbol(bars).items()})
    assert result.results["benchmark_return"] == pytest.approx(growth.mean(axis=1).prod() - 1)
    assert result.results["excess_return"].value < -0.2


@pytest.mark.parametrize("evidence", ["adjusted", "adj_close", "peers"])
def test_a_dip_of_three_days_is_no_bad_tick(evidence):
    bars = market("ABCDE", 70)
    for name in "ABCDE" if evidence == "peers" else "A":
        bars.loc[rows_of(bars, name, 40, 43), PRICES] *= 0.6
    if evidence == "adj_close":
        bars["adj_close"] = bars["close"]
    result = hold_first(bars, 1, adjusted=evidence == "adjusted")
    assert result.results["max_drawdown"] == pytest.approx(-0.4, abs=0.04)


def test_each_closed_gap_is_listed_with_its_result_as_a_return():
    bars = split(split(market(NAMES, 90), "A", 40, 0.5), "J", 60, 0.25)
    result, truth = hold_first(bars, 2), hold_first(bars, 2, adjusted=True)
    gaps, printed = result.gaps(), str(result)
    assert gaps[["timestamp", "symbol"]].to_numpy().tolist() == [
        [bars["timestamp"][40], "A"],
        [bars["timestamp"][60], "J"],
    ]
    assert gaps["gap"].tolist() == pytest.approx([-0.5, -0.75], abs=0.01)

    closed, left_open = (one.to_frame()[["equity", "benchmark"]].pct_change() for one in (result, truth))
    assert gaps["benchmark"].tolist() == pytest.approx((left_open - closed)["benchmark"][[40, 60]].tolist())
    assert gaps["portfolio"][0] == pytest.approx((left_open - closed)["equity"][40], abs=0.005)
    assert np.isnan(gaps["portfolio"][1])
    expected = {name: truth.results[name] for name in ("total_return", "benchmark_return")}
    assert json.loads(result.to_json())["with_gaps_as_returns"] == pytest.approx(expected)
    assert "2 gaps taken for a split" in printed and all(evidence in printed for evidence in gaps["evidence"])
    assert (
        "the total return is {total_return:.2%}, and the benchmark's {benchmark_return:.2%}".format(**expected)
        in printed
    )


def test_an_indexs_gap_is_listed_and_one_that_touches_nothing_is_not():
    bars, index = split(market(NAMES, 90), "J", 60, 0.5), split(market(["ETF"], 90), "ETF", 50, 0.5)
    result = hold_first(bars, 2, benchmark=index)
    assert result.gaps()["symbol"].tolist() == ["ETF"] and pd.isna(result.gaps()["portfolio"][0])
    assert result.gap_report.benchmark_return == pytest.approx(true_return(index, ["ETF"]))
    assert result.gap_report.total_return == result.results["total_return"]


def test_an_index_that_falls_with_the_market_has_not_split():
    bars, index = market(NAMES, 90), split(market(["ETF"], 90), "ETF", 50, 0.5)
    for name in NAMES:
        bars = split(bars, name, 50, 0.5)
    assert hold_first(bars, 2, benchmark=index).results["benchmark_return"] == pytest.approx(
        true_return(index, ["ETF"])
    )
