"""A case as a function to call, through the interface that users call."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kronos_rt.benchmark.case import Case

if TYPE_CHECKING:
    from kronos_rt.runtime import Runtime

Call = Callable[[], object]
_START, _BAR = np.datetime64("2024-01-01T00:00", "us"), np.timedelta64(5, "m")


def random_bars(rows: int, seed: int = 0) -> pd.DataFrame:
    """A random walk of five-minute bars. What the numbers are doesn't change the time that they take."""
    rng = np.random.default_rng(seed)
    ticks = 100 * np.exp(rng.normal(0, 1e-3, 4 * rows).cumsum()).reshape(rows, 4)
    prices = {"open": ticks[:, 0], "high": ticks.max(1), "low": ticks.min(1), "close": ticks[:, 3]}
    volume = rng.lognormal(7, 0.5, rows)
    return pd.DataFrame({"timestamp": _START + _BAR * np.arange(rows), **prices, "volume": volume})


def _histories(case: Case) -> pd.DataFrame:
    if case.series == 1:
        return random_bars(case.lookback)
    return pd.concat([random_bars(case.lookback, i).assign(symbol=f"S{i}") for i in range(case.series)])


def forecast_call(runtime: "Runtime", case: Case) -> Call:
    bars = _histories(case)
    return lambda: runtime.forecast(bars, case.horizon, samples=case.samples, lookback=case.lookback, progress=False)


def stream_calls(runtime: "Runtime", case: Case) -> tuple[Call, Call]:
    """One update of every series, and what a host does between bars: refresh before an update has to."""
    live = runtime.stream(_histories(case), case.horizon, samples=case.samples, lookback=case.lookback)
    # The history again, backwards and forwards, so that the feed never ends and never jumps.
    walks = [random_bars(case.lookback, i).to_numpy()[::-1, 1:].tolist() for i in range(case.series)]
    feed = enumerate(itertools.cycle(zip(*(walk + walk[::-1] for walk in walks), strict=True)), case.lookback)

    def update() -> object:
        row, bars = next(feed)
        when = _START + _BAR * row
        if case.series == 1:
            return live.update(when, *bars[0])
        return live.update_many([(when, *bar, None, symbol) for bar, symbol in zip(bars, live.symbols, strict=True)])

    def between() -> None:
        if max(live.stats_age.values()) >= 31:
            live.refresh()

    return update, between


def predictor_call(predictor: Any, case: Case) -> Call:
    """For a KronosPredictor, the reference's or `compat`'s, sampling as `forecast` does."""
    frames = [random_bars(case.lookback + case.horizon, i) for i in range(case.series)]
    past = [frame[: case.lookback] for frame in frames]
    inputs = past, [frame["timestamp"] for frame in past], [frame["timestamp"][case.lookback :] for frame in frames]
    return lambda: predictor.predict_batch(*inputs, case.horizon, top_p=1, sample_count=case.samples, verbose=False)
