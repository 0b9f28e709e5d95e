"""A split is never a return, and a real move always is."""

import numpy as np
import pytest

from kronos_rt.io.readers.reading import to_series
from kronos_rt.research.market import Market
from kronos_rt.research.outcomes import infer_price_limit
from tests.research.markets import PRICES, market, rescaled, rows_of

ROW = 40


def returns(bars, **options):
    closes = Market(bars, **options).symbols[0].outcomes.values()[:, 3]
    return closes[1:] / closes[:-1] - 1


@pytest.fixture
def plain():
    """With no gap at the row of the event, so that closing one loses nothing."""
    bars = market("A")
    bars.loc[ROW, "open"] = bars["close"][ROW - 1]
    return bars


@pytest.mark.parametrize("factor", [0.1, 0.5, 2 / 3, 10])
def test_a_jump_with_no_factor_is_closed(plain, factor):
    np.testing.assert_allclose(returns(rescaled(plain, "A", ROW, factor)), returns(plain), atol=1e-12)


@pytest.mark.parametrize("column", ["adj_close", "pre_close"])
def test_the_datas_own_factor_takes_out_a_small_split_and_confirms_a_crash(plain, column):
    plain = rescaled(plain, "A", 60, 0.6)
    split = rescaled(plain, "A", ROW, 0.9)
    if column == "adj_close":
        split[column] = plain["close"] * 0.9
    else:
        split[column] = split["close"].shift() * np.where(split.index == ROW, 0.9, 1)
    np.testing.assert_allclose(returns(split), plain["close"].pct_change()[1:], atol=1e-12)
    assert returns(split)[59] < -0.39


@pytest.mark.parametrize("options", [{"adjusted": True}, {"clean": False}])
def test_adjusted_prices_are_taken_as_they_are(plain, options):
    assert returns(rescaled(plain, "A", ROW, 0.5), **options)[ROW - 1] < -0.49


def test_a_fall_past_the_price_limit_is_a_split_unless_the_symbols_limit_is_wider(plain):
    bonus = rescaled(plain, "A", ROW, 1 / 1.2)
    np.testing.assert_allclose(returns(bonus, price_limit=0.1), returns(plain), atol=1e-12)
    assert returns(bonus)[ROW - 1] < -0.15
    assert returns(rescaled(plain, "A", ROW, 0.9), price_limit=0.1)[ROW - 1] < -0.09
    assert returns(rescaled(bonus, "A", 20, 1.18), price_limit=0.1)[ROW - 1] < -0.15


def test_a_price_limit_is_inferred_only_where_closes_pile_up_at_it():
    bars = market("ABCDEF", 400, volatility=0.04)
    assert infer_price_limit(to_series(bars)) == 0
    for symbol in "ABCDEF":
        rows = rows_of(bars, symbol, 0)
        gains = bars["close"][rows].pct_change().fillna(0).clip(-0.1, 0.1)
        bars.loc[rows, PRICES] = np.outer(100 * (1 + gains).cumprod(), np.ones(4))
    assert infer_price_limit(to_series(bars)) == 0.1


def test_actual_bars_are_on_the_basis_of_their_cutoff(rt, plain):
    split = rescaled(plain, "A", ROW, 0.5)
    split.loc[ROW:, "volume"] *= 2
    options = {"horizon": 4, "lookback": 20, "samples": 1, "windows": 1}
    across = rt.walk_forward(split[: ROW + 2], **options)
    np.testing.assert_allclose(across[["actual_close", "actual_volume"]], plain[["close", "volume"]][ROW - 2 : ROW + 2])
    np.testing.assert_array_equal(rt.walk_forward(split, **options)["actual_close"], split["close"][-4:])


def test_a_bad_print_is_no_outcome(plain):
    printed = plain.copy()
    printed.loc[ROW, PRICES] = 1.0
    np.testing.assert_allclose(returns(printed), plain["close"].drop(ROW).pct_change()[1:])


def test_no_real_chinese_stock_falls_past_its_limit(test_data):
    stocks = Market(test_data / "corpus" / "cn_csi300_1d_2017_2020.parquet")
    assert stocks.price_limit == 0.1
    assert Market(test_data / "corpus" / "us_stocks_1d.parquet").price_limit == 0
    bars = [symbol.outcomes.values() for symbol in stocks.symbols if not symbol.name.startswith("sh.688")]
    assert min((values[1:, 0] / values[:-1, 3]).min() for values in bars) > 0.89
