"""The gaps that a backtest closed as splits, and what it would have found had they been returns."""

from typing import NamedTuple

import pandas as pd

from kronos_rt.data.messages import plural
from kronos_rt.io.readers.table import timestamps
from kronos_rt.io.writers import format_table
from kronos_rt.research.benchmarks import Benchmark, equal_weight_benchmark, index_benchmark
from kronos_rt.research.outcomes import Outcomes
from kronos_rt.research.portfolio import Ledger, Panel, Strategy, trade
from kronos_rt.research.signals import Signals

_COLUMNS = ["timestamp", "symbol", "gap", "portfolio", "benchmark", "evidence"]


class GapReport(NamedTuple):
    """The closed gaps in a backtest's holdings and in its benchmark.

    Attributes:
        gaps: a row for each, oldest first. `gap` is the return that was taken out. `portfolio` and `benchmark` are
            what it would have added to their returns on that bar, and are NaN in the one that did not hold it.
        total_return: the portfolio's, had all of them been returns.
        benchmark_return: likewise.
    """

    gaps: pd.DataFrame
    total_return: float
    benchmark_return: float

    def __str__(self) -> str:
        return (
            f"{plural(len(self.gaps), 'gap')} taken for a split, and what each would add to its bar as a return:\n"
            f"{format_table(self.gaps, percent=('gap', 'portfolio', 'benchmark'))}\n"
            f"With every gap as a return, the total return is {self.total_return:.2%}, and the benchmark's "
            f"{self.benchmark_return:.2%}."
        )


def report_gaps(
    signals: Signals, strategy: Strategy, ledger: Ledger, benchmark: Benchmark, index: Outcomes | None
) -> GapReport:
    """List a backtest's closed gaps, and trade its signals again with those gaps left open.

    Args:
        signals: what was traded.
        strategy: the rules.
        ledger: the record of the portfolio.
        benchmark: the record of the benchmark.
        index: the benchmark's bars, or None if it is all the symbols at equal weight.
    """
    market, timeline = signals.market, signals.timeline
    held = {}
    for column, symbol in enumerate(market.symbols):
        for gap in symbol.outcomes.gaps:
            if weight := ledger.splits.get((int(timeline.searchsorted(gap.instant)), column)):
                held[gap] = weight * gap.size
    rows = [
        (gap.instant, gap.symbol or "", gap.size, held.get(gap), benchmark.gaps.get(gap), gap.evidence)
        for gap in held | benchmark.gaps
    ]
    frame = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(("gap", "portfolio", "benchmark"), float))
    frame = frame.sort_values(["timestamp", "symbol"], ignore_index=True)
    frame["timestamp"] = timestamps(frame["timestamp"].to_numpy("int64"), market.zone)
    if rows:
        panel = Panel.of(market, timeline, gaps_as_returns=True)
        ledger = trade(signals.scores, panel, strategy)
        if index is None:
            benchmark = equal_weight_benchmark(market, timeline, panel, signals.scores)
        else:
            benchmark = index_benchmark(index.with_gaps_as_returns(), timeline)
    return GapReport(frame, float(ledger.equity[-1] - 1), float(benchmark.equity[-1] - 1))
