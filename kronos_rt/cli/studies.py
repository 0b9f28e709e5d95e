"""What `evaluate`, `backtest` and `simulate` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kronos_rt.cli import options
from kronos_rt.cli.output import say, with_flags

if TYPE_CHECKING:
    from kronos_rt.data.series import Series
    from kronos_rt.research import Backtest, Evaluation

_WALK = ("start", "end", "calendar", "clean", "adjusted", "price_limit", "scheduler", "resume")


def restate_defaults(group: argparse._ArgumentGroup, **defaults: object) -> None:
    """Put a command's own defaults in the help of shared options."""
    for action in group._group_actions:
        if action.dest in defaults:
            action.help = f"{(action.help or '').partition(' (default')[0]} (default: {defaults[action.dest]})"


def add_history_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--calendar", metavar="CODE", help="skip an exchange's holidays, such as XNYS or XSHG")
    group.add_argument("--no-clean", dest="clean", action="store_false", help="keep bad ticks, halts and splits")


def add_walk_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The files, the period and where the work is done. Returns their group, for the command's own."""
    parser.add_argument("files", nargs="+", metavar="FILE", help="bars of one size; - is standard input")
    group = parser.add_argument_group("walk-forward")
    group.add_argument("--start", metavar="DATE", help="the earliest cutoff; bars before it serve as history")
    group.add_argument("--end", metavar="DATE", help="ignore bars after this date or time")
    add_history_options(group)
    group.add_argument("--adjusted", action="store_true", help="the prices have no splits, so every gap is a return")
    group.add_argument(
        "--price-limit", type=float, metavar="X", help="the daily limit, such as 0.1; 0 is none (default: inferred)"
    )
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on a Dask cluster, such as tcp://127.0.0.1:8786")
    group.add_argument("--resume", metavar="FOLDER", help="keep finished shards here, and go on from those it holds")
    return group


def walk_options(args: argparse.Namespace) -> dict[str, Any]:
    return options.sampling_options(args) | options.given(args, *_WALK)


def read_files(names: list[str], args: argparse.Namespace) -> list["Series"]:
    from kronos_rt.research.market import read_universe

    return read_universe([options.source(name) for name in names], options.read_options(args))


def add_report_options(parser: argparse.ArgumentParser, rows: str) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help=f".json: the report; .csv or .parquet: {rows}")
    group.add_argument("--format", choices=("table", "json"), default="table", help="of standard output")
    group.add_argument("--plot", metavar="FILE", help="also draw a .png, .svg or .pdf")
    return group


def write_report(report: "Evaluation | Backtest", args: argparse.Namespace) -> None:
    from kronos_rt.io.files import atomic
    from kronos_rt.io.writers import save_table

    if args.output and Path(args.output).suffix.lower() == ".json":
        with atomic(args.output) as staged:
            staged.write_text(report.to_json() + "\n", encoding="utf-8")
    elif args.output:
        save_table(report.to_frame(), args.output)
    if args.plot:
        report.plot(args.plot)
    print(report.to_json() if args.format == "json" else report, flush=True)
    for note in report.notes:
        say(f"note: {with_flags(note, args)}")
    for name in filter(None, (args.output, args.plot)):
        say(f"wrote {name}")
