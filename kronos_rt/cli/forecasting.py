"""What `demo` and `forecast` share: the options for a forecast's outputs, and writing them."""

import argparse
from typing import TYPE_CHECKING

from kronos_rt.cli.options import add_quantiles_option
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
    from kronos_rt.forecast.result import Forecast

_PERCENT_COLUMNS = ("prob_up", "return", "volatility")
_MOST_CLEANING_NOTES = 12


def add_result_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for a forecast's outputs to `parser`."""
    group = add_output_options(parser)
    add_quantiles_option(group)
    group.add_argument("--summary", action="store_true", help="a row for each symbol, at the end of the horizon")
    group.add_argument("--paths", metavar="FILE", help="also write every sampled path")
    group.add_argument("--health", metavar="FILE", help="also write each symbol's status and what was cleaned")
    group.add_argument("--plot", metavar="FILE", help="also draw a .png, .svg or .pdf, of up to four symbols")


def check_result_options(args: argparse.Namespace, *inputs: str | None) -> None:
    """Raise OptionError if `args` has bad quantiles, or an output that is unusable or is one of the `inputs`."""
    from kronos_rt.forecast.result import quantile_levels

    quantile_levels(args.quantiles)
    check_outputs([args.output, args.paths, args.health], [args.plot], inputs)


def write_result(forecast: "Forecast", args: argparse.Namespace) -> None:
    """Write `forecast` to standard output and to the files that `args` name, and then say its notes."""
    from kronos_rt.io.writers import save_table

    frame = forecast.summary(args.quantiles) if args.summary else forecast.to_frame(args.quantiles)
    table_text = _table_text(forecast, args) if stdout_format(args) == "table" else None
    write_frame(frame, args, table_text)
    if args.paths:
        save_table(forecast.paths_frame(), args.paths)
    if args.health:
        save_table(forecast.health, args.health)
    if args.plot:
        forecast.plot(args.plot)
    say_written(args.paths, args.health, args.plot)
    _say_notes(forecast, args)


def _say_notes(forecast: "Forecast", args: argparse.Namespace) -> None:
    """Say every warning, but only the first notes on cleaning. `Forecast.notes` puts those last."""
    notes = forecast.notes
    warnings = len(forecast.label.notes) + len(forecast.left_out) + int((~forecast.reliable).sum())
    if forecast.dropped_rows:
        warnings += 1
    shown = warnings + _MOST_CLEANING_NOTES
    for note in notes[:shown]:
        say(f"note: {with_flags(note, args)}")
    if len(notes) > shown:
        say(f"note: {len(notes) - shown} more symbols were cleaned; --health FILE lists them all")


def _table_text(forecast: "Forecast", args: argparse.Namespace) -> str:
    """Return the forecast for a terminal: one series step by step, or a row for each of many."""
    from kronos_rt.data.clock import format_instant
    from kronos_rt.data.messages import plural
    from kronos_rt.io.writers import format_table, printable

    first = forecast.inputs[0]
    series, samples, horizon, _ = forecast.paths.shape
    heading = f"{forecast.label.title}: {plural(samples, 'path')} of {plural(horizon, 'bar')}"
    if first.zone:
        heading += f", times in {first.zone}"
    lines = [heading]
    hidden = list(forecast.label.fields)  # The heading already says what these columns do.
    if forecast.reliable.all():
        hidden.append("status")

    if series > 1 or args.summary:
        frame = forecast.summary(args.quantiles)
    else:
        last = format_instant(first.history.instants[-1], first.zone)[:19].removesuffix("T00:00:00").replace("T", " ")
        name = f"{first.symbol}: " if first.symbol else ""
        lines.append(
            f"{name}{len(first.history.instants)} bars to {last}, last close {first.last_close:.10g}; "
            f"volatility ahead {forecast.volatility[0]:.2%}"
        )
        frame = forecast.to_frame(args.quantiles)
        hidden += ["symbol", "amount"]
        if not frame["volume"].any():
            hidden.append("volume")
    frame = frame.drop(columns=hidden, errors="ignore")
    frame = frame.rename(columns=lambda name: name.removeprefix("close_").removeprefix("expected_"))
    return "\n".join([*map(printable, lines), "", format_table(frame, _PERCENT_COLUMNS)])
