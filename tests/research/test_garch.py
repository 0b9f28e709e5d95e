"""The GARCH(1,1) baseline."""

import sys

import numpy as np
import pytest

import kronos_rt
from kronos_rt.research import evaluate
from kronos_rt.research.garch import garch_walk
from kronos_rt.research.metrics import ewma_walk
from tests.research.markets import market

pytest.importorskip("arch")
OPTIONS = {"horizon": 4, "lookback": 90, "samples": 4, "windows": 3}


@pytest.fixture(scope="module")
def longer(tiny_folder):
    return kronos_rt.load(tiny_folder, max_context=128, threads=1)


def test_paths_have_the_variances_of_a_known_process_after_a_shock():
    omega, alpha, beta = 1e-5, 0.2, 0.7
    rng, variance, returns = np.random.default_rng(0), 1e-4, []
    for shock in [*rng.normal(size=8000), 5.0]:
        returns.append(shock * variance**0.5)
        variance = omega + alpha * returns[-1] ** 2 + beta * variance
    closes = 100 * np.exp(np.cumsum(returns))
    steps = np.diff(np.log(garch_walk(closes, 10, 20_000, rng)), axis=0, prepend=np.log(closes[-1]))
    expected = 1e-4 + (variance - 1e-4) * (alpha + beta) ** np.arange(10)
    np.testing.assert_allclose(steps.var(1), expected, rtol=0.15)
    assert expected[0] > 1.5 * expected[-1]


@pytest.mark.parametrize("closes", [np.full(100, 5.0), 100 + np.arange(20.0) % 3])
def test_a_history_that_cannot_be_fitted_gets_the_ewma_walk(closes):
    garch, ewma = (walk(closes, 3, 5, np.random.default_rng(0)) for walk in (garch_walk, ewma_walk))
    np.testing.assert_array_equal(garch, ewma)


def test_an_evaluation_has_it_where_it_can_and_else_says_why(longer, monkeypatch):
    bars = market("AB", 120)
    report = evaluate(longer, bars, **OPTIONS)
    volatility = next(measure for measure in report.measures if measure.name == "volatility_mae")
    assert list(volatility.leads) == ["random walk", "EWMA", "GARCH"] and "GARCH" in str(report)
    windows = report.window_scores()
    assert (windows["garch_volatility"] / windows["ewma_volatility"]).between(0.5, 2).all()
    assert (windows["garch_volatility"] != windows["ewma_volatility"]).all()
    assert "needs a `lookback` of at least 64" in evaluate(longer, bars, **OPTIONS | {"lookback": 32}).notes[-1]
    assert "GARCH" not in evaluate(longer, bars, garch=False, **OPTIONS).to_json()

    monkeypatch.setitem(sys.modules, "arch", None)
    without = evaluate(longer, bars, **OPTIONS)
    assert "GARCH" not in str(without) and 'pip install ".[garch]"' in without.notes[-1]
