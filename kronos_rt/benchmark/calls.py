"""A case as functions to call, through the interface that users call."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kronos_rt.backends.native.library import NativeModel, NativeStream, native_bars
from kronos_rt.benchmark.case import Case
from kronos_rt.benchmark.feed import ArrivingBar, Feed, as_frame, feed_for
from kronos_rt.benchmark.feed import random_bars as random_bars
from kronos_rt.data.clock import bar_size, format_instant, offset_at
from kronos_rt.io.readers.table import timestamps
from kronos_rt.runtime import Runtime

Call = Callable[[], object]


class PreparedCall(NamedTuple):
    """A call whose arguments are ready, the number of symbols that it forecasts, and the instant of its last bar."""

    call: Call
    symbols: int
    instant: int


class Workload(NamedTuple):
    """The calls that a host makes, in their order, and for a stream its `refresh`."""

    calls: Iterator[PreparedCall]
    refresh: Call | None = None


def repeated(call: Call, feed: Feed) -> Workload:
    """Return the workload that makes one `call` on the histories of `feed` again and again."""
    last = max(int(series.instants[-1]) for series in feed.histories)
    return Workload(itertools.repeat(PreparedCall(call, len(feed.histories), last)))


def forecast_call(runtime: Runtime, case: Case, feed: Feed | None = None) -> Call:
    """Return a call of `runtime.forecast` for `case`, on the histories of `feed` or else on random bars."""
    bars = as_frame((feed or feed_for(case)).histories)
    return lambda: runtime.forecast(bars, case.horizon, samples=case.samples, lookback=case.lookback, progress=False)


def stream_workload(runtime: Runtime, case: Case, feed: Feed) -> Workload:
    """Open a stream for `case` on `runtime`, and return its updates with the bars of `feed`."""
    histories = feed.histories
    live = runtime.stream(as_frame(histories), case.horizon, samples=case.samples, lookback=case.lookback)

    def prepare(bars: list[ArrivingBar]) -> PreparedCall:
        first = bars[0]
        when = format_instant(first.instant, histories[0].zone)
        if len(histories) == 1:
            update = partial(live.update, when, *first.values, adj_close=first.adj_close, pre_close=first.pre_close)
            return PreparedCall(update, 1, first.instant)
        records = [(when, *bar.values, histories[bar.position].symbol, bar.adj_close, bar.pre_close) for bar in bars]
        return PreparedCall(partial(live.update_many, records), len(bars), first.instant)

    return Workload(map(prepare, feed.arrivals), live.refresh)


def stream_calls(runtime: Runtime, case: Case) -> tuple[Call, Call]:
    """Open a stream of the size of `case` on `runtime`, with random bars.

    Returns:
        A call that gives every series its next bar, and the stream's `refresh`.
    """
    updates, refresh = stream_workload(runtime, case, feed_for(case._replace(interface="stream")))
    assert refresh
    return lambda: next(updates).call(), refresh


def predictor_call(predictor: Any, case: Case, feed: Feed | None = None) -> Call:
    """Return a call of `case` on a KronosPredictor, the reference's or `compat`'s, that samples as `forecast` does.

    It reads the histories of `feed`, or else random bars.
    """
    histories = [series.cut(-case.lookback, None) for series in (feed or feed_for(case)).histories]
    past = [as_frame([series]) for series in histories]
    past_times = [frame["timestamp"] for frame in past]
    future_times = [
        timestamps(series.instants[-1] + _steps(series.instants, case), series.zone).to_series() for series in histories
    ]
    return lambda: predictor.predict_batch(
        past, past_times, future_times, case.horizon, top_p=1, sample_count=case.samples, verbose=False
    )


def _steps(instants: np.ndarray, case: Case) -> np.ndarray:
    """Return the nanoseconds from a last bar to each bar of the horizon. A timetable would not change the work."""
    return bar_size(instants) * np.arange(1, case.horizon + 1)


def _in_turn(calls: list[Call]) -> None:
    for call in calls:
        call()


def native_workload(model: NativeModel, case: Case, feed: Feed) -> Workload:
    """Return the calls of `case` on the library of `model`, with the bars of `feed`. It takes one symbol at a time."""
    histories, zone = feed.histories, feed.histories[0].zone
    steps, arrays = _steps(histories[0].instants, case), [native_bars(series) for series in histories]
    options = [{"symbol": series.symbol, "lookback": case.lookback, "samples": case.samples} for series in histories]
    pairs = list(zip(arrays, options, strict=True))
    if case.interface != "stream":
        forecasts: list[Call] = [partial(model.forecast, bars, bars["time"][-1] + steps, **own) for bars, own in pairs]
        return repeated(partial(_in_turn, forecasts), feed)
    streams = [NativeStream(model, bars, horizon=case.horizon, **own) for bars, own in pairs]

    def prepare(bars: list[ArrivingBar]) -> PreparedCall:
        instant = bars[0].instant
        wall = instant + offset_at(instant, zone) if zone else instant
        future = wall + steps
        updates: list[Call] = [partial(streams[bar.position].update, (wall, *bar.values), future) for bar in bars]
        return PreparedCall(partial(_in_turn, updates), len(bars), instant)

    return Workload(map(prepare, feed.arrivals), partial(_in_turn, [stream.refresh for stream in streams]))
