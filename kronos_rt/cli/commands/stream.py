"""Read bars as JSON lines, and answer each with a forecast.

HISTORY is a file of past bars, as for `forecast`. Each line of standard input then gets one flushed line:

  {"timestamp": "2024-06-03T09:35", "open": 10.1, "high": 10.3, "low": 10, "close": 10.2, "volume": 900}
  [{"symbol": "A", "timestamp": ...}, {"symbol": "B", "timestamp": ...}]
  {"op": "amend" | "retract" | "split" | "add" | "remove" | "forecast" | "refresh" | "save", ...}

examples:
  feed | kronos-rt stream btc.csv --model kronos-small --samples 10 --snapshot btc.stream
  feed | kronos-rt stream --model kronos-small --restore btc.stream --snapshot btc.stream
"""

import argparse

from kronos_rt.cli import options
from kronos_rt.cli.output import flag, say
from kronos_rt.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `stream` to its parser."""
    start = parser.add_mutually_exclusive_group(required=True)
    start.add_argument("history", metavar="HISTORY", nargs="?", help="past bars of one symbol or many")
    start.add_argument("--restore", metavar="FILE", help="go on from a snapshot, with the settings that it holds")
    options.add_model_options(parser)
    group = options.add_sampling_options(parser, horizon=1)
    options.add_quantiles_option(group)
    group.add_argument("--calibration", metavar="FILE", help="correct the quantiles with what `evaluate` saved")
    options.add_history_options(group)
    group = parser.add_argument_group("stream")
    group.add_argument("--paths", action="store_true", help="also give every sampled path")
    group.add_argument("--snapshot", metavar="FILE", help='save here on {"op": "save"}, and when the stream ends')
    group.add_argument(
        "--refresh-after",
        type=int,
        default=0,
        metavar="BARS",
        help="while waiting, build the next cache once statistics are this old; 32 never does (default: 0)",
    )
    options.add_reading_options(parser)


def run(args: argparse.Namespace) -> None:
    """Open or restore the stream that `args` describe, and answer standard input until it ends."""
    from kronos_rt.cli.serving import serve
    from kronos_rt.data.checks import whole_number
    from kronos_rt.io.readers.reading import read_table
    from kronos_rt.stream.snapshot import check_target

    whole_number("`refresh_after`", args.refresh_after, 0)
    if args.snapshot:
        check_target(args.snapshot)
    settings = options.sampling_options(args) | options.given(args, "calendar", "calibration")
    if args.restore:
        # A switch such as --raw is False when it is not given.
        conflicts = [flag(name) for name, value in settings.items() if value is not False]
        if not args.clean:
            conflicts.append("--no-clean")
        if conflicts:
            raise OptionError(f"{conflicts[0]} can't go with --restore: a snapshot has its settings")
        live = options.load_runtime(args).restore(args.restore)
    else:
        bars = read_table(args.history, options.read_options(args))
        live = options.load_runtime(args).stream(bars, clean=args.clean, **settings)
    if live.symbols:
        first = live.forecast()
        # This refuses bad quantiles once, at the start, instead of at every bar.
        first.quantiles(args.quantiles)
        for note in [*first.notes, *(f"left out {symbol}" for symbol in live.left_out)]:
            say(f"note: {note}")
    serve(live, args)
