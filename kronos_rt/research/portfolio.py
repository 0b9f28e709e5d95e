"""The top-k, drop-n portfolio on arrays of bars by symbols. Orders follow one bar's close and fill at the next open."""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from kronos_rt.data.checks import whole_number
from kronos_rt.data.clock import DAY, to_wall
from kronos_rt.data.series import CLOSE, HIGH, LOW, OPEN
from kronos_rt.errors import OptionError
from kronos_rt.research.market import Market, SymbolBars

MAX_CELLS = 100_000_000  # Bars x symbols. Each cell takes about 40 bytes.
_SMALLEST_LIMIT = 0.05  # The smallest daily price limit in use. Limits differ from stock to stock.
_DELISTING_BARS = 20  # A holding turns into cash this many bars after its symbol's very last bar.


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
    def of(cls, market: Market, timeline: np.ndarray) -> "Panel":
        """Return the panel of `market` at the instants of `timeline`. Bars with a price not above zero are left out."""
        shape = len(timeline), len(market.symbols)
        panel = cls(np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, bool), np.zeros(shape, bool))
        for column, symbol in enumerate(market.symbols):
            outcomes = symbol.outcomes
            bars = outcomes.values()
            used = np.isin(outcomes.instants, timeline) & (bars[:, LOW] > 0)
            rows = timeline.searchsorted(outcomes.instants[used])
            panel.opens[rows, column] = bars[used, OPEN]
            panel.closes[rows, column] = bars[used, CLOSE]
            panel.locked[rows, column] = _locked(symbol, bars)[used]
            panel.splits[rows, column] = outcomes.splits[used]
        return panel


def _locked(symbol: SymbolBars, bars: np.ndarray) -> np.ndarray:
    """Mark the bars that traded at one price only, a price limit away from the previous day's close."""
    days = to_wall(symbol.outcomes.instants, symbol.series.zone) // DAY
    previous_day_end = days.searchsorted(days) - 1
    previous_close = bars[previous_day_end, CLOSE]
    limit = min(symbol.price_limit or _SMALLEST_LIMIT, _SMALLEST_LIMIT)
    at_limit = (previous_day_end >= 0) & (np.abs(bars[:, CLOSE] - previous_close) >= 0.9 * limit * previous_close)
    return (bars[:, HIGH] == bars[:, LOW]) & (at_limit | symbol.outcomes.splits)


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
        splits: the number of splits that holdings went through.
    """

    equity: np.ndarray
    turnover: np.ndarray
    holdings: np.ndarray
    trades: list[Trade]
    unfilled: int
    splits: int


def _orders(
    signals: np.ndarray, held: np.ndarray, sellable: np.ndarray, strategy: Strategy
) -> tuple[np.ndarray, np.ndarray]:
    """Return the symbols to sell, worst first, and the symbols to buy, best first.

    Vacant positions are filled first. Then the worst holdings are swapped for better symbols.
    """
    scores = np.where(np.isfinite(signals), signals, -np.inf)
    ranked = np.argsort(-scores, kind="stable")
    candidates = ranked[~held[ranked] & (scores[ranked] > -np.inf)]
    worst = ranked[sellable[ranked]][::-1]
    vacant = strategy.top - int(held.sum())
    most_swaps = min(strategy.drop, len(worst), max(len(candidates) - vacant, 0))
    swaps = int(np.count_nonzero(scores[candidates[vacant : vacant + most_swaps]] > scores[worst[:most_swaps]]))
    return worst[:swaps], candidates[: vacant + swaps]


def trade(signals: np.ndarray, panel: Panel, strategy: Strategy) -> Ledger:
    """Trade a portfolio that starts with a capital of 1.

    Args:
        signals: [bars, symbols], each known at its bar's close. NaN is no signal, and ranks last.
        panel: the prices.
        strategy: the rules.

    Returns:
        The record of the portfolio.
    """
    bars, symbols = signals.shape
    has_bar = np.isfinite(panel.closes)
    last_bar = bars - 1 - has_bar[::-1].argmax(0)
    shares, last_closes, bought_at = np.zeros(symbols), np.zeros(symbols), np.zeros(symbols, int)
    equity, turnover, holdings = np.ones(bars), np.zeros(bars), np.zeros(bars, int)
    cash, unfilled, splits = 1.0, 0, 0
    trades: list[Trade] = []
    for bar in range(1, bars):
        held = shares > 0
        first_trade = len(trades)
        splits += int(np.count_nonzero(held & panel.splits[bar]))
        # A suspended holding gets no order, so that it does not use up one of the swaps.
        sellable = held & (bar - bought_at >= strategy.hold) & has_bar[bar - 1]
        sells, buys = _orders(signals[bar - 1], held, sellable, strategy)

        # The orders are fixed before this bar is seen. One that can't fill lapses, and is not replaced with hindsight.
        can_fill = has_bar[bar] & ~panel.locked[bar]
        for symbol in sells[can_fill[sells]].tolist():
            value = shares[symbol] * panel.opens[bar, symbol]
            shares[symbol] = 0
            cash += value * (1 - strategy.cost)
            trades.append(Trade(bar, symbol, "sell", value, value * strategy.cost))
        vacant = strategy.top - int(np.count_nonzero(shares))
        buys = buys[:vacant]
        value = cash / max(vacant, 1) / (1 + strategy.cost)
        for symbol in buys[can_fill[buys]].tolist():
            shares[symbol] = value / panel.opens[bar, symbol]
            bought_at[symbol] = bar
            cash = max(cash - value * (1 + strategy.cost), 0.0)
            trades.append(Trade(bar, symbol, "buy", value, value * strategy.cost))
        unfilled += int(np.count_nonzero(~can_fill[sells]) + np.count_nonzero(~can_fill[buys]))
        turnover[bar] = sum(fill.value for fill in trades[first_trade:]) / 2 / equity[bar - 1]

        np.copyto(last_closes, panel.closes[bar], where=has_bar[bar])
        for symbol in np.flatnonzero((shares > 0) & (bar == last_bar + _DELISTING_BARS)).tolist():
            value = shares[symbol] * last_closes[symbol]
            shares[symbol] = 0
            cash += value
            trades.append(Trade(bar, symbol, "delisted", value, 0.0))
        equity[bar] = cash + shares @ last_closes
        holdings[bar] = np.count_nonzero(shares)
    return Ledger(equity, turnover, holdings, trades, unfilled, splits)


def average_returns(panel: Panel, members: np.ndarray) -> np.ndarray:
    """Return the returns [bars] of an equal-weight benchmark.

    Like the portfolio, it starts at the open of bar 1. A suspended symbol returns nothing until it trades again.

    Args:
        panel: the prices.
        members: [bars, symbols], whether a symbol counts for the next bar's return.
    """
    bars, symbols = panel.closes.shape
    has_bar = np.isfinite(panel.closes)
    latest_bar = np.maximum.accumulate(np.where(has_bar, np.arange(bars)[:, None], 0))
    last_closes = panel.closes[latest_bar, np.arange(symbols)]
    previous = last_closes[:-1].copy()
    previous[0] = np.where(has_bar[1], panel.opens[1], previous[0])
    listed = np.arange(1, bars)[:, None] <= latest_bar[-1] + _DELISTING_BARS
    included = members[:-1] & listed & np.isfinite(previous)
    returns = np.where(included, last_closes[1:] / previous - 1, 0).sum(1) / np.maximum(included.sum(1), 1)
    return np.insert(returns, 0, 0)
