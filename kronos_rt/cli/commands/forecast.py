"""Forecast the next bars of a file's symbols.

FILE is an export as it was saved: CSV or TSV (compressed too), Parquet, Feather, xlsx or JSON.

examples:
  kronos-rt forecast btc.csv --model kronos-small
  kronos-rt forecast aapl.csv --model kronos-small --horizon 10 --calendar XNYS --plot aapl.png
  kronos-rt forecast stocks.parquet --model kronos-small --as-of 2024-06-28 --summary --output scan.csv
  kronos-rt forecast btc.csv --model kronos-small --samples 200 --stop -0.05 --target 0.08
  cat bars.csv | kronos-rt forecast - --model demo --format json
"""

import argparse

from kronos_rt.cli import options
from kronos_rt.cli.forecasting import add_result_options, check_result_options, write_result
from kronos_rt.io.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `forecast` to its parser."""
    parser.add_argument("file", metavar="FILE", help="bars of one symbol or many; - is standard input")
    options.add_model_options(parser)
    group = options.add_sampling_options(parser)
    group.add_argument("--as-of", metavar="DATE", help="ignore bars after this date or time")
    group.add_argument("--future", metavar="FILE", help="the timestamps to forecast, one a line (default: inferred)")
    group.add_argument("--calibration", metavar="FILE", help="correct the quantiles, as saved by `evaluate`")
    options.add_history_options(group)
    add_result_options(parser)
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    """Forecast the file that `args` name, and write the result."""
    from kronos_rt.forecast.universe import read_future
    from kronos_rt.io.readers.reading import read_table

    check_result_options(args, args.file, args.future, args.calibration)
    reading = options.read_options(args)
    bars = read_table(options.source(args.file), reading)
    future = None
    if args.future:
        lines = user_path(args.future).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        # A line with no digit is a header or is blank.
        future = read_future([line for line in lines if any(map(str.isdigit, line))], reading)
    forecast = options.load_runtime(args).forecast(
        bars,
        future=future,
        calendar=args.calendar,
        as_of=args.as_of,
        calibration=args.calibration,
        clean=args.clean,
        **options.sampling_options(args),
    )
    write_result(forecast, args)
