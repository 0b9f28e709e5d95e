"""A stream's latency from bar to forecast."""

import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kronos_rt
from kronos_rt.benchmark import calls, timing
from kronos_rt.benchmark.case import Case


def tail(times):
    """The median, the 99th percentile and the worst of some times, as text."""
    median, p99, worst = 1000 * np.percentile(times, [50, 99, 100])
    return f"p50 {median:.2f} ms, p99 {p99:.2f} ms, max {worst:.2f} ms"


@pytest.mark.benchmark(group="stream")
@pytest.mark.parametrize(("horizon", "series"), [(1, 1), (24, 1), (1, 100)])
def test_update(benchmark, beside, small, capsys, horizon, series):
    case = Case(400, horizon, 10, series, "stream")
    update, between = calls.stream_calls(small, case)
    benchmark.pedantic(update, setup=between, rounds=2000)
    beside(case, reference=horizon == series == 1)
    with capsys.disabled():
        print(tail(benchmark.stats["data"]))


@pytest.mark.benchmark(group="stream")
def test_real_bars_with_a_jump_and_a_refresh_after_each(benchmark, small, capsys):
    if not (folder := os.environ.get("KRONOS_RT_TEST_DATA")):
        pytest.skip("KRONOS_RT_TEST_DATA is not set")
    bars = pd.read_parquet(Path(folder) / "corpus" / "us_stocks_5m.parquet").drop(columns="amount")
    bars = bars[bars["symbol"] == "ADBE"].reset_index(drop=True)
    jump = bars["close"].pct_change().abs()[1400:-1000].idxmax()
    live, forecasts = small.stream(bars[jump - 1400 : jump - 1000], samples=10, lookback=400), []
    feed = iter(bars[jump - 1000 : jump + 1000].to_dict("records"))
    benchmark.pedantic(lambda: forecasts.append(live.update(**next(feed))), setup=live.refresh, rounds=2000)
    with capsys.disabled():
        size, count = bars["close"].pct_change()[jump], sum(one.clipped[0] for one in forecasts)
        print(f"\na jump of {size:+.1%}, {count} bars clipped: {tail(benchmark.stats['data'])}")


@pytest.mark.benchmark(group="soak")
def test_100_000_updates_of_the_demo_model(benchmark, capsys):
    update, _ = calls.stream_calls(kronos_rt.load("demo", backend="cpu"), Case(400, 1, 10, 1, "stream"))
    times, lines = np.empty(10_000), []

    def ten_thousand():
        for i in range(len(times)):
            started = time.perf_counter()
            update()
            times[i] = time.perf_counter() - started
        lines.append(f"{tail(times)}, memory {(timing.resident_memory('VmRSS') or 0) / 1e6:.1f} MB")

    benchmark.pedantic(ten_thousand, rounds=10)
    with capsys.disabled():
        print("", *lines, sep="\n")
