import json

import numpy as np
import pandas as pd
import pytest

from kronos_rt import DataError, OptionError
from kronos_rt.research import backtest
from kronos_rt.research.benchmarks import equal_weight_benchmark
from kronos_rt.research.market import Market
from kronos_rt.research.portfolio import Panel, Strategy, trade
from kronos_rt.research.signals import qlib_name
from tests.research.markets import PRICES, SMALL, market, rows_of, split

_ = np.nan


def market_of_days(**stocks):
    """From each stock's (open, close) on each day. None is no bar, and a lone number is a bar at that one price."""
    rows = []
    for symbol, days in stocks.items():
        for day, prices in zip(pd.bdate_range("2024-01-01", periods=len(days)), days, strict=True):
            if isinstance(prices, tuple):
                rows.append((symbol, day, prices[0], max(prices) * 1.01, min(prices) * 0.99, prices[1], 1.0))
            elif prices:
                rows.append((symbol, day, *[prices] * 4, 1.0))
    return pd.DataFrame(rows, columns=["symbol", "timestamp", *PRICES, "volume"])


def panel_of(**stocks):
    whole = Market(market_of_days(**stocks))
    return Panel.of(whole, whole.timeline)


def fills(ledger):
    return [(fill.bar, "ABCD"[fill.symbol], fill.side) for fill in ledger.trades]


def test_a_case_worked_out_by_hand():
    bars = market_of_days(
        A=[(10, 10), (10, 11), (11, 12), (12, 12), (12, 12), (12, 12), (12, 12)],
        B=[(20, 20), (20, 20), (20, 18), (19, 18), (18, 18), (18, 18), (18, 18)],
        C=[(40, 40), (40, 40), (40, 40), 44, (44, 46), (23, 24), (24, 25)],  # locked limit up, and later split in two
        D=[None, None, None, (5, 5), (5, 5), (5, 5), (5, 6)],  # listed late
    )
    bars["adj_close"] = bars["close"].mask((bars["symbol"] == "C") & (bars["close"] > 30), bars["close"] / 2)
    whole = Market(bars)
    panel = Panel.of(whole, whole.timeline)
    signals = np.array(
        [[3, 2, 1, _], [2, 1, 3, _], [2, 1, 3, _], [2, 1, 3, _], [2, 1, 3, 0], [1, 0, 2, 3], [0, 9, 0, 0]]
    )
    ledger = trade(signals, panel, Strategy(top=2, drop=1, hold=2, cost=0.01))

    # Day 1 buys A and B. On day 2 B is too new to sell. On day 3 it goes, but C is locked, so C is bought on day 4.
    assert fills(ledger) == [
        *[(1, "A", "buy"), (1, "B", "buy"), (3, "B", "sell"), (4, "C", "buy"), (6, "A", "sell"), (6, "D", "buy")]
    ]
    a, b = 0.5 / 1.01 / 10, 0.5 / 1.01 / 20
    cash = b * 19 * 0.99
    c, d = cash / 1.01 / 44, a * 12 * 0.99 / 1.01 / 5
    expected = [1, 11 * a + 20 * b, 12 * a + 18 * b, 12 * a + cash, 12 * a + 46 * c, 12 * a + 48 * c, 50 * c + 6 * d]
    np.testing.assert_allclose(ledger.equity, expected, rtol=1e-13)
    traded = [0, 1 / 1.01, 0, 19 * b, 44 * c, 0, 12 * a + 5 * d]
    np.testing.assert_allclose(ledger.turnover, np.divide(traded, 2) / [1, *expected[:-1]], rtol=1e-13)
    assert (ledger.holdings.tolist(), ledger.unfilled) == ([0, 2, 2, 1, 2, 2, 2], 1)
    assert ledger.splits == {(5, 2): pytest.approx(46 * c / expected[4])}

    average = [0, 0.1 / 3, (1 / 11 - 0.1) / 3, 0.1 / 3, 2 / 44 / 3, 1 / 23 / 4, (1 / 24 + 0.2) / 4]
    benchmark = equal_weight_benchmark(whole, whole.timeline, panel, signals)
    np.testing.assert_allclose(benchmark.equity, np.cumprod(np.add(1, average)), rtol=1e-14)


@pytest.mark.parametrize("obstacle", [None, 9.0])
def test_a_holding_that_cannot_be_sold_keeps_its_position(obstacle):
    panel = panel_of(A=[(10, 10), (10, 10), obstacle, (8, 8), (8, 8)], B=[(5, 5)] * 5)
    ledger = trade(np.array([[1, 0], *[[0, 1]] * 4], float), panel, Strategy(1, 1, 1, 0))
    day = 3 if obstacle else 4  # a suspended stock gets no order until it is seen to trade again
    assert fills(ledger) == [(1, "A", "buy"), (day, "A", "sell"), (day, "B", "buy")]
    np.testing.assert_allclose(ledger.equity, [1, 1, 0.9 if obstacle else 1, 0.8, 0.8])


def test_at_most_drop_are_swapped_and_only_for_better():
    panel = panel_of(**dict.fromkeys("ABCD", ((10, 10),) * 5))
    signals = np.array([[4, 3, 2, 1], [1, 2, 3, 4], [1, 2, 3, 4], [1, 3, 3, 4], [0] * 4], float)
    ledger = trade(signals, panel, Strategy(2, 1, 1, 0))
    assert fills(ledger)[2:] == [(2, "A", "sell"), (2, "D", "buy"), (3, "B", "sell"), (3, "C", "buy")]


def test_the_gap_after_a_signal_cannot_be_earned():
    panel = panel_of(A=[(10, 10), (12, 12), (12, 12)], B=[(10, 10)] * 3)
    assert trade(np.array([[1.0, 0]] * 3), panel, Strategy(1, 1, 1, 0)).equity.tolist() == [1, 1, 1]


def test_a_delisted_holding_becomes_cash():
    panel = panel_of(A=[(10, 10), (10, 9)], B=[(10, 10)] * 24)
    ledger = trade(np.array([[1, 0], *[[_, 0]] * 23]), panel, Strategy(1, 1, 5, 0))
    assert fills(ledger) == [(1, "A", "buy"), (21, "A", "delisted"), (22, "B", "buy")]
    assert ledger.equity[-1] == pytest.approx(0.9)


@pytest.fixture(scope="module")
def bars():
    bars = split(market("ABCDE", 70), "A", 50, 0.5)
    return bars.drop([*rows_of(bars, "B", 40, 46), *rows_of(bars, "E", 0, 25)])


def run(rt, bars, **options):
    return backtest(rt, bars, **SMALL | {"top": 2, "drop": 1, "hold": 2, "start": "2024-02-05"} | options)


def test_results_follow_from_the_equity_and_signals_from_the_forecasts(rt, bars):
    result = run(rt, bars)
    frame, found = result.to_frame(), result.results
    excess = (frame["equity"].pct_change() - frame["benchmark"].pct_change())[1:]
    assert found["bars_per_year"] == pytest.approx(261, abs=5)
    assert found["annual_excess_return"].value == pytest.approx(excess.mean() * found["bars_per_year"])
    assert found["information_ratio"].value == pytest.approx(
        excess.mean() / excess.std() * found["bars_per_year"] ** 0.5
    )
    assert found["max_drawdown"] == pytest.approx((frame["equity"] / frame["equity"].cummax() - 1).min())
    assert found["benchmark_max_drawdown"] == pytest.approx(
        (frame["benchmark"] / frame["benchmark"].cummax() - 1).min()
    )
    assert (found["total_return"], found["benchmark_return"]) == tuple(frame[["equity", "benchmark"]].iloc[-1] - 1)
    assert found["excess_return"].value == pytest.approx((frame["equity"] / frame["benchmark"]).iloc[-1] - 1)
    row = next(line for line in str(result).splitlines() if line.startswith("benchmark")).split()
    assert row[1:3] == [f"{found[name]:.2%}" for name in ("benchmark_return", "benchmark_max_drawdown")]
    assert found["turnover"] == pytest.approx(frame["turnover"][2:].mean()) and found["turnover"] > 0
    assert frame[["equity", "benchmark"]].pct_change().abs().max(axis=None) < 0.05

    forecast = rt.forecast(bars, as_of="2024-02-28", preset="price", **SMALL)
    scores = result.signals().loc["2024-02-28", "score"]
    assert scores.index.get_level_values("instrument").tolist() == forecast.symbols == ["A", "C", "D", "E"]
    np.testing.assert_allclose(scores, forecast.mean[..., 3].mean(1) / forecast.last_close - 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", ["2024-04-03", "2024-04-04"])
def test_a_few_days_are_not_annualised(rt, bars, start):
    result = run(rt, bars, start=start)
    assert f"{result.results['total_return']:.2%}" in str(result) and result.outcome == "too few dates"
    assert not any(word in str(result) for word in ("Annual", "year", "nan"))
    assert json.loads(result.to_json(), parse_constant=pytest.fail)["annual_return"] is None


def test_later_bars_change_no_earlier_trade(rt, bars):
    whole, part = run(rt, bars), run(rt, bars, end="2024-02-28")
    assert len(part.trades()) > 4
    pd.testing.assert_frame_equal(whole.trades()[: len(part.trades())], part.trades(), check_exact=True)
    pd.testing.assert_frame_equal(whole.to_frame()[: len(part.timeline)], part.to_frame(), check_exact=True)


def test_holding_the_index_for_nothing_has_no_excess(rt):
    bars = market("A")
    result = run(rt, bars, top=1, cost=0, benchmark=bars)
    assert result.ledger.equity[-1] == pytest.approx(bars["close"][79] / bars["open"][26])
    assert result.results["annual_excess_return"].value == pytest.approx(0, abs=1e-12)
    with pytest.raises(DataError, match="`benchmark` must have bars at 2024-02-06 and at"):
        run(rt, bars, top=1, benchmark=bars[:-1])


def test_signals_are_in_qlibs_form(rt, tmp_path):
    result = run(rt, market(["sz.000001", "600000.SH"], 30), top=1)
    result.save_signals(tmp_path / "pred.parquet")
    result.save_signals(tmp_path / "pred.csv")
    read = pd.read_parquet(tmp_path / "pred.parquet")
    assert (read.index.names, list(read)) == (["datetime", "instrument"], ["score"])
    assert read.index[:2].tolist() == [(pd.Timestamp("2024-02-05"), name) for name in ("SH600000", "SZ000001")]
    text = pd.read_csv(tmp_path / "pred.csv", index_col=[0, 1], parse_dates=["datetime"])
    assert text.index.tolist() == read.index.tolist()
    assert [qlib_name(name) for name in ("AAPL", "600519.SS", "000001.XSHE")] == ["AAPL", "SH600519", "SZ000001"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"top": 6}, "only 5 symbols"),
        ({"hold": 0}, "hold must be"),
        ({"cost": 0.15}, "a fraction"),
        ({"drop": -1}, "drop"),
    ],
)
def test_bad_rules_are_refused(rt, bars, options, words):
    with pytest.raises(OptionError, match=words):
        run(rt, bars, **options)
