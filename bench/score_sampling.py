"""Measure what stratified paths gain, and whether a forecast's error bars and bands are right.

    python bench/score_sampling.py corpus/*.parquet --model demo

Each random window is forecast with many seeds. Every path has the model's distribution, so all of them together give
that distribution, and with it the variance that independent paths would have.

- worth: the variance of the expected return from independent paths, over that from the paths that were sampled.
- error: the root mean square of `standard_error`, over the deviation of the expected return between seeds.
- covers: the share of the model's distribution that lies in the 80% band. A price on the band's edge counts half.

The time of a forecast and of a load are in test_sampling.py.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import kronos_rt
from kronos_rt.data.series import CLOSE


def random_windows(runtime: kronos_rt.Runtime, files: list[str], count: int, lookback: int) -> Iterator[pd.DataFrame]:
    """Yield `count` windows of `lookback` bars, from each of the `files` in turn, whose forecasts are reliable."""
    rng, frames = np.random.default_rng(0), [kronos_rt.read_bars(file) for file in files]
    found = 0
    while found < count:
        bars = frames[found % len(frames)]
        if "symbol" in bars:
            bars = bars[bars["symbol"] == rng.choice(bars["symbol"].unique())]
        end = rng.integers(min(lookback, len(bars)), len(bars) + 1)
        window = bars.iloc[max(end - lookback, 0) : end]
        try:
            is_reliable = runtime.forecast(window, 1, samples=1).reliable[0]
        except kronos_rt.DataError:  # There are too few bars since a split.
            continue
        if is_reliable:
            found += 1
            yield window


def score_window(runtime: kronos_rt.Runtime, window: pd.DataFrame, seeds: range, **options: Any) -> pd.DataFrame:
    """Return the worth, the error and the coverage of one `window` at each step, over `seeds`."""
    forecasts = [runtime.forecast(window, seed=seed, progress=False, **options) for seed in seeds]
    closes = np.concatenate([forecast.paths[0, :, :, CLOSE] for forecast in forecasts])
    independent_variance = (closes / forecasts[0].last_close[0]).var(0) / options["samples"]
    variance = np.var([forecast.expected_return[0] for forecast in forecasts], axis=0, ddof=1)
    claimed = np.mean([forecast.standard_error[0] ** 2 for forecast in forecasts], axis=0)
    bands = np.array([forecast.quantiles([0.1, 0.9])[0] for forecast in forecasts])
    covers = []
    for step, ordered in enumerate(np.sort(closes.T)):
        below = np.mean([ordered.searchsorted(bands[:, step], side) for side in ("left", "right")], axis=0)
        covers.append(np.diff(below).mean() / len(ordered))
    scores = {"worth": independent_variance / variance, "error": np.sqrt(claimed / variance), "covers": covers}
    return pd.DataFrame(scores, index=pd.RangeIndex(1, len(covers) + 1, name="bars ahead"))


def summary(scores: pd.DataFrame) -> pd.Series:
    """Return one step's figures over all windows. The harmonic mean of the worth is the least flattering average."""
    return pd.Series(
        {
            "worth, median": scores["worth"].median(),
            "worth, geometric mean": np.exp(np.log(scores["worth"]).mean()),
            "worth, harmonic mean": 1 / (1 / scores["worth"]).mean(),
            "error, 10th percentile": scores["error"].quantile(0.1),
            "error, median": scores["error"].median(),
            "error, 90th percentile": scores["error"].quantile(0.9),
            "covers": scores["covers"].mean(),
        }
    )


def main() -> None:
    """Print the figures for the first bar and the last."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--independent", action="store_true")
    numbers = {"windows": 36, "seeds": 100, "samples": 32, "horizon": 10, "lookback": 256, "threads": 1}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"(default: {default})")
    args = parser.parse_args()
    runtime = kronos_rt.load(args.model, threads=args.threads)
    options = {"horizon": args.horizon, "samples": args.samples, "independent": args.independent}
    scores = pd.concat(
        score_window(runtime, window, range(i * args.seeds, (i + 1) * args.seeds), **options)
        for i, window in enumerate(random_windows(runtime, args.files, args.windows, args.lookback))
    )
    print(f"{args.model}: {args.samples} paths, {args.windows} windows, {args.seeds} seeds each; bars ahead:")
    print(pd.DataFrame({step: summary(scores.loc[[step]]) for step in sorted({1, args.horizon})}).round(3).to_string())


if __name__ == "__main__":
    main()
