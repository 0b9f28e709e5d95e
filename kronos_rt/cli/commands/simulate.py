"""Continue a file's symbols with synthetic bars, for any length.

Each forecast of --horizon bars becomes history for the next. The output is bars that every other command reads.

examples:
  kronos-rt simulate btc.csv --model kronos-small --length 10000 --output synthetic.parquet
  kronos-rt simulate aapl.csv --model kronos-small --length 250 --samples 100 --calendar XNYS --output years.csv
"""

import argparse

from kronos_rt.cli import options
from kronos_rt.cli.output import add_output_options, check_outputs, say, write_frame


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `simulate` to its parser."""
    parser.add_argument("file", metavar="FILE", help="bars of one symbol or many; - is standard input")
    parser.add_argument("--length", type=int, default=1000, metavar="BARS", help="to make (default: 1000)")
    options.add_model_options(parser)
    group = options.add_sampling_options(parser, horizon=32, preset="synthetic", samples=1, top_p=0.95)
    group.add_argument("--as-of", metavar="DATE", help="ignore bars after this date or time")
    options.add_history_options(group)
    add_output_options(parser)
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    """Simulate from the file that `args` name, and write the bars."""
    from kronos_rt.io.readers.reading import read_table
    from kronos_rt.research import simulate

    check_outputs([args.output], inputs=[args.file])
    bars = read_table(options.source(args.file), options.read_options(args))
    runtime = options.load_runtime(args)
    arguments = options.given(args, "calendar", "as_of", "clean") | options.sampling_options(args)
    write_frame(simulate(runtime, bars, args.length, **arguments), args)
    for note in runtime.label.notes:
        say(f"note: {note}")
