"""What a backtest's portfolio is compared with: an index, or all the symbols at equal weight."""

from typing import Any, NamedTuple

import numpy as np

from kronos_rt.data.series import CLOSE, OPEN
from kronos_rt.errors import DataError
from kronos_rt.forecast.calibration import describe_size, same_size
from kronos_rt.research.market import Market, format_time
from kronos_rt.research.outcomes import ClosedGap, Outcomes
from kronos_rt.research.portfolio import DELISTING_BARS, Panel


class Benchmark(NamedTuple):
    """A benchmark's record. Like the portfolio, it starts at the open of bar 1.

    Attributes:
        equity: [bars], from 1.
        gaps: each gap that was closed in it, and what that gap would have added to its bar's return.
    """

    equity: np.ndarray
    gaps: dict[ClosedGap, float]


def read_index(bars: Any, market: Market, timeline: np.ndarray) -> Outcomes:
    """Return the actual bars of an index that can serve as the benchmark of `market` over `timeline`.

    Raises:
        DataError: if `bars` can't be read, are not one symbol like the market's, or don't cover the timeline.
    """
    index = Market(bars, clean=market.clean, adjusted=market.adjusted, peers=market)
    if len(index.symbols) > 1 or index.zone != market.zone or not same_size(index.bar_size, market.bar_size):
        raise DataError(f"`benchmark` must be one symbol, with bars of {describe_size(market.bar_size)} on their clock")
    outcomes = index.symbols[0].outcomes
    rows = outcomes.instants.searchsorted(timeline[1:], "right") - 1
    if not np.isin(timeline[[1, -1]], outcomes.instants).all() or not (outcomes.values()[rows, :4] > 0).all():
        first, last = format_time(timeline[1], market.zone), format_time(timeline[-1], market.zone)
        raise DataError(f"`benchmark` must have bars at {first} and at {last}, and prices above zero")
    return outcomes


def index_benchmark(index: Outcomes, timeline: np.ndarray) -> Benchmark:
    """Return the record of an `index` from `read_index` at the instants of `timeline`."""
    values, rows = index.values(), index.instants.searchsorted(timeline[1:], "right") - 1
    equity = np.insert(values[rows, CLOSE] / values[rows[0], OPEN], 0, 1.0)
    gaps = {}
    for gap in index.gaps:
        if timeline[1] < gap.instant <= timeline[-1]:
            bar = timeline.searchsorted(gap.instant)
            gaps[gap] = float(gap.size * equity[bar] / equity[bar - 1])
    return Benchmark(equity, gaps)


def equal_weight_benchmark(market: Market, timeline: np.ndarray, panel: Panel, scores: np.ndarray) -> Benchmark:
    """Return the record of all the symbols that have had a signal, rebalanced at each bar for nothing.

    A suspended symbol returns nothing until it trades again.

    Args:
        market: the symbols.
        timeline: the bars' instants.
        panel: the prices at those instants.
        scores: [bars, symbols], the signals.
    """
    bars, symbols = panel.closes.shape
    has_bar = np.isfinite(panel.closes)
    latest_bar = np.maximum.accumulate(np.where(has_bar, np.arange(bars)[:, None], 0))
    last_closes = panel.closes[latest_bar, np.arange(symbols)]
    previous = last_closes[:-1].copy()
    previous[0] = np.where(has_bar[1], panel.opens[1], previous[0])
    listed = np.arange(1, bars)[:, None] <= latest_bar[-1] + DELISTING_BARS
    included = np.maximum.accumulate(np.isfinite(scores[:-1])) & listed & np.isfinite(previous)
    # Row i is bar i + 1.
    growth = np.where(included, last_closes[1:] / previous, 0) / np.maximum(included.sum(1, keepdims=True), 1)
    equity = np.insert(np.where(included.any(1), growth.sum(1), 1).cumprod(), 0, 1.0)

    gaps = {}
    for column, symbol in enumerate(market.symbols):
        for gap in symbol.outcomes.gaps:
            row = timeline.searchsorted(gap.instant) - 1
            if timeline[1] < gap.instant <= timeline[-1] and included[row, column]:
                gaps[gap] = float(gap.size * growth[row, column])
    return Benchmark(equity, gaps)
