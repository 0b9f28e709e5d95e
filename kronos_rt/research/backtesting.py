"""The paper's portfolio test: trade on the forecasts, and compare the result with a benchmark."""

import math
import os
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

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
from kronos_rt.research.options import StudyOptions, check_option_names
from kronos_rt.research.portfolio import MAX_CELLS, Ledger, Panel, Strategy, average_returns, trade
from kronos_rt.research.reports import format_estimate, report_json, split_note
from kronos_rt.research.shards import ShardForecasts
from kronos_rt.research.study import Study
from kronos_rt.runtime import Runtime

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_YEAR = 365.25 * DAY
# A mainland Chinese stock is written like sh.600000 or like 600000.SH.
_EXCHANGE_FIRST = re.compile(r"(?P<exchange>sh|sz|bj)\.?(?P<code>\d{6})", re.IGNORECASE)
_EXCHANGE_LAST = re.compile(r"(?P<code>\d{6})\.(?P<exchange>sh|ss|sz|bj|xshg|xshe)", re.IGNORECASE)
_QLIB_EXCHANGES = {"SS": "SH", "XSHG": "SH", "XSHE": "SZ"}


def backtest(
    runtime: Runtime,
    bars: Any,
    horizon: int = 10,
    *,
    top: int = Strategy.top,
    drop: int = Strategy.drop,
    hold: int = Strategy.hold,
    cost: float = Strategy.cost,
    benchmark: Any = None,
    **options: Unpack[StudyOptions],
) -> "Backtest":
    """Hold the symbols with the best forecasts, with a signal at every bar. The defaults are the paper's.

    Args:
        runtime: the model, from `kronos_rt.load`.
        bars: a frame, a table or a file, or a list of them, all of one bar size.
        horizon: the number of bars to forecast.
        top: the number of symbols to hold.
        drop: the most that are swapped after one bar.
        hold: the fewest bars from buying a symbol to selling it.
        cost: the cost of each purchase and each sale, as a fraction of its value.
        benchmark: an index's bars; by default, all the symbols at equal weight.
        **options: see `StudyOptions`. Here `lookback` is 90 and `preset` is "price" by default.

    Returns:
        The report.

    Raises:
        OptionError: if an option is unknown or out of range, or there are too many bars x symbols.
        DataError: if the bars can't be read, differ in size or are too few, or `benchmark` does not match them.
        BackendError: if Dask is missing or its cluster fails.
    """
    check_option_names(backtest, options, StudyOptions)
    options.setdefault("lookback", 90)
    options.setdefault("preset", "price")
    strategy = Strategy(top, drop, hold, cost)
    study = Study(runtime, bars, horizon, **options)
    market = study.market
    positions = study.cutoff_positions(step=1, ahead=0)
    market.check_one_size()
    symbols = [symbol.name or "" for symbol in market.symbols]
    timeline = market.timeline[positions.start :]
    if strategy.top > len(symbols):
        raise OptionError(f"`top` is {strategy.top}, and the bars hold only {plural(len(symbols), 'symbol')}")
    if len(timeline) < 2:
        raise DataError("there is no bar to trade on after the first signal: set an earlier `start`")
    if len(timeline) * len(symbols) > MAX_CELLS:
        raise OptionError(f"a backtest holds at most {MAX_CELLS:,} bars x symbols: set `start` and `end`")
    # A benchmark that can't be used is refused before the long work of forecasting.
    benchmark_returns = None if benchmark is None else _index_returns(benchmark, market, timeline)

    table, _ = study.run(positions, "signals", _signal_rows)
    signals = np.full((len(timeline), len(symbols)), np.nan)
    rows = timeline.searchsorted(table["cutoff"].to_numpy())
    columns = pd.Index(symbols).get_indexer(table["symbol"].to_pandas())
    signals[rows, columns] = table["score"].to_numpy()
    panel = Panel.of(market, timeline)
    ledger = trade(signals, panel, strategy)
    if benchmark_returns is None:
        has_had_signal = np.maximum.accumulate(np.isfinite(signals))
        benchmark_returns = average_returns(panel, has_had_signal)

    notes = study.notes
    if no_signal := table.num_rows - int(np.isfinite(signals).sum()):
        notes.append(f"{plural(no_signal, 'forecast')} gave no signal, being unreliable or of a price not above zero")
    if ledger.unfilled:
        notes.append(f"{plural(ledger.unfilled, 'order')} lapsed on a locked or missing bar")
    if ledger.splits:
        notes.append(split_note(f"{plural(ledger.splits, 'time')} a holding's gap was", market.price_limit))
    if delisted := sum(fill.side == "delisted" for fill in ledger.trades):
        notes.append(f"{plural(delisted, 'holding')} whose bars ended turned into cash at the last close")
    return Backtest(
        study=study,
        strategy=strategy,
        symbols=symbols,
        timeline=timeline,
        scores=signals,
        ledger=ledger,
        benchmark_returns=benchmark_returns,
        has_index=benchmark is not None,
        notes=notes,
    )


def _signal_rows(shard: ShardForecasts) -> pa.Table:
    """Return each window's signal: the mean forecast close over the horizon, as a gain on the last close."""
    forecast = shard.forecast
    scores = np.where(forecast.reliable & (forecast.last_close > 0), forecast.expected_return.mean(1), np.nan)
    return pa.table({"symbol": [name or "" for name in forecast.symbols], "cutoff": shard.cutoffs, "score": scores})


def _index_returns(bars: Any, market: Market, timeline: np.ndarray) -> np.ndarray:
    """Return an index's return at each bar. Like the portfolio, it starts at the open of bar 1."""
    index = Market(bars, clean=market.clean, adjusted=market.adjusted)
    if len(index.symbols) > 1 or index.zone != market.zone or not same_size(index.bar_size, market.bar_size):
        raise DataError(f"`benchmark` must be one symbol, with bars of {describe_size(market.bar_size)} on their clock")
    outcomes = index.symbols[0].outcomes
    values = outcomes.values()
    rows = outcomes.instants.searchsorted(timeline[1:], "right") - 1
    if not np.isin(timeline[[1, -1]], outcomes.instants).all() or not (values[rows, :4] > 0).all():
        first, last = format_time(timeline[1], market.zone), format_time(timeline[-1], market.zone)
        raise DataError(f"`benchmark` must have bars at {first} and at {last}, and prices above zero")
    prices = np.insert(values[rows, CLOSE], 0, values[rows[0], OPEN])
    return np.insert(prices[1:] / prices[:-1] - 1, 0, 0)


def drawdown(equity: np.ndarray) -> np.ndarray:
    """Return how far each value of `equity` lies under the highest so far, as a fraction that is 0 or negative."""
    return equity / np.maximum.accumulate(equity) - 1


def qlib_name(symbol: str) -> str:
    """Return a mainland Chinese `symbol` as Qlib writes it, such as SH600000. Any other is returned unchanged."""
    match = _EXCHANGE_FIRST.fullmatch(symbol) or _EXCHANGE_LAST.fullmatch(symbol)
    if not match:
        return symbol
    exchange = match["exchange"].upper()
    return _QLIB_EXCHANGES.get(exchange, exchange) + match["code"]


@dataclass(eq=False)
class Backtest:
    """The result of `backtest`. Printing it gives the main figures and the verdict.

    Attributes:
        study: the model, the bars and the options.
        strategy: the portfolio's rules.
        symbols: the symbols' names.
        timeline: the bars' instants. Bar 0 gives the first signal, and trading starts at bar 1.
        scores: [bars, symbols], the signals, with NaN where there is none.
        ledger: the record of the portfolio.
        benchmark_returns: [bars], the benchmark's return at each bar.
        has_index: whether the benchmark is an index that the user gave, and not all the symbols at equal weight.
        notes: what was left out or assumed.
    """

    study: Study
    strategy: Strategy
    symbols: list[str]
    timeline: np.ndarray
    scores: np.ndarray
    ledger: Ledger
    benchmark_returns: np.ndarray
    has_index: bool
    notes: list[str]

    @cached_property
    def results(self) -> dict[str, Any]:
        """The figures by name. The annual excess return and the information ratio are `Estimate`s, with intervals.

        An annual figure is the mean for a bar times the number of bars in a year, as in Qlib.
        """
        equity, all_bars = self.ledger.equity, self.study.market.timeline
        per_year = (len(all_bars) - 1) * _YEAR / float(all_bars[-1] - all_bars[0])
        returns = equity[1:] / equity[:-1] - 1
        excess = returns - self.benchmark_returns[1:]
        bootstrap = Bootstrap(self.timeline[1:], seed=self.study.settings.seed)
        mean_excess = bootstrap.mean(excess)
        variance = bootstrap.covariance(excess, excess) * len(excess) / max(len(excess) - 1, 1)
        deviation = np.sqrt(np.where(variance > 1e-24, variance, np.nan))
        # Bar 1 only builds the portfolio, so its purchases are not counted as turnover.
        turnover = self.ledger.turnover[2:]
        costs = sum(fill.cost / float(equity[fill.bar - 1]) for fill in self.ledger.trades)
        return {
            "annual_excess_return": bootstrap.estimate(per_year * mean_excess),
            "information_ratio": bootstrap.estimate(math.sqrt(per_year) * mean_excess / deviation),
            "annual_return": per_year * float(returns.mean()),
            "annual_benchmark_return": per_year * float(self.benchmark_returns[1:].mean()),
            "total_return": float(equity[-1] - 1),
            "max_drawdown": float(drawdown(equity).min()),
            "max_excess_drawdown": float(drawdown(equity / np.cumprod(1 + self.benchmark_returns)).min()),
            "turnover": float(turnover.mean()) if len(turnover) else 0.0,
            "annual_cost": per_year * costs / len(returns),
            "trades": len(self.ledger.trades),
            "unfilled_orders": self.ledger.unfilled,
            "bars": len(returns),
            "bars_per_year": per_year,
        }

    @property
    def verdict(self) -> str:
        """A sentence that says whether the portfolio beats the benchmark by more than chance."""
        excess: Estimate = self.results["annual_excess_return"]
        if math.isnan(excess.low):
            return "These are too few bars to tell skill from luck."
        if excess.low > 0:
            return "After costs, the portfolio beats the benchmark by more than chance."
        how = "it is behind by more than chance" if excess.high < 0 else "the difference is within chance"
        return f"After costs, the portfolio does not beat the benchmark: {how}."

    @property
    def heading(self) -> str:
        """Two lines that say what was traded, and by which rules."""
        strategy, zone = self.strategy, self.study.market.zone
        benchmark = "the index" if self.has_index else "all symbols at equal weight"
        return (
            f"{printable(self.study.runtime.name)}: the top {strategy.top} of {plural(len(self.symbols), 'symbol')} "
            f"over {plural(len(self.timeline) - 1, 'bar')}, "
            f"{format_time(self.timeline[1], zone)} to {format_time(self.timeline[-1], zone)}\n"
            f"swap up to {strategy.drop}, hold {strategy.hold}, cost {strategy.cost:.2%}; against {benchmark}"
        )

    def __str__(self) -> str:
        results = self.results
        lines = {
            "Annual excess return": format_estimate(results["annual_excess_return"], ".2%"),
            "Information ratio": format_estimate(results["information_ratio"], ".2f"),
            "Annual return": "{annual_return:.2%}, benchmark {annual_benchmark_return:.2%}".format(**results),
            "Largest drawdown": "{max_drawdown:.2%}, against the benchmark {max_excess_drawdown:.2%}".format(**results),
            "Turnover": "{turnover:.2%} a bar, one way; costs {annual_cost:.2%} a year".format(**results),
        }
        return "\n".join([self.heading, "", *(f"{name:22}{text}" for name, text in lines.items()), "", self.verdict])

    __repr__ = __str__

    def to_json(self) -> str:
        """Return the settings, the figures, the verdict and the notes as JSON text."""
        study = self.study
        fields = {
            "settings": asdict(study.settings) | asdict(self.strategy),
            "price_limit": study.market.price_limit,
            "benchmark": "index" if self.has_index else "equal weight",
            "first_bar": format_time(self.timeline[1], study.market.zone),
            "last_bar": format_time(self.timeline[-1], study.market.zone),
            **self.results,
            "verdict": self.verdict,
            "notes": self.notes,
        }
        return report_json(study.runtime.label, fields)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each bar. The portfolio's `equity` and the `benchmark` both start at 1."""
        columns = {
            "timestamp": timestamps(self.timeline, self.study.market.zone),
            "equity": self.ledger.equity,
            "benchmark": np.cumprod(1 + self.benchmark_returns),
            "drawdown": drawdown(self.ledger.equity),
            "turnover": self.ledger.turnover,
            "holdings": self.ledger.holdings,
        }
        return pd.DataFrame(columns).assign(**self.study.runtime.label.fields)

    def trades(self) -> pd.DataFrame:
        """Return a row for each fill. Its `value` and `cost` are in units of the starting capital."""
        frame = pd.DataFrame(self.ledger.trades, columns=["bar", "symbol", "side", "value", "cost"])
        instants = self.timeline[frame.pop("bar").to_numpy(int)]
        frame.insert(0, "timestamp", timestamps(instants, self.study.market.zone))
        frame["symbol"] = [self.symbols[column] for column in frame["symbol"]]
        return frame.assign(**self.study.runtime.label.fields)

    def signals(self) -> pd.DataFrame:
        """Return the signals for Qlib: `score`, indexed by the `datetime` of the last bar seen and by `instrument`."""
        rows, columns = np.nonzero(np.isfinite(self.scores))
        names = np.array([qlib_name(symbol) for symbol in self.symbols], object)
        times = timestamps(to_wall(self.timeline, self.study.market.zone)[rows], None)
        index = pd.MultiIndex.from_arrays([times, names[columns]], names=["datetime", "instrument"])
        return pd.DataFrame({"score": self.scores[rows, columns]}, index).sort_index()

    def save_signals(self, path: str | os.PathLike[str]) -> None:
        """Write `signals()` to a file.

        Args:
            path: a table's file. Parquet keeps the index, and in the other formats it is the first two columns.

        Raises:
            OptionError: if the name does not end in a table format.
        """
        if table_format(path) == "parquet":
            with atomic(path) as staged:
                self.signals().to_parquet(staged)
        else:
            save_table(self.signals().reset_index(), path)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the equity, its excess over the benchmark, and the drawdown.

        Args:
            path: a .png, .svg or .pdf file to save them to.

        Returns:
            The matplotlib figure.

        Raises:
            OptionError: if the file's name has another ending.
        """
        from kronos_rt.research import charts  # Importing matplotlib is slow.

        captions = charts.Captions(self.heading, self.study.runtime.label, [self.verdict])
        return charts.plot_backtest(captions, self.to_frame(), path)
