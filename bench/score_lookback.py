"""Score the default lookback against the longest one, on windows grouped by how well the model sees the longest.

    python bench/score_lookback.py corpus/*.parquet

The score is the CRPS of the close 8 bars ahead, over that of a random walk which resamples the last 128 returns. Each
window's CRPS is in units of the walk's own spread, so that every market counts alike.
"""

import argparse

import numpy as np
import pandas as pd

import kronos_rt
from kronos_rt.data.scaling import statistics
from kronos_rt.data.series import CLOSE
from kronos_rt.data.visibility import HIDDEN, RECENT_BARS, choose_lookback, grade_visibility
from kronos_rt.forecast.inputs import forecast_history, make_input, usable_history
from kronos_rt.forecast.sampling import sample_paths
from kronos_rt.forecast.settings import resolve_settings
from kronos_rt.io.readers.reading import to_series
from kronos_rt.research.metrics import crps, random_walk

HORIZON = 8
GROUPS = {"under 0.02": 0.02, "0.02 to 0.04": 0.04, "0.04 and over": np.inf}


def random_cutoffs(files, count, lookback, rng):
    """Yield a series and a number of bars, evenly among all that have a full history and an outcome."""
    series = [one for file in files for one in to_series(file) if len(one.instants) > lookback + HORIZON]
    sizes = np.array([len(one.instants) - lookback - HORIZON for one in series])
    for index in rng.choice(len(series), count, p=sizes / sizes.sum()):
        yield series[index], lookback + int(rng.integers(sizes[index]))


def is_unreliable(closes):
    recent = closes[-choose_lookback(closes, HORIZON) :]
    return grade_visibility(recent, recent.mean(), recent.std(), HORIZON) >= HIDDEN


def score(runtime, settings, series, end, rng):
    past, actual = series.cut(0, end), series.columns[CLOSE][end + HORIZON - 1 : end + HORIZON]
    histories = usable_history(past, settings.lookback), forecast_history(past, settings)
    inputs = [make_input(past, history, series.instants[end : end + HORIZON]) for history in histories]
    closes = sample_paths(runtime.engine, inputs, settings)[:, :, -1, CLOSE]
    walk = random_walk(histories[0].values[-129:, CLOSE], HORIZON, 1000, rng)[-1:]
    return [crps(samples, actual)[0] / walk.std() for samples in (closes[:1], closes[1:], walk)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--surveyed", type=int, default=60_000, help="windows to sort into the groups")
    parser.add_argument("--scored", type=int, default=400, help="windows to forecast in each group")
    args = parser.parse_args()

    runtime, rng = kronos_rt.load(args.model, threads=1), np.random.default_rng(0)
    settings = resolve_settings(runtime.engine, HORIZON, independent=True)  # This CRPS is unbiased for such paths.
    groups, unreliable = {name: [] for name in GROUPS}, []
    for series, end in random_cutoffs(args.files, args.surveyed, settings.lookback, rng):
        try:
            values = usable_history(series.cut(0, end), settings.lookback).values
        except kronos_rt.DataError:  # There are too few bars since a split.
            continue
        closes = values[:, CLOSE]
        move = np.abs(np.diff(closes[-RECENT_BARS - 1 :])).mean() / statistics(values).scale[CLOSE]
        groups[next(name for name, limit in GROUPS.items() if move < limit)].append((series, end))
        unreliable.append(is_unreliable(closes))

    table = {}
    for name, windows in groups.items():
        longest, default, walk = np.mean([score(runtime, settings, *one, rng) for one in windows[: args.scored]], 0)
        table[name] = {
            "share": len(windows) / len(unreliable),
            "scored": len(windows[: args.scored]),
            "longest lookback": longest / walk,
            "default lookback": default / walk,
        }
    print(pd.DataFrame.from_dict(table, orient="index").rename_axis("mean move").round(3).to_string())
    print(f"unreliable with the default lookback: {np.mean(unreliable):.2%} of {len(unreliable):,} windows")


if __name__ == "__main__":
    main()
