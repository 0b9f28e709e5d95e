"""What `demo` and `forecast` share: the options for a forecast's outputs, and writing them."""

import argparse
from typing import TYPE_CHECKING

from kronos_rt.cli.options import add_quantiles_option, given
from kronos_rt.cli.output import (
    add_output_options,
    check_outputs,
    say,
    say_written,
    stdout_format,
    with_flags,
    write_frame,
)

if TYPE_CHECKING:
    import pandas as pd

    from kronos_rt.forecast.result import Forecast

_MOST_CLEANING_NOTES = 12
_RISK_OPTIONS = ("stop", "target", "level")


def add_result_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for a forecast's outputs to `parser`."""
    group = add_output_options(parser)
    add_quantiles_option(group)
    group.add_argument("--summary", action="store_true", help="a row for each symbol, at the end of the horizon")
    group.add_argument("--paths", metavar="FILE", help="also write every sampled path")
    group.add_argument("--health", metavar="FILE", help="also write each symbol's status and what was cleaned")
    group.add_argument("--plot", metavar="FILE", help="also draw a .png, .svg or .pdf, of up to four symbols")
    group = parser.add_argument_group("risk (any of these adds the risk of a position to --summary)")
    group.add_argument("--stop", type=float, metavar="MOVE", help="such as -0.05 for a fall of 5%%; positive if short")
    group.add_argument("--target", type=float, metavar="MOVE", help="such as 0.08; negative if short")
    group.add_argument("--level", type=float, metavar="P", help="of the value at risk (default: 0.95)")


def check_result_options(args: argparse.Namespace, *inputs: str | None) -> None:
    """Raise OptionError if `args` has a bad value, or an output that is unusable or is one of the `inputs`."""
    from kronos_rt.forecast.result import quantile_levels
    from kronos_rt.forecast.risk import Position

    quantile_levels(args.quantiles)
    Position(**given(args, *_RISK_OPTIONS))
    check_outputs([args.output, args.paths, args.health], [args.plot], inputs)


def write_result(forecast: "Forecast", args: argparse.Namespace) -> None:
    """Write `forecast` to the files that `args` name and to standard output, and then say its notes."""
    from kronos_rt.io.writers import save_table

    position = given(args, *_RISK_OPTIONS)
    frame = forecast.summary(args.quantiles) if args.summary or position else forecast.to_frame(args.quantiles)
    risk = None
    if position:
        risk = forecast.risk(**position, quantiles=args.quantiles)
        risk = risk[[name for name in risk if name == "symbol" or name not in frame]]
        for name in risk.columns.drop("symbol", errors="ignore"):
            frame.insert(frame.columns.get_loc("status"), name, risk[name])
    table_text = _table_text(forecast, risk, args) if stdout_format(args) == "table" else None

    # A reader that closes the pipe early, as `head` does, ends the command. So the files come first.
    if args.paths:
        save_table(forecast.paths_frame(), args.paths)
    if args.health:
        save_table(forecast.health, args.health)
    if args.plot:
        forecast.plot(args.plot)
    write_frame(frame, args, table_text)
    say_written(args.paths, args.health, args.plot)
    _say_notes(forecast, args)


def _say_notes(forecast: "Forecast", args: argparse.Namespace) -> None:
    """Say every warning, but only the first notes on cleaning. The notes on levels were logged when they arose."""
    warnings = [note for note in forecast.warning_notes if note not in forecast.level_notes]
    cleaning = forecast.cleaning_notes
    for note in warnings + cleaning[:_MOST_CLEANING_NOTES]:
        say(f"note: {with_flags(note, args)}")
    if len(cleaning) > _MOST_CLEANING_NOTES:
        say(f"note: {len(cleaning) - _MOST_CLEANING_NOTES} more symbols were cleaned; --health FILE lists them all")


def _table_text(forecast: "Forecast", risk: "pd.DataFrame | None", args: argparse.Namespace) -> str:
    """Return the forecast for a terminal, and under it the `risk` figures, if they were asked for."""
    from kronos_rt.forecast.display import as_column, as_text
    from kronos_rt.io.writers import printable

    heading, frame = forecast.overview(args.quantiles, args.summary)
    lines = [*map(printable, heading), "", as_text(frame)]
    if risk is not None:
        # One symbol's figures fit a terminal better as a column than as a row.
        lines += ["", as_column(risk.drop(columns="symbol", errors="ignore")) if len(risk) == 1 else as_text(risk)]
    return "\n".join(lines)
