"""Forecast real bars with the built-in demonstration model. Needs no download.

The bars are Google's daily prices from 2004 to 2008, which come with matplotlib.

examples:
  kronos-rt demo
  kronos-rt demo --plot demo.png
  kronos-rt demo --model kronos-small
"""

import argparse
import time

from kronos_rt.cli import options
from kronos_rt.cli.forecasting import add_result_options, check_result_options, write_result
from kronos_rt.cli.output import say

_HORIZON = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `demo` to its parser."""
    options.add_model_options(parser, default="demo")
    options.add_sampling_options(parser, horizon=_HORIZON)
    parser.set_defaults(horizon=_HORIZON)
    add_result_options(parser)


def run(args: argparse.Namespace) -> None:
    """Forecast the sample bars as `args` ask, write the result, and say how long the forecast took."""
    from kronos_rt.io.samples import sample_bars

    check_result_options(args)
    runtime = options.load_runtime(args)
    bars = sample_bars()
    runtime.warmup(**options.given(args, "lookback", "horizon", "samples"))
    started = time.perf_counter()
    forecast = runtime.forecast(bars, **options.sampling_options(args))
    milliseconds = 1000 * (time.perf_counter() - started)
    write_result(forecast, args)
    say(
        f"The forecast took {milliseconds:,.0f} ms on the {runtime.backend} backend. "
        "Next: kronos-rt forecast FILE --model M"
    )
