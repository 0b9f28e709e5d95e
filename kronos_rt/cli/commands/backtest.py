"""Trade the paper's top-k portfolio on a model's forecasts, or on recorded signals.

The signal at each bar's close is the mean forecast close over the last close. Orders fill at the next bar's open.
The same rules are run on momentum, reversal and random signals, and the model has to beat them all.

examples:
  kronos-rt backtest csi300.parquet --model kronos-small --start 2024-07-01 --plot equity.png
  kronos-rt backtest stocks/*.csv --model kronos-small --top 10 --drop 2 --benchmark spy.csv
  kronos-rt backtest csi300.parquet --model kronos-small --signals pred.parquet --resume run/
  kronos-rt backtest csi300.parquet --from-signals pred.parquet --cost 0.003
"""

import argparse

from kronos_rt.cli import options, studies
from kronos_rt.cli.output import check_outputs, say_written
from kronos_rt.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `backtest` to its parser."""
    options.add_model_options(parser, default="")  # --from-signals can take its place.
    options.add_sampling_options(
        parser, horizon=10, lookback=90, preset="price", samples=10, temperature=0.6, top_p=0.9
    )
    studies.add_study_options(parser)
    group = parser.add_argument_group("portfolio")
    group.add_argument("--from-signals", metavar="FILE", help="trade these scores, in place of --model's")
    group.add_argument("--top", type=int, metavar="K", help="symbols to hold (default: 50)")
    group.add_argument("--drop", type=int, metavar="N", help="the most to swap after one bar (default: 5)")
    group.add_argument("--hold", type=int, metavar="BARS", help="the shortest holding (default: 5)")
    group.add_argument("--cost", type=float, metavar="X", help="of each purchase and each sale (default: 0.0015)")
    group.add_argument("--benchmark", metavar="FILE", help="an index's bars (default: all symbols at equal weight)")
    group = studies.add_report_options(parser, "the equity at each bar")
    group.add_argument("--signals", metavar="FILE", help="also write the scores for Qlib, as .parquet or .csv")
    group.add_argument("--trades", metavar="FILE", help="also write every fill")
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    """Run the backtest that `args` describe, and write its report, signals and trades."""
    from kronos_rt.io.writers import save_table
    from kronos_rt.research import backtest

    if bool(args.model) == bool(args.from_signals):
        raise OptionError("give either `model` or `from_signals`")
    if args.from_signals and (unused := options.model_options(args)):
        raise OptionError(f"`{next(iter(unused))}` is for a model, and `from_signals` needs none")
    inputs = [*args.files, args.benchmark, args.from_signals]
    check_outputs([args.output, args.signals, args.trades], [args.plot], inputs)
    bars = studies.read_files(args.files, args)
    index = studies.read_files([args.benchmark], args) if args.benchmark else None
    strategy = options.given(args, "top", "drop", "hold", "cost")
    source = args.from_signals or options.load_runtime(args)
    result = backtest(source, bars, benchmark=index, **strategy, **studies.study_options(args))
    if args.signals:
        result.save_signals(args.signals)
    if args.trades:
        save_table(result.trades(), args.trades)
    studies.save_report(result, args)
    studies.print_report(result, args)
    say_written(args.signals, args.trades)
