"""The top-k, drop-n portfolio on arrays of bars by symbols. Orders follow one bar's close and fill at the next open."""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from kronos_rt.data.checks import whole_number
from kronos_rt.data.clock import DAY, to_wall
from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN
from kronos_rt.errors import OptionError
from kronos_rt.research.market import Market
from kronos_rt.research.outcomes import Outcomes

MAX_CELLS = 100_000_000  # Bars x symbols. Each cell takes about 100 bytes.
_SMALLEST_LIMIT = 0.05  # The smallest daily price limit in use. Limits differ from stock to stock.
DELISTING_BARS = 20  # A holding turns into cash this many bars after its symbol's very last bar.


@dataclass(frozen=True)
class Strategy:
    """The portfolio's rules, which `backtest` documents. The defaults are the paper's.

    Raises:
        OptionError: if a rule is out of range.
    """

    top: int = 50
    drop: int = 5
    hold: int = 5
    cost: float = 0.0015

    def __post_init__(self) -> None:
        for name, least in (("top", 1), ("drop", 0), ("hold", 1)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        if not (isinstance(self.cost, Real) and 0 <= self.cost < 0.1):
            raise OptionError(f"cost is a fraction of each trade, from 0 to under 0.1, not {self.cost!r}")


class Panel(NamedTuple):
    """A market as arrays of [bars, symbols].

    Attributes:
        opens: adjusted for splits, and NaN where the symbol has no bar.
        closes: likewise.
        locked: whether the bar is locked at a price limit, so that no order fills.
        splits: whether the bar opens after a gap that was taken for a split.
    """

    opens: np.ndarray
    closes: np.ndarray
    locked: np.ndarray
    splits: np.ndarray

    @classmethod
    def of(cls, market: Market, timeline: np.ndarray, gaps_as_returns: bool = False) -> "Panel":
        """Return the panel of `market` at the instants of `timeline`. Bars with a price not above zero are left out.

        With `gaps_as_returns`, no gap is closed as a split.
        """
        shape = len(timeline), len(market.symbols)
        panel = cls(np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, bool), np.zeros(shape, bool))
        for column, symbol in enumerate(market.symbols):
            outcomes = symbol.outcomes.with_gaps_as_returns() if gaps_as_returns else symbol.outcomes
            bars = outcomes.values()
            used = np.isin(outcomes.instants, timeline) & (bars[:, LOW] > 0)
            rows = timeline.searchsorted(outcomes.instants[used])
            panel.opens[rows, column] = bars[used, OPEN]
            panel.closes[rows, column] = bars[used, CLOSE]
            panel.locked[rows, column] = _locked(outcomes, bars, market)[used]
            panel.splits[rows, column] = outcomes.splits[used]
        return panel


def _locked(outcomes: Outcomes, bars: np.ndarray, market: Market) -> np.ndarray:
    """Mark the bars that traded at one price only, a price limit away from the previous day's close."""
    days = to_wall(outcomes.instants, market.zone) // DAY
    previous_day_end = days.searchsorted(days) - 1
    previous_close = bars[previous_day_end, CLOSE]
    limit = min(market.price_limit or _SMALLEST_LIMIT, _SMALLEST_LIMIT)
    at_limit = (previous_day_end >= 0) & (np.abs(bars[:, CLOSE] - previous_close) >= 0.9 * limit * previous_close)
    return (bars[:, HIGH] == bars[:, LOW]) & (at_limit | outcomes.splits)


class Trade(NamedTuple):
    """One fill.

    Attributes:
        bar: the panel's row.
        symbol: the panel's column.
        side: "buy", "sell" or "delisted".
        value: what was traded, before the cost, in units of the starting capital.
        cost: in the same units.
    """

    bar: int
    symbol: int
    side: str
    value: float
    cost: float


class Ledger(NamedTuple):
    """The record of a portfolio, which is all cash at bar 0.

    Attributes:
        equity: [bars], at each close.
        turnover: [bars], half of what was bought and sold, over the equity at the previous close.
        holdings: [bars], the number of symbols held.
        trades: every fill, in order.
        unfilled: the number of orders that met a locked bar or no bar.
        splits: by bar and symbol, each holding that went through a split: its value at that bar's open, over the
            equity at the previous close.
    """

    equity: np.ndarray
    turnover: np.ndarray
    holdings: np.ndarray
    trades: list[Trade]
    unfilled: int
    splits: dict[tuple[int, int], float]


class _Fills(NamedTuple):
    """What some portfolios did on one bar. The arrays are [portfolios, symbols], and the values are before costs."""

    ranked: np.ndarray  # The symbols, from the best signal to the worst.
    sold: np.ndarray
    bought: np.ndarray
    delisted: np.ndarray
    lapsed: np.ndarray


class Portfolios:
    """Portfolios that follow the same rules on different signals, side by side. Each starts with a capital of 1.

    Args:
        panel: the prices.
        strategy: the rules.
        count: the number of portfolios.

    Attributes:
        shares: [portfolios, symbols], what each holds.
        equity: [portfolios], at the latest close.
    """

    def __init__(self, panel: Panel, strategy: Strategy, count: int) -> None:
        bars, symbols = panel.closes.shape
        self._panel, self._strategy = panel, strategy
        self._has_bar = np.isfinite(panel.closes)
        self._delisting_bar = bars - 1 - self._has_bar[::-1].argmax(0) + DELISTING_BARS
        self._last_closes = np.zeros(symbols)
        self._bought_at = np.zeros((count, symbols), int)
        self._cash = np.ones(count)
        self.shares = np.zeros((count, symbols))
        self.equity = np.ones(count)

    def advance(self, bar: int, signals: np.ndarray) -> _Fills:
        """Trade at the open of `bar` on the `signals` [portfolios, symbols] of the bar before, and return the fills."""
        panel, cost = self._panel, self._strategy.cost
        ranked, sells, buy_order = self._orders(bar, signals)

        # The orders are fixed before this bar is seen. One that can't fill lapses, and is not replaced with hindsight.
        can_fill = self._has_bar[bar] & ~panel.locked[bar]
        opens = np.where(can_fill, panel.opens[bar], 1.0)
        sold = np.where(sells & can_fill, self.shares * opens, 0.0)
        self.shares[sold > 0] = 0
        self._cash += sold.sum(1) * (1 - cost)

        vacant = self._strategy.top - np.count_nonzero(self.shares, axis=1)
        buys = (buy_order > 0) & (buy_order <= vacant[:, None])
        each = self._cash / np.maximum(vacant, 1) / (1 + cost)
        bought = np.where(buys & can_fill, each[:, None], 0.0)
        self.shares += bought / opens
        self._bought_at[bought > 0] = bar
        self._cash = np.maximum(self._cash - bought.sum(1) * (1 + cost), 0.0)

        np.copyto(self._last_closes, panel.closes[bar], where=self._has_bar[bar])
        delisted = np.where(self._delisting_bar == bar, self.shares * self._last_closes, 0.0)
        self.shares[delisted > 0] = 0
        self._cash += delisted.sum(1)
        self.equity = self._cash + (self.shares * self._last_closes).sum(1)
        return _Fills(ranked, sold, bought, delisted, (sells | buys) & ~can_fill)

    def _orders(self, bar: int, signals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the symbols' ranking, which to sell, and the order in which to buy: 1 is first, and 0 is not at all.

        Vacant positions are filled first. Then the worst holdings are swapped for better symbols.
        """
        strategy, held = self._strategy, self.shares > 0
        # A suspended holding gets no order, so that it does not use up one of the swaps.
        sellable = held & (bar - self._bought_at >= strategy.hold) & self._has_bar[bar - 1]
        has_signal = np.isfinite(signals)
        # A holding wins a tie, so every candidate that is ranked above it is strictly better.
        ranked = np.lexsort((~held, np.where(has_signal, -signals, np.inf)))
        by_rank = np.arange(len(ranked))[:, None], ranked
        is_candidate, is_sellable = (has_signal & ~held)[by_rank], sellable[by_rank]
        from_best = is_candidate.cumsum(1)
        from_worst = is_sellable[:, ::-1].cumsum(1)[:, ::-1]
        vacant = strategy.top - held.sum(1, keepdims=True)

        sells, buy_order = np.empty_like(held), np.empty_like(from_best)
        sells[by_rank] = is_sellable & (from_worst <= strategy.drop) & (from_best >= vacant + from_worst)
        is_wanted = is_candidate & (from_best <= vacant + sells.sum(1, keepdims=True))
        buy_order[by_rank] = np.where(is_wanted, from_best, 0)
        return ranked, sells, buy_order


def trade(signals: np.ndarray, panel: Panel, strategy: Strategy) -> Ledger:
    """Trade one portfolio that starts with a capital of 1.

    Args:
        signals: [bars, symbols], each known at its bar's close. NaN is no signal, and ranks last.
        panel: the prices.
        strategy: the rules.

    Returns:
        The record of the portfolio.
    """
    bars = len(signals)
    portfolio = Portfolios(panel, strategy, 1)
    equity, turnover, holdings = np.ones(bars), np.zeros(bars), np.zeros(bars, int)
    trades: list[Trade] = []
    unfilled, splits = 0, {}
    for bar in range(1, bars):
        shares = portfolio.shares[0]
        for symbol in np.flatnonzero((shares > 0) & panel.splits[bar]).tolist():
            splits[bar, symbol] = float(shares[symbol] * panel.opens[bar, symbol] / equity[bar - 1])
        ranked, sold, bought, delisted, lapsed = (array[0] for array in portfolio.advance(bar, signals[bar - 1 : bar]))
        for side, values, order, cost in (
            ("sell", sold, ranked[::-1], strategy.cost),
            ("buy", bought, ranked, strategy.cost),
            ("delisted", delisted, ranked, 0.0),
        ):
            for symbol in order[values[order] > 0].tolist():
                trades.append(Trade(bar, symbol, side, float(values[symbol]), float(values[symbol] * cost)))
        unfilled += int(np.count_nonzero(lapsed))
        turnover[bar] = (sold.sum() + bought.sum()) / 2 / equity[bar - 1]
        equity[bar], holdings[bar] = portfolio.equity[0], np.count_nonzero(portfolio.shares)
    return Ledger(equity, turnover, holdings, trades, unfilled, splits)


def drawdown(equity: np.ndarray) -> np.ndarray:
    """Return how far each value of `equity` lies under the highest so far, as a fraction that is 0 or negative."""
    return equity / np.maximum.accumulate(equity) - 1
