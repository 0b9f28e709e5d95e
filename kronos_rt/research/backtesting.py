"""The paper's portfolio test: trade on signals, and compare the result with a benchmark and with controls."""

from typing import Any, Unpack

from kronos_rt.data.messages import plural
from kronos_rt.errors import OptionError
from kronos_rt.research.backtest_report import Backtest
from kronos_rt.research.benchmarks import equal_weight_benchmark, index_benchmark, read_index
from kronos_rt.research.controls import run_controls
from kronos_rt.research.gaps import report_gaps
from kronos_rt.research.market import Market
from kronos_rt.research.options import MARKET_OPTIONS, StudyOptions, check_option_names
from kronos_rt.research.portfolio import Ledger, Panel, Strategy, trade
from kronos_rt.research.signals import check_timeline, forecast_signals, recorded_signals
from kronos_rt.research.study import Study, open_market, start_instant
from kronos_rt.runtime import Runtime

_HORIZON = 10


def backtest(
    runtime: Runtime | Any,
    bars: Any,
    horizon: int = _HORIZON,
    *,
    top: int = Strategy.top,
    drop: int = Strategy.drop,
    hold: int = Strategy.hold,
    cost: float = Strategy.cost,
    benchmark: Any = None,
    **options: Unpack[StudyOptions],
) -> Backtest:
    """Hold the symbols with the best signals, and do the same on plain and random ones. The defaults are the paper's.

    Args:
        runtime: the model, from `kronos_rt.load`, which gives a signal at every bar. Or recorded signals in its place:
            a frame or a file like `Backtest.signals()`.
        bars: a frame, a table or a file, or a list of them, all of one bar size.
        horizon: the number of bars to forecast.
        top: the number of symbols to hold.
        drop: the most that are swapped after one bar.
        hold: the fewest bars from buying a symbol to selling it.
        cost: the cost of each purchase and each sale, as a fraction of its value.
        benchmark: an index's bars; by default, all the symbols at equal weight.
        **options: see `StudyOptions`. Here `lookback` is 90 and `preset` is "price" by default. Recorded signals use
            only `start`, `end`, `clean`, `adjusted` and `price_limit`.

    Returns:
        The report.

    Raises:
        OptionError: if an option is unknown or out of range, or there are too many bars x symbols.
        DataError: if the bars can't be read, differ in size or are too few, or if `benchmark` or the recorded signals
            don't match them.
        BackendError: if Dask is missing or its cluster fails.
    """
    check_option_names(backtest, options, StudyOptions)
    strategy = Strategy(top, drop, hold, cost)
    if isinstance(runtime, Runtime):
        options.setdefault("lookback", 90)
        options.setdefault("preset", "price")
        study = Study(runtime, bars, horizon, **options)
        market = study.market
        _check_market(market, strategy)
        positions = study.cutoff_positions(step=1, ahead=0)
        # What can't be used is refused before the long work of forecasting.
        check_timeline(market, market.timeline[positions.start :])
        if benchmark is not None:
            read_index(benchmark, market, market.timeline[positions.start :])
        signals = forecast_signals(study, positions)
        notes = signals.notes
    else:
        study, market = None, open_market(bars, options)
        _check_market(market, strategy)
        signals = recorded_signals(runtime, market, start_instant(options, market))
        notes = signals.notes + _unused_option_notes(horizon, options)

    timeline = signals.timeline
    index = None if benchmark is None else read_index(benchmark, market, timeline)
    panel = Panel.of(market, timeline)
    ledger = trade(signals.scores, panel, strategy)
    if index is None:
        record = equal_weight_benchmark(market, timeline, panel, signals.scores)
    else:
        record = index_benchmark(index, timeline)
    return Backtest(
        study=study,
        traded=signals,
        strategy=strategy,
        ledger=ledger,
        benchmark=record.equity,
        has_index=index is not None,
        controls=run_controls(signals, panel, strategy),
        gap_report=report_gaps(signals, strategy, ledger, record, index),
        notes=notes + _ledger_notes(ledger),
    )


def _check_market(market: Market, strategy: Strategy) -> None:
    market.check_one_size()
    if strategy.top > len(market.symbols):
        raise OptionError(f"`top` is {strategy.top}, and the bars hold only {plural(len(market.symbols), 'symbol')}")


def _unused_option_notes(horizon: int, options: StudyOptions) -> list[str]:
    """Return a note on the options of forecasts that were given beside recorded signals, if there are any."""
    used = (*MARKET_OPTIONS, "start", "progress")
    unused = [name for name, value in options.items() if name not in used and value is not None and value is not False]
    if horizon != _HORIZON:
        unused.insert(0, "horizon")
    if not unused:
        return []
    return [f"recorded signals make no use of {', '.join(f'`{name}`' for name in unused)}"]


def _ledger_notes(ledger: Ledger) -> list[str]:
    notes = []
    if ledger.unfilled:
        notes.append(f"{plural(ledger.unfilled, 'order')} lapsed on a locked or missing bar")
    if delisted := sum(fill.side == "delisted" for fill in ledger.trades):
        notes.append(f"{plural(delisted, 'holding')} whose bars ended turned into cash at the last close")
    return notes
