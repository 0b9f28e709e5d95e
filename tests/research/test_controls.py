"""A backtest's controls and its verdict."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from kronos_rt.research import backtest, controls
from kronos_rt.research.market import Market, read_universe
from kronos_rt.research.portfolio import Panel, Portfolios, Strategy, trade
from kronos_rt.research.signals import recorded_signals
from tests.research.markets import SMALL, as_signals, market, market_of, rows_of

RULES = {"top": 3, "drop": 1, "hold": 2}


def returns_of(rng, rows=60, symbols=12):
    """Independent returns with fat tails, around a market that rises."""
    return 0.01 * rng.standard_t(5, (rows, symbols)) + rng.normal(0.002, 0.01, (rows, 1))


def foresight(returns):
    return pd.DataFrame(returns).rolling(3, min_periods=1).sum().shift(-3).fillna(0).to_numpy()


def test_signals_with_no_edge_are_called_better_in_at_most_5_percent_of_trials():
    """With no costs, which would only make it harder. Some signals are new at every bar, and some never change."""
    rng, outcomes, beat_benchmark = np.random.default_rng(0), [], 0
    for _ in range(40):
        bars = market_of(returns_of(rng, 40))
        series = read_universe(bars)
        for lasting in (0, 0.3, 0.7, 0.95, 1):
            scores = lasting * rng.normal(size=12) + (1 - lasting) * rng.normal(size=(40, 12))
            result = backtest(as_signals(scores, bars), series, cost=0, **RULES)
            outcomes.append(result.outcome)
            beat_benchmark += result.results["excess_return"].value > 0
    assert outcomes.count("better") <= 0.05 * len(outcomes)
    assert 80 <= beat_benchmark <= 120 and "too few dates" not in outcomes


@pytest.mark.parametrize(("sign", "outcome", "beaten"), [(1, "better", 100), (-1, "worse", 0)])
def test_foresight_is_better_and_its_opposite_is_worse(sign, outcome, beaten):
    returns = returns_of(np.random.default_rng(1))
    bars = market_of(returns)
    result = backtest(as_signals(sign * foresight(returns), bars), bars, **RULES)
    stored = json.loads(result.to_json())
    assert (result.outcome, stored["outcome"], stored["random_signals"]["beaten"]) == (outcome, outcome, beaten)
    assert all(name in str(result) for name in ("momentum", "reversal", "100 random signals"))


def test_an_edge_that_is_only_momentum_is_not_better():
    returns = returns_of(np.random.default_rng(2)) + np.linspace(-0.01, 0.01, 12)
    bars = market_of(returns)
    closes = bars.pivot(index="timestamp", columns="symbol", values="close")
    result = backtest(as_signals((closes / closes.expanding().mean() - 1).to_numpy(), bars), bars, **RULES)
    assert result.results["excess_return"].low > 0
    np.testing.assert_allclose(result.to_frame()["momentum"], result.ledger.equity)
    assert result.outcome == "no better" and "not clearly ahead of momentum" in result.verdict


def test_portfolios_side_by_side_are_those_traded_alone():
    bars = market("ABCDEF", 50)
    whole = Market(bars.drop([*rows_of(bars, "B", 10, 15), *rows_of(bars, "C", 20)]))
    panel, strategy, rng = Panel.of(whole, whole.timeline), Strategy(**RULES), np.random.default_rng(0)
    signals = np.where(rng.random((5, 50, 6)) < 0.1, np.nan, rng.integers(4, size=(5, 50, 6)))
    together = Portfolios(panel, strategy, 5)
    for bar in range(1, 50):
        together.advance(bar, signals[:, bar - 1])
    assert together.equity.tolist() == [trade(scores, panel, strategy).equity[-1] for scores in signals]


def test_random_signals_pay_the_costs_of_the_real_ones():
    """Where no price moves, the return is the costs."""
    rng, bars = np.random.default_rng(0), market_of(np.zeros((60, 12)))
    for scores in (rng.normal(size=(60, 12)), np.tile(rng.normal(size=12), (60, 1))):
        found = backtest(as_signals(scores, bars), bars, **RULES).results
        assert found["random_signals"]["median_return"] == pytest.approx(found["total_return"], rel=0.1)


@pytest.mark.parametrize("error", [0.3, 3.0])
def test_the_seed_deviation_is_near_that_of_real_seeds(error):
    rng = np.random.default_rng(3)
    bars = market_of(returns_of(rng, 40, 30))
    whole, strategy = Market(bars), Strategy(top=6, drop=2, hold=2)
    panel = Panel.of(whole, whole.timeline)
    seeds = rng.normal(size=(40, 30)) + error * rng.normal(size=(60, 40, 30))
    real = np.std([trade(scores, panel, strategy).equity[-1] for scores in seeds])
    signals = replace(recorded_signals(as_signals(seeds[0], bars), whole, None), errors=np.full((40, 30), error))
    assert controls.run_controls(signals, panel, strategy).seed_deviation == pytest.approx(real, rel=0.35)


def test_the_report_says_how_far_the_seed_moves_the_result(rt):
    def run(**options):
        return backtest(rt, market("ABCDE", 50), **SMALL | RULES | options)

    sampled = run(samples=10)
    assert f"moves the total return by about {sampled.results['seed_deviation']:.2%}" in str(sampled)
    assert sampled.results["seed_deviation"] > 1e-3
    assert run(temperature=0).results["seed_deviation"] == pytest.approx(0, abs=1e-12)
    assert "is not known" in str(run(samples=1))
