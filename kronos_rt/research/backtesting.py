"""The paper's portfolio test: forecasts become signals, signals become trades, and trades meet a benchmark."""

import json
import math
import os
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kronos_rt.data.clock import DAY, to_wall
from kronos_rt.data.messages import plural
from kronos_rt.data.series import CLOSE, OPEN
from kronos_rt.errors import DataError, OptionError
from kronos_rt.forecast.calibration import describe_size, same_size
from kronos_rt.io.files import atomic
from kronos_rt.io.readers.table import timestamps
from kronos_rt.io.writers import printable, save_table, table_format
from kronos_rt.research.bootstrap import Bootstrap, Estimate
from kronos_rt.research.market import Market, format_time
from kronos_rt.research.portfolio import MAX_CELLS, Ledger, Panel, Strategy, average_returns, trade
from kronos_rt.research.reports import json_ready, show, split_note
from kronos_rt.research.shards import ShardForecasts
from kronos_rt.research.walk import Walk

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kronos_rt.runtime import Runtime

_YEAR = 365.25 * DAY
_MAINLAND = re.compile(r"(sh|sz|bj)\.?(\d{6})|(\d{6})\.(sh|ss|sz|bj|xshg|xshe)", re.IGNORECASE)
_EXCHANGES = {"SS": "SH", "XSHG": "SH", "XSHE": "SZ"}


def backtest(
    runtime: "Runtime",
    bars: Any,
    horizon: int = 10,
    *,
    lookback: int = 90,
    preset: str | None = "price",
    top: int = Strategy.top,
    drop: int = Strategy.drop,
    hold: int = Strategy.hold,
    cost: float = Strategy.cost,
    benchmark: Any = None,
    **options: Any,
) -> "Backtest":
    """Hold the symbols with the best forecasts. The defaults are the paper's.

    Args:
        top: symbols to hold.
        drop: the most that are swapped after one bar.
        hold: the fewest bars from buying a symbol to selling it.
        cost: of each purchase and each sale, as a fraction of its value.
        benchmark: an index's bars; by default, all the symbols at equal weight.
        options: those of `Runtime.walk_forward`. There is a signal at every bar from `start` to `end`.
    """
    rule = Strategy(top, drop, hold, cost)
    walk = Walk(runtime, bars, horizon=horizon, lookback=lookback, preset=preset, **options)
    market, places = walk.market, walk.places(step=1, ahead=0)
    market.check_one_size()
    symbols, timeline = [track.series.symbol or "" for track in market.tracks], market.timeline[places.start :]
    if rule.top > len(symbols):
        raise OptionError(f"`top` is {rule.top}, and the bars hold only {plural(len(symbols), 'symbol')}")
    if len(timeline) < 2:
        raise DataError("there is no bar to trade on after the first signal: set an earlier `start`")
    if len(timeline) * len(symbols) > MAX_CELLS:
        raise OptionError(f"a backtest holds at most {MAX_CELLS:,} bars x symbols: set `start` and `end`")
    index = None if benchmark is None else _index_returns(benchmark, market, timeline)

    table, _ = walk.run(places, "signals", _signals)
    signals = np.full((len(timeline), len(symbols)), np.nan)
    columns = pd.Index(symbols).get_indexer(table["symbol"].to_pandas())
    signals[timeline.searchsorted(table["cutoff"].to_numpy()), columns] = table["score"].to_numpy()
    panel = Panel.of(market, timeline)
    ledger = trade(signals, panel, rule)

    notes = walk.notes
    if doubted := table.num_rows - int(np.isfinite(signals).sum()):
        notes.append(f"{plural(doubted, 'forecast')} gave no signal, being unreliable or of a price not above zero")
    if ledger.unfilled:
        notes.append(f"{plural(ledger.unfilled, 'order')} lapsed on a locked or missing bar")
    if ledger.splits:
        notes.append(split_note(f"{plural(ledger.splits, 'time')} a holding's gap was", market.price_limit))
    if gone := sum(done.side == "delisted" for done in ledger.trades):
        notes.append(f"{plural(gone, 'holding')} whose bars ended turned into cash at the last close")
    rival = average_returns(panel, np.maximum.accumulate(np.isfinite(signals))) if index is None else index
    return Backtest(walk, rule, symbols, timeline, signals, ledger, rival, index is not None, notes)


def _signals(batch: ShardForecasts) -> pa.Table:
    """The mean predicted close over the horizon, as a gain on the last close."""
    forecast = batch.forecast
    scores = np.where(forecast.reliable & (forecast.last_close > 0), forecast.expected_return.mean(1), np.nan)
    return pa.table({"symbol": [name or "" for name in forecast.symbols], "cutoff": batch.cutoffs, "score": scores})


def _index_returns(bars: Any, market: Market, timeline: np.ndarray) -> np.ndarray:
    index = Market(bars, clean=market.clean, adjusted=market.adjusted)
    if len(index.tracks) > 1 or index.zone != market.zone or not same_size(index.bar_size, market.bar_size):
        raise DataError(f"`benchmark` must be one symbol, with bars of {describe_size(market.bar_size)} on their clock")
    outcomes = index.tracks[0].outcomes
    prices, rows = outcomes.values(), outcomes.instants.searchsorted(timeline[1:], "right") - 1
    if not np.isin(timeline[[1, -1]], outcomes.instants).all() or not (prices[rows, :4] > 0).all():
        first, last = (format_time(instant, market.zone) for instant in timeline[[1, -1]])
        raise DataError(f"`benchmark` must have bars at {first} and at {last}, and prices above zero")
    marks = np.insert(prices[rows, CLOSE], 0, prices[rows[0], OPEN])
    return np.insert(marks[1:] / marks[:-1] - 1, 0, 0)


def drawdown(equity: np.ndarray) -> np.ndarray:
    """How far each value lies under the highest so far, as a fraction of that: 0 or negative."""
    return equity / np.maximum.accumulate(equity) - 1


def qlib_name(symbol: str) -> str:
    """Qlib writes a mainland Chinese stock as SH600000."""
    if not (found := _MAINLAND.fullmatch(symbol)):
        return symbol
    exchange = (found[1] or found[4]).upper()
    return _EXCHANGES.get(exchange, exchange) + (found[2] or found[3])


@dataclass(eq=False)
class Backtest:
    """Made by `backtest`. Printing it gives the results. Bar 0 is that of the first signal."""

    walk: Walk
    strategy: Strategy
    symbols: list[str]
    timeline: np.ndarray
    scores: np.ndarray  # [bars, symbols]
    ledger: Ledger
    benchmark_returns: np.ndarray
    has_index: bool
    notes: list[str]

    @cached_property
    def results(self) -> dict[str, Any]:
        """Annual figures are a bar's mean times the bars in a year, as in Qlib. An `Estimate` has an interval."""
        equity, whole = self.ledger.equity, self.walk.market.timeline
        per_year = (len(whole) - 1) * _YEAR / float(whole[-1] - whole[0])
        returns = equity[1:] / equity[:-1] - 1
        excess = returns - self.benchmark_returns[1:]
        boot = Bootstrap(self.timeline[1:], seed=self.walk.settings.seed)
        variance = boot.covariance(excess, excess) * len(excess) / max(len(excess) - 1, 1)
        deviation = np.sqrt(np.where(variance > 1e-24, variance, np.nan))
        swaps = self.ledger.turnover[2:]  # the first bar only builds the portfolio
        return {
            "annual_excess_return": boot.estimate(per_year * boot.mean(excess)),
            "information_ratio": boot.estimate(math.sqrt(per_year) * boot.mean(excess) / deviation),
            "annual_return": per_year * float(returns.mean()),
            "annual_benchmark_return": per_year * float(self.benchmark_returns[1:].mean()),
            "total_return": float(equity[-1] - 1),
            "max_drawdown": float(drawdown(equity).min()),
            "max_excess_drawdown": float(drawdown(equity / np.cumprod(1 + self.benchmark_returns)).min()),
            "turnover": float(swaps.mean()) if len(swaps) else 0.0,
            "annual_cost": per_year * sum(t.cost / float(equity[t.bar - 1]) for t in self.ledger.trades) / len(returns),
            "trades": len(self.ledger.trades),
            "unfilled_orders": self.ledger.unfilled,
            "bars": len(returns),
            "bars_per_year": per_year,
        }

    @property
    def verdict(self) -> str:
        excess: Estimate = self.results["annual_excess_return"]
        if math.isnan(excess.low):
            return "These are too few bars to tell skill from luck."
        if excess.low > 0:
            return "After costs, the portfolio beats the benchmark by more than chance."
        how = "it is behind by more than chance" if excess.high < 0 else "the difference is within chance"
        return f"After costs, the portfolio does not beat the benchmark: {how}."

    @property
    def heading(self) -> str:
        rule, zone = self.strategy, self.walk.market.zone
        first, last = (format_time(instant, zone) for instant in self.timeline[[1, -1]])
        return (
            f"{printable(self.walk.runtime.name)}: the top {rule.top} of {plural(len(self.symbols), 'symbol')} over "
            f"{plural(len(self.timeline) - 1, 'bar')}, {first} to {last}\nswap up to {rule.drop}, hold {rule.hold}, "
            f"cost {rule.cost:.2%}; against {'the index' if self.has_index else 'all symbols at equal weight'}"
        )

    def __str__(self) -> str:
        found = self.results
        lines = {
            "Annual excess return": show(found["annual_excess_return"], ".2%"),
            "Information ratio": show(found["information_ratio"], ".2f"),
            "Annual return": "{annual_return:.2%}, benchmark {annual_benchmark_return:.2%}".format(**found),
            "Largest drawdown": "{max_drawdown:.2%}, against the benchmark {max_excess_drawdown:.2%}".format(**found),
            "Turnover": "{turnover:.2%} a bar, one way; costs {annual_cost:.2%} a year".format(**found),
        }
        return "\n".join([self.heading, "", *(f"{name:22}{text}" for name, text in lines.items()), "", self.verdict])

    __repr__ = __str__

    def to_json(self) -> str:
        walk = self.walk
        report = {
            "model": walk.runtime.name,
            "is_demo": walk.runtime.label.is_demo,
            "settings": asdict(walk.settings) | asdict(self.strategy),
            "price_limit": walk.market.price_limit,
            "benchmark": "index" if self.has_index else "equal weight",
            "first_bar": format_time(self.timeline[1], walk.market.zone),
            "last_bar": format_time(self.timeline[-1], walk.market.zone),
        }
        report |= self.results | {"verdict": self.verdict, "notes": self.notes}
        return json.dumps(json_ready(report), indent=1, ensure_ascii=False)

    def to_frame(self) -> pd.DataFrame:
        """A row for each bar: the portfolio and the benchmark, both starting at 1."""
        ledger = self.ledger
        columns = {"timestamp": timestamps(self.timeline, self.walk.market.zone), "equity": ledger.equity}
        columns |= {"benchmark": np.cumprod(1 + self.benchmark_returns), "drawdown": drawdown(ledger.equity)}
        return self._noted(pd.DataFrame(columns | {"turnover": ledger.turnover, "holdings": ledger.holdings}))

    def trades(self) -> pd.DataFrame:
        """A row for each fill, in units of the starting capital."""
        frame = pd.DataFrame(self.ledger.trades, columns=["timestamp", "symbol", "side", "value", "cost"])
        frame["timestamp"] = timestamps(self.timeline[frame["timestamp"].to_numpy(int)], self.walk.market.zone)
        return self._noted(frame.assign(symbol=[self.symbols[i] for i in frame["symbol"]]))

    def signals(self) -> pd.DataFrame:
        """As Qlib takes them: `score`, indexed by the `datetime` of the last bar seen and by `instrument`."""
        bars, symbols = np.nonzero(np.isfinite(self.scores))
        names = np.array([qlib_name(symbol) for symbol in self.symbols], object)
        times = timestamps(to_wall(self.timeline, self.walk.market.zone)[bars], None)
        index = pd.MultiIndex.from_arrays([times, names[symbols]], names=["datetime", "instrument"])
        return pd.DataFrame({"score": self.scores[bars, symbols]}, index).sort_index()

    def save_signals(self, path: str | os.PathLike[str]) -> None:
        """Parquet keeps the index. In the other formats it is the first two columns."""
        if table_format(path) == "parquet":
            with atomic(path) as staged:
                self.signals().to_parquet(staged)
        else:
            save_table(self.signals().reset_index(), path)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Equity, excess and drawdown, saved if a path is given."""
        from kronos_rt.research.charts import plot_backtest

        return plot_backtest(self, path)

    def _noted(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(**self.walk.runtime.label.fields)
