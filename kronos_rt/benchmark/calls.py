"""A case as a function to call, through the interface that users call."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from kronos_rt.benchmark.case import Case
from kronos_rt.runtime import Runtime

Call = Callable[[], object]
_START, _BAR = np.datetime64("2024-01-01T00:00", "us"), np.timedelta64(5, "m")


def random_bars(rows: int, seed: int = 0) -> pd.DataFrame:
    """Return a random walk of `rows` five-minute bars from `seed`. The values don't change how long a call takes."""
    rng = np.random.default_rng(seed)
    ticks = 100 * np.exp(rng.normal(0, 1e-3, 4 * rows).cumsum()).reshape(rows, 4)
    prices = {"open": ticks[:, 0], "high": ticks.max(1), "low": ticks.min(1), "close": ticks[:, 3]}
    volume = rng.lognormal(7, 0.5, rows)
    return pd.DataFrame({"timestamp": _START + _BAR * np.arange(rows), **prices, "volume": volume})


def _histories(case: Case) -> pd.DataFrame:
    if case.series == 1:
        return random_bars(case.lookback)
    return pd.concat([random_bars(case.lookback, i).assign(symbol=f"S{i}") for i in range(case.series)])


def forecast_call(runtime: Runtime, case: Case) -> Call:
    """Return a call of `runtime.forecast` on random bars of the size of `case`."""
    bars = _histories(case)
    return lambda: runtime.forecast(bars, case.horizon, samples=case.samples, lookback=case.lookback, progress=False)


def stream_calls(runtime: Runtime, case: Case) -> tuple[Call, Call]:
    """Open a stream of the size of `case` on `runtime`.

    Returns:
        A call that gives every series its next bar, and a call for between bars. The second is `refresh`.
    """
    live = runtime.stream(_histories(case), case.horizon, samples=case.samples, lookback=case.lookback)
    # The feed plays each history backwards and forwards in turn, so that it never ends and its prices never jump.
    round_trips = []
    for i in range(case.series):
        forwards = random_bars(case.lookback, i).drop(columns="timestamp").to_numpy().tolist()
        round_trips.append(forwards[::-1] + forwards)
    feed = enumerate(itertools.cycle(zip(*round_trips, strict=True)), start=case.lookback)

    def update() -> object:
        row, bars = next(feed)
        when = _START + _BAR * row
        if case.series == 1:
            return live.update(when, *bars[0])
        return live.update_many([(when, *bar, None, symbol) for bar, symbol in zip(bars, live.symbols, strict=True)])

    return update, live.refresh


def predictor_call(predictor: Any, case: Case) -> Call:
    """Return a call of `case` on a KronosPredictor, the reference's or `compat`'s, that samples as `forecast` does."""
    frames = [random_bars(case.lookback + case.horizon, i) for i in range(case.series)]
    past = [frame[: case.lookback] for frame in frames]
    past_times = [frame["timestamp"] for frame in past]
    future_times = [frame["timestamp"][case.lookback :] for frame in frames]
    return lambda: predictor.predict_batch(
        past, past_times, future_times, case.horizon, top_p=1, sample_count=case.samples, verbose=False
    )
