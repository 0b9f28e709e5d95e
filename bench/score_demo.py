"""Score a model's 12-bar forecasts of the close against a bootstrapped random walk's.

    python bench/score_demo.py corpus/*.parquet --since 2024-08-01

Forecasts use the default settings. Each window's CRPS is in units of its history's typical move, so that every
market counts alike, and is averaged over the 12 bars. The random walk resamples the same history's returns.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import kronos_rt
from kronos_rt.data.series import CLOSE
from kronos_rt.research.metrics import crps, random_walk

HORIZON = 12
WALKS = 1000


def score_file(runtime, file, since, windows, lookback, rng):
    """A row for each of up to `windows` random windows whose 12 bars don't overlap and lie at or after `since`."""
    bars = kronos_rt.read_bars(file)
    series = [rows for _, rows in bars.groupby("symbol")] if "symbol" in bars else [bars]
    candidates = []
    for rows in series:
        bars_before = int((rows["timestamp"].dt.tz_localize(None) < since).sum())
        least_history = max(min(len(rows) // 2, 500), 64)
        first = max(bars_before, least_history)
        candidates += [(rows, start) for start in range(first, len(rows) - HORIZON + 1, HORIZON)]
    for seed, index in enumerate(rng.permutation(len(candidates))[:windows]):
        rows, start = candidates[index]
        try:
            forecast = runtime.forecast(rows.iloc[max(start - 2000, 0) : start], HORIZON, lookback=lookback, seed=seed)
        except kronos_rt.DataError:  # There are too few bars since a split.
            continue
        actual = rows["close"].to_numpy()[start : start + HORIZON]
        history = forecast.inputs[0].history.values[:, CLOSE]
        typical_move = np.diff(history).std()
        model_crps = forecast.crps(actual[None])[0] / typical_move
        walk_crps = crps(random_walk(history, HORIZON, WALKS, rng), actual) / typical_move
        low, high = forecast.quantiles([0.1, 0.9])[0].T
        inside = (low <= actual) & (actual <= high)
        yield {
            "file": Path(file).stem,
            "crps": model_crps.mean(),
            "walk": walk_crps.mean(),
            "last_crps": model_crps[-1],
            "last_walk": walk_crps[-1],
            "inside": inside.mean(),
            "last_inside": inside[-1],
        }


def summary(scores):
    mean = scores.mean(numeric_only=True)
    return {
        "windows": len(scores),
        "CRPS ratio": mean["crps"] / mean["walk"],
        "at bar 12": mean["last_crps"] / mean["last_walk"],
        "80% band covers": mean["inside"],
        "covers at bar 12": mean["last_inside"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--since", type=pd.Timestamp, default=pd.Timestamp.min, help="the first date to forecast")
    parser.add_argument("--windows", type=int, default=400, help="for each file")
    parser.add_argument("--lookback", type=int)
    parser.add_argument("--precision", default="float32")
    args = parser.parse_args()

    runtime, rng = kronos_rt.load(args.model, precision=args.precision, threads=1), np.random.default_rng(0)
    rows = []
    for file in args.files:
        rows += score_file(runtime, file, args.since, args.windows, args.lookback, rng)
    scores = pd.DataFrame(rows)
    table = {file: summary(part) for file, part in scores.groupby("file")} | {"all": summary(scores)}
    print(pd.DataFrame.from_dict(table, orient="index").round(3).to_string())


if __name__ == "__main__":
    main()
