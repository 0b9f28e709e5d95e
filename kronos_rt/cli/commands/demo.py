"""Forecast real bars with the built-in demonstration model. Needs no download.

The bars are Google's daily prices from 2004 to 2008, which come with matplotlib.

examples:
  kronos-rt demo
  kronos-rt demo --plot demo.png
  kronos-rt demo --model kronos-small
"""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from kronos_rt.cli import options
from kronos_rt.cli.forecasting import add_result_options, check_result_options, write_result
from kronos_rt.cli.output import say

if TYPE_CHECKING:
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, default="demo")
    options.add_sampling_options(parser, horizon=12)
    add_result_options(parser)


def sample_bars() -> "pd.DataFrame":
    import numpy as np
    import pandas as pd

    # By its path, because importing matplotlib takes longer than all the rest.
    folder = Path(find_spec("matplotlib").origin).parent  # type: ignore[union-attr, arg-type]
    with np.load(folder / "mpl-data" / "sample_data" / "goog.npz") as archive:
        return pd.DataFrame(archive["price_data"]).assign(symbol="GOOG")


def run(args: argparse.Namespace) -> None:
    check_result_options(args)
    rt, bars, sampling = options.load_runtime(args), sample_bars(), options.sampling_options(args)
    rt.warmup(**options.given(args, "lookback", "horizon", "samples"))
    started = time.perf_counter()
    forecast = rt.forecast(bars, **sampling)
    took = time.perf_counter() - started
    write_result(forecast, args)
    say(f"The forecast took {1000 * took:,.0f} ms on the {rt.backend} backend. Next: kronos-rt forecast FILE --model M")
