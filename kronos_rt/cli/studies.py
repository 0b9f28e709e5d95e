"""What `evaluate` and `backtest` share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kronos_rt.cli import options
from kronos_rt.cli.output import say, say_written, with_flags

if TYPE_CHECKING:
    from kronos_rt.data.series import Series
    from kronos_rt.research import Backtest, Evaluation


def add_study_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the files and the walk-forward options to `parser`, and return their group, for the command's own options."""
    parser.add_argument("files", nargs="+", metavar="FILE", help="bars of one size; - is standard input")
    group = parser.add_argument_group("walk-forward")
    group.add_argument("--live", action="store_true", help="the forecasts that `stream` would have given")
    group.add_argument("--start", metavar="DATE", help="the earliest cutoff (default: after the training dates)")
    group.add_argument("--end", metavar="DATE", help="ignore bars after this date or time")
    options.add_history_options(group)
    group.add_argument("--adjusted", action="store_true", help="the prices have no splits, so none is inferred")
    group.add_argument(
        "--price-limit", type=float, metavar="X", help="the daily limit, such as 0.1; 0 is none (default: inferred)"
    )
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on a Dask cluster, such as tcp://127.0.0.1:8786")
    group.add_argument("--resume", metavar="FOLDER", help="keep finished shards here, and go on from those it holds")
    return group


def study_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the horizon and the `StudyOptions` that `args` give, as keyword arguments."""
    from kronos_rt.research.options import StudyOptions

    return options.given(args, "horizon", *StudyOptions.__annotations__)


def read_files(names: list[str], args: argparse.Namespace) -> list["Series"]:
    """Return the series of the named files, read as `args` ask. Raises DataError if they can't be read."""
    from kronos_rt.research.market import read_universe

    return read_universe([options.source(name) for name in names], options.read_options(args))


def add_report_options(parser: argparse.ArgumentParser, rows: str) -> argparse._ArgumentGroup:
    """Add a report's outputs to `parser`, and return their group. `rows` says in the help what its table holds."""
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help=f".json: the report; .csv or .parquet: {rows}")
    group.add_argument("--format", choices=("table", "json"), default="table", help="of standard output")
    group.add_argument("--plot", metavar="FILE", help="also draw a .png, .svg or .pdf")
    return group


def save_report(report: "Evaluation | Backtest", args: argparse.Namespace) -> None:
    """Write `report` to the files that --output and --plot name in `args`."""
    from kronos_rt.io.files import atomic
    from kronos_rt.io.writers import save_table

    if args.output and Path(args.output).suffix.lower() == ".json":
        with atomic(args.output) as staged:
            staged.write_text(report.to_json() + "\n", encoding="utf-8")
    elif args.output:
        save_table(report.to_frame(), args.output)
    if args.plot:
        report.plot(args.plot)


def print_report(report: "Evaluation | Backtest", args: argparse.Namespace) -> None:
    """Print `report` as `args` ask, and say its notes. A closed pipe ends the command here, so files go first."""
    print(report.to_json() if args.format == "json" else report, flush=True)
    for note in report.notes:
        say(f"note: {with_flags(note, args)}")
    say_written(args.output, args.plot)
