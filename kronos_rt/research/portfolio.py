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

MAX_CELLS = 100_000_000  # bars x symbols, of some 40 bytes each
_SMALLEST_LIMIT = 0.05  # of the daily price limits in use, which differ from stock to stock
_DELISTED = 20  # bars after a symbol's very last one at which a holding turns into cash


@dataclass(frozen=True)
class Strategy:
    """The defaults are the paper's."""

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
    """[bars, symbols]. Each symbol's prices are on one basis, and NaN where it has no bar."""

    opens: np.ndarray
    closes: np.ndarray
    locked: np.ndarray  # bool
    splits: np.ndarray  # bool

    @classmethod
    def of(cls, market: Market, timeline: np.ndarray) -> "Panel":
        shape = len(timeline), len(market.tracks)
        panel = cls(np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, bool), np.zeros(shape, bool))
        for i, track in enumerate(market.tracks):
            outcomes, bars = track.outcomes, track.outcomes.values()
            used = np.isin(outcomes.instants, timeline) & (bars[:, LOW] > 0)
            rows = timeline.searchsorted(outcomes.instants[used])
            columns = bars[:, OPEN], bars[:, CLOSE], _locked(track, bars), outcomes.splits
            for table, values in zip(panel, columns, strict=True):
                table[rows, i] = values[used]
        return panel


def _locked(track: SymbolBars, bars: np.ndarray) -> np.ndarray:
    """Bars that traded at one price only, a limit's move from the day before's close. Nobody could join the queue."""
    days = to_wall(track.outcomes.instants, track.series.zone) // DAY
    yesterday = days.searchsorted(days) - 1
    limit = min(track.price_limit or _SMALLEST_LIMIT, _SMALLEST_LIMIT)
    before = bars[yesterday, CLOSE]
    moved = (yesterday >= 0) & (np.abs(bars[:, CLOSE] - before) >= 0.9 * limit * before)
    return (bars[:, HIGH] == bars[:, LOW]) & (moved | track.outcomes.splits)


class Trade(NamedTuple):
    bar: int
    symbol: int
    side: str  # "buy", "sell", or "delisted"
    value: float  # in units of the first bar's capital, before the cost
    cost: float


class Ledger(NamedTuple):
    """The first dimension is the bar. The portfolio is all cash at bar 0."""

    equity: np.ndarray  # at the close
    turnover: np.ndarray  # half of what was bought and sold, over the equity at the close before
    holdings: np.ndarray
    trades: list[Trade]
    unfilled: int  # orders that met a locked bar, or none
    splits: int  # that holdings went through


def _orders(scores: np.ndarray, held: np.ndarray, free: np.ndarray, rule: Strategy) -> tuple[np.ndarray, np.ndarray]:
    """What to sell, and what to buy, best first. Empty places are filled, and then the worst give way to better."""
    ranked = np.argsort(-scores, kind="stable")
    offers, worst = ranked[~held[ranked] & (scores[ranked] > -np.inf)], ranked[free[ranked]][::-1]
    vacant = rule.top - int(held.sum())
    pairs = min(rule.drop, len(worst), max(len(offers) - vacant, 0))
    swaps = int(np.count_nonzero(scores[offers[vacant : vacant + pairs]] > scores[worst[:pairs]]))
    return worst[:swaps], offers[: vacant + swaps]


def trade(signals: np.ndarray, panel: Panel, rule: Strategy) -> Ledger:
    """Follow signals [bars, symbols], each known at its bar's close; NaN is no signal, and ranks last."""
    bars, symbols = signals.shape
    present = np.isfinite(panel.closes)
    last_bar = bars - 1 - present[::-1].argmax(0)
    units, marks, bought = np.zeros(symbols), np.zeros(symbols), np.zeros(symbols, int)
    equity, turnover, holdings = np.ones(bars), np.zeros(bars), np.zeros(bars, int)
    cash, unfilled, splits = 1.0, 0, 0
    trades: list[Trade] = []
    for bar in range(1, bars):
        held, first_trade = units > 0, len(trades)
        splits += int(np.count_nonzero(held & panel.splits[bar]))
        free = held & (bar - bought >= rule.hold) & present[bar - 1]  # a suspended holding uses up no swap
        sells, buys = _orders(np.where(np.isfinite(signals[bar - 1]), signals[bar - 1], -np.inf), held, free, rule)

        # Only now is this bar seen. An order that can't fill lapses, and is not replaced with hindsight.
        fills = present[bar] & ~panel.locked[bar]
        for i in sells[fills[sells]].tolist():
            value, units[i] = units[i] * panel.opens[bar, i], 0
            cash += value * (1 - rule.cost)
            trades.append(Trade(bar, i, "sell", value, value * rule.cost))
        vacant = rule.top - int(np.count_nonzero(units))
        buys, value = buys[:vacant], cash / max(vacant, 1) / (1 + rule.cost)
        for i in buys[fills[buys]].tolist():
            units[i], bought[i] = value / panel.opens[bar, i], bar
            cash = max(cash - value * (1 + rule.cost), 0.0)
            trades.append(Trade(bar, i, "buy", value, value * rule.cost))
        unfilled += int(np.count_nonzero(~fills[sells]) + np.count_nonzero(~fills[buys]))
        turnover[bar] = sum(done.value for done in trades[first_trade:]) / 2 / equity[bar - 1]

        np.copyto(marks, panel.closes[bar], where=present[bar])
        for i in np.flatnonzero((units > 0) & (bar == last_bar + _DELISTED)).tolist():
            value, units[i] = units[i] * marks[i], 0
            cash += value
            trades.append(Trade(bar, i, "delisted", value, 0.0))
        equity[bar], holdings[bar] = cash + units @ marks, np.count_nonzero(units)
    return Ledger(equity, turnover, holdings, trades, unfilled, splits)


def average_returns(panel: Panel, members: np.ndarray) -> np.ndarray:
    """Each bar's mean return over `members` [bars, symbols], which are known at the close of the bar before.

    Like the portfolio, this starts at the open of bar 1. A suspended symbol returns nothing until it trades again.
    """
    bars, symbols = panel.closes.shape
    present = np.isfinite(panel.closes)
    latest = np.maximum.accumulate(np.where(present, np.arange(bars)[:, None], 0))
    marks = panel.closes[latest, np.arange(symbols)]
    before = marks[:-1].copy()
    before[0] = np.where(present[1], panel.opens[1], before[0])
    listed = np.arange(1, bars)[:, None] <= latest[-1] + _DELISTED
    counts = members[:-1] & listed & np.isfinite(before)
    returns = np.where(counts, marks[1:] / before - 1, 0).sum(1) / np.maximum(counts.sum(1), 1)
    return np.insert(returns, 0, 0)
