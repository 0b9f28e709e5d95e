"""A split is never a return, and a real move always is."""

import numpy as np
import pytest

from kronos_rt.research.market import Market
from tests.research.markets import PRICES, market, rescaled, rows_of

ROW = 40


def closed_gaps(found):
    return [gap for symbol in found.symbols for gap in symbol.outcomes.gaps]


def returns(bars, **options):
    closes = Market(bars, **options).symbols[0].outcomes.values()[:, 3]
    return closes[1:] / closes[:-1] - 1


@pytest.fixture
def plain():
    """With no gap at the row of the event, so that closing one loses nothing."""
    bars = market("A")
    bars.loc[ROW, "open"] = bars["close"][ROW - 1]
    return bars


def moved(bars, symbols, factor, volume=1.0, stop=None):
    """The prices of `symbols` times `factor` from ROW on, and their volumes times `volume`."""
    bars = bars.copy()
    for symbol in symbols:
        bars.loc[rows_of(bars, symbol, ROW, stop), PRICES] *= factor
        bars.loc[rows_of(bars, symbol, ROW, stop), "volume"] *= volume
    return bars


@pytest.mark.parametrize(
    ("factor", "ratio"), [(0.1, "10-for-1"), (0.5, "2-for-1"), (2 / 3, "3-for-2"), (10, "1-for-10")]
)
def test_a_usual_ratio_that_the_volume_bears_out_is_closed_and_listed(factor, ratio):
    bars = market("ABC").assign(volume=1e4)
    split = moved(bars, "A", factor, 1 / factor)
    np.testing.assert_allclose(returns(split), returns(bars), atol=1e-12)
    found = Market(split)
    (gap,) = closed_gaps(found)
    assert gap[:3] == ("A", bars["timestamp"][ROW].value, pytest.approx(factor - 1))
    assert ratio in gap.evidence
    left_open = found.symbols[0].outcomes.with_gaps_as_returns()
    np.testing.assert_allclose(left_open.values()[:, 3], split["close"][:80])
    assert not left_open.gaps


@pytest.mark.parametrize(
    ("freq", "symbols", "factor", "volume"),
    [
        ("B", "ABCDEFGHIJ", 0.63, 1),
        ("B", "ABCDEFGHIJ", 0.5, 2),  # the whole market
        ("B", "AB", 1.6, 1),
        ("B", "A", 0.62, 1 / 0.62),  # no usual ratio
        ("B", "A", 0.5, 1),
        ("B", "A", 0.5, 15),  # a panic
        ("B", "A", 0.5, np.nan),
        ("D", "A", 0.5, 2),  # a market that never closes
        ("min", "A", 0.88, 1),
        ("min", "A", 0.5, 2),  # inside a session
    ],
)
def test_any_other_gap_is_a_return(freq, symbols, factor, volume):
    bars = moved(market("ABCDEFGHIJ", freq=freq).assign(volume=1e4), symbols, factor, volume)
    assert not closed_gaps(Market(bars))
    np.testing.assert_allclose(returns(bars), bars["close"][:80].pct_change()[1:], atol=1e-12)


@pytest.mark.parametrize(
    ("symbols", "options", "has_adj_close"), [("AB", {}, False), ("A", {"adjusted": True}, False), ("A", {}, True)]
)
def test_a_dip_with_other_evidence_is_no_bad_tick(symbols, options, has_adj_close):
    dip = moved(market("ABCDE"), symbols, 0.6, stop=ROW + 3)
    if has_adj_close:
        dip["adj_close"] = dip["close"]
    np.testing.assert_allclose(returns(dip, **options), dip["close"][:80].pct_change()[1:], atol=1e-12)


def test_an_index_is_judged_beside_its_market():
    index = moved(market("I"), "I", 0.6, stop=ROW + 3)
    assert len(returns(index)) == 76
    assert len(returns(index, peers=Market(moved(market("ABC"), "ABC", 0.6, stop=ROW + 3)))) == 79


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
    assert [gap[2:] for gap in closed_gaps(Market(split))] == [(pytest.approx(-0.1), "the data's own factor")]


@pytest.mark.parametrize("options", [{"adjusted": True}, {"clean": False}])
def test_adjusted_prices_are_taken_as_they_are(plain, options):
    assert returns(moved(plain, "A", 0.5, 2), **options)[ROW - 1] < -0.49


def test_a_fall_past_the_price_limit_is_a_split_unless_the_symbols_limit_is_wider(plain):
    bonus = rescaled(plain, "A", ROW, 1 / 1.2)
    np.testing.assert_allclose(returns(bonus, price_limit=0.1), returns(plain), atol=1e-12)
    assert returns(bonus)[ROW - 1] < -0.15
    assert returns(rescaled(plain, "A", ROW, 0.9), price_limit=0.1)[ROW - 1] < -0.09
    assert returns(rescaled(bonus, "A", 20, 1.18), price_limit=0.1)[ROW - 1] < -0.15


def test_a_price_limit_is_inferred_only_where_closes_pile_up_at_it():
    bars = market("ABCDEF", 400, volatility=0.04)
    assert Market(bars).price_limit == 0
    for symbol in "ABCDEF":
        rows = rows_of(bars, symbol, 0)
        gains = bars["close"][rows].pct_change().fillna(0).clip(-0.1, 0.1)
        bars.loc[rows, PRICES] = np.outer(100 * (1 + gains).cumprod(), np.ones(4))
    assert Market(bars).price_limit == 0.1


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
    assert len(closed_gaps(stocks)) == 156
    american = Market(test_data / "corpus" / "us_stocks_1d.parquet")
    assert (american.price_limit, closed_gaps(american)) == (0, [])
    (nvidia,) = closed_gaps(Market(test_data / "corpus" / "fx_cfd_dukascopy_1h.parquet"))
    assert (nvidia.symbol, nvidia.size) == ("NVDA.USUSD", pytest.approx(-0.9))
    bars = [symbol.outcomes.values() for symbol in stocks.symbols if not symbol.name.startswith("sh.688")]
    assert min((values[1:, 0] / values[:-1, 3]).min() for values in bars) > 0.89
