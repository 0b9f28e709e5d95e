"""Make a workload's calls as a host would, and record when each was due, began and ended."""

import time
from typing import Any, NamedTuple

import numpy as np

from kronos_rt.benchmark.calls import Workload

PERCENTILES = {"p99": 99, "p99.9": 99.9}
# A percentile of the tail is given once ten calls lie beyond it. With fewer, it is little more than the maximum.
FEWEST_CALLS = {"p99": 1_000, "p99.9": 10_000}
Samples = dict[str, list[Any]]


class Pace(NamedTuple):
    """How a host makes its calls, and for how long.

    Attributes:
        seconds: the least time to go on for.
        runs: the least number of calls.
        rate: the bars that arrive in a second. With None, each is due as soon as the host is free.
        refresh: whether a stream is refreshed after each update.
    """

    seconds: float = 5
    runs: int = 3
    rate: float | None = None
    refresh: bool = False


def replay(workload: Workload, pace: Pace) -> Samples:
    """Make the calls of `workload` at this `pace`, with no break, until there are enough or the bars end.

    Returns:
        A list for each of these, with an item for each call: `instant` and `symbols` as in `PreparedCall`; when it was
        `due`, in seconds from the first; its `wait` from then until it began; its `latency` from then until its
        result; and the seconds of the `refresh` after it.
    """
    # Lists of plain numbers give the garbage collector no work, which would otherwise show in the tail.
    samples: Samples = {name: [] for name in ("instant", "symbols", "due", "wait", "latency", "refresh")}
    origin = time.perf_counter()
    for count, (call, symbols, instant) in enumerate(workload.calls):
        now = time.perf_counter()
        due = origin + count / pace.rate if pace.rate else now
        # The bars that a late stall has held up are still served. A host that can't keep up gets twice the time.
        if count >= pace.runs and (due - origin >= pace.seconds or now - origin >= 2 * pace.seconds):
            break
        while now < due:
            time.sleep(due - now)
            now = time.perf_counter()
        call()
        ended = refreshed = time.perf_counter()
        if pace.refresh and workload.refresh:
            workload.refresh()
            refreshed = time.perf_counter()
        row = instant, symbols, due - origin, now - due, ended - due, refreshed - ended
        for column, value in zip(samples.values(), row, strict=True):
            column.append(value)
    return samples


def summarise(samples: Samples, pace: Pace) -> dict[str, Any]:
    """Return the figures of a result, from the `samples` of a replay at this `pace`. Times are in seconds."""
    latency, refresh = np.array(samples["latency"]), np.array(samples["refresh"])
    in_call = latency - samples["wait"]
    working = float(in_call.sum() + refresh.sum())
    figures: dict[str, Any] = {"rate": pace.rate, "refresh": pace.refresh, "runs": len(latency)}
    figures |= {f"p{percent}": float(np.percentile(latency, percent)) for percent in (25, 50, 75)}
    for name, percent in PERCENTILES.items():
        figures[name] = float(np.percentile(latency, percent)) if len(latency) >= FEWEST_CALLS[name] else None
    return figures | {
        "max": float(latency.max()),
        "median_call": float(np.median(in_call)),
        "mean_refresh": float(refresh.mean()) if pace.refresh else None,
        "busy": pace.rate * working / len(latency) if pace.rate else None,
        "forecasts_a_second": sum(samples["symbols"]) / working,
    }
