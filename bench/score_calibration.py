"""What the 80% band covers on later dates, before and after it is calibrated on earlier ones.

    python bench/score_calibration.py corpus/*.parquet --preset price

Each file has a calibration of its own, from the first half of its dates, and is scored on the second. Of a large
universe only some symbols are taken, since many dates say more than many symbols of one date.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import kronos_rt
from kronos_rt.data.clock import format_instant
from kronos_rt.research import evaluate
from kronos_rt.research.market import read_universe


def score_file(runtime, file, args):
    """The coverage on a file's later dates: before calibration, and after it with its interval."""
    universe = read_universe(file)
    dates = max(len(series.instants) for series in universe) // args.horizon
    universe = universe[:: max(len(universe) * dates // args.forecasts, 1)]
    # An odd step keeps the cutoffs from all falling on the same few times of day.
    step = max(sum(len(series.instants) for series in universe) // args.forecasts, args.horizon) | 1
    # A start is given so that the whole file is scored, training dates included.
    start = format_instant(min(series.instants[: args.lookback][-1] for series in universe), universe[0].zone)
    options = {"step": step, "start": start, "lookback": args.lookback, "preset": args.preset, "garch": False}
    report = evaluate(runtime, universe, args.horizon, **options)
    cutoffs = report.scores["cutoff"]
    later = cutoffs >= np.unique(cutoffs)[report.bootstrap.dates // 2]
    after = report.held_out_coverage()
    return {"later forecasts": later.sum(), "before": report.scores["model inside"][later].mean(), **after._asdict()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--preset")
    parser.add_argument("--lookback", type=int, default=90)
    parser.add_argument("--horizon", type=int, default=10)
    parser.add_argument("--forecasts", type=int, default=2000, help="for each file, roughly")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    runtime = kronos_rt.load(args.model, threads=args.threads)
    table = pd.DataFrame({Path(file).stem: score_file(runtime, file, args) for file in args.files}).T
    table = table.rename(columns={"value": "after"})
    counts = table["later forecasts"]
    table.loc["all"] = {"later forecasts": counts.sum(), **(counts @ table[["before", "after"]] / counts.sum())}
    print(table.astype({"later forecasts": int}).to_string(float_format="{:.1%}".format, na_rep=""))


if __name__ == "__main__":
    main()
