"""What `demo` and `forecast` share: the options for a forecast's outputs, and writing them."""

import argparse
from typing import TYPE_CHECKING

from kronos_rt.cli.options import add_quantiles_option
from kronos_rt.cli.output import add_output_options, check_outputs, emit, say, stdout_format, with_flags

if TYPE_CHECKING:
    from kronos_rt.forecast.result import Forecast

_PERCENT = ("prob_up", "expected_return", "volatility")
_MOST_NOTES = 12  # on cleaning; a symbol that is left out or unreliable is always named


def add_result_options(parser: argparse.ArgumentParser) -> None:
    group = add_output_options(parser)
    add_quantiles_option(group)
    group.add_argument("--summary", action="store_true", help="a row for each symbol, at the end of the horizon")
    group.add_argument("--paths", metavar="FILE", help="also write every sampled path")
    group.add_argument("--health", metavar="FILE", help="also write each symbol's status and what was cleaned")
    group.add_argument("--plot", metavar="FILE", help="also draw a .png, .svg or .pdf, of up to four symbols")


def check_result_options(args: argparse.Namespace, *inputs: str | None) -> None:
    from kronos_rt.forecast.result import quantile_levels

    quantile_levels(args.quantiles)
    check_outputs([args.output, args.paths, args.health], [args.plot], inputs)


def write_result(forecast: "Forecast", args: argparse.Namespace) -> None:
    from kronos_rt.io.writers import save_table

    frame = forecast.summary(args.quantiles) if args.summary else forecast.to_frame(args.quantiles)
    emit(frame, args, _readable(forecast, args) if stdout_format(args) == "table" else None)
    if args.paths:
        save_table(forecast.paths_frame(), args.paths)
    if args.health:
        save_table(forecast.health, args.health)
    if args.plot:
        forecast.plot(args.plot)
    for name in filter(None, (args.paths, args.health, args.plot)):
        say(f"wrote {name}")

    notes = forecast.notes
    urgent = (
        len(forecast.label.notes)
        + bool(forecast.dropped_rows)
        + len(forecast.left_out)
        + int((~forecast.reliable).sum())
    )
    for note in notes[: urgent + _MOST_NOTES]:
        say(f"note: {with_flags(note, args)}")
    if (more := len(notes) - urgent - _MOST_NOTES) > 0:
        say(f"note: {more} more symbols were cleaned; --health FILE lists them all")


def _readable(forecast: "Forecast", args: argparse.Namespace) -> str:
    """One series step by step, or a row for each of many."""
    from kronos_rt.data.clock import format_instant
    from kronos_rt.data.messages import plural
    from kronos_rt.io.writers import format_table, printable

    origin, (series, samples, horizon, _) = forecast.inputs[0], forecast.paths.shape
    model = forecast.label.title
    lines = [
        f"{model}: {plural(samples, 'path')} of {plural(horizon, 'bar')}"
        + f", times in {origin.zone}" * bool(origin.zone)
    ]
    hidden = ["note", *["status"] * bool(forecast.reliable.all())]
    if series > 1 or args.summary:
        frame = forecast.summary(args.quantiles)
    else:
        last = format_instant(origin.history.instants[-1], origin.zone)[:19].removesuffix("T00:00:00").replace("T", " ")
        name = f"{origin.symbol}: " if origin.symbol else ""
        lines.append(
            f"{name}{len(origin.history.instants)} bars to {last}, last close {origin.last_close:.10g}; "
            f"volatility ahead {forecast.volatility[0]:.2%}"
        )
        frame = forecast.to_frame(args.quantiles)
        hidden += ["symbol", "amount", *["volume"] * (not frame["volume"].any())]
    frame = frame.drop(columns=hidden, errors="ignore").rename(columns=lambda name: name.removeprefix("close_"))
    table = format_table(frame.rename(columns={"expected_return": "return"}), (*_PERCENT, "return"))
    return "\n".join([*map(printable, lines), "", table])
