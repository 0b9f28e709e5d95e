"""Walk-forward runs of 300 stocks with Kronos-small's shape, at the paper's backtest settings: 90 / 10 / 10.

The stocks are the corpus's CSI 300 where KRONOS_RT_TEST_DATA is set, and synthetic otherwise. Each ratio is of two
timings from one run, and is printed and kept in the benchmark's `extra_info`.
"""

import os
import time
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest

import kronos_rt
from kronos_rt.benchmark.case import Case
from kronos_rt.benchmark.floor import floor
from kronos_rt.benchmark.suite import time_reference
from kronos_rt.benchmark.timing import ceilings_of
from tests.oracle import synthetic_bars

LOOKBACK, HORIZON, PATHS = 90, 10, 10
OPTIONS = {"horizon": HORIZON, "lookback": LOOKBACK, "preset": "price", "progress": False}


@pytest.fixture(scope="module")
def stocks():
    if folder := os.environ.get("KRONOS_RT_TEST_DATA"):
        return kronos_rt.read_bars(Path(folder) / "corpus" / "cn_csi300_1d_2017_2020.parquet")
    return pd.concat([synthetic_bars(850, i, freq="B").assign(symbol=f"S{i}") for i in range(300)])


def seconds(work):
    """How long `work` took, and its result."""
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def report(benchmark, capsys, **figures):
    benchmark.extra_info.update(figures)
    with capsys.disabled():
        print("\n" + ", ".join(f"{name} {value:.4g}" for name, value in figures.items()))


def test_against_the_reference(benchmark, capsys, monkeypatch, small_folder, stocks):
    rt = kronos_rt.load(small_folder, backend="cpu")
    rt.warmup(series=16, lookback=LOOKBACK, horizon=HORIZON, samples=PATHS)
    engine_seconds, forecast = [], rt.engine.forecast

    def timed(*arguments):
        took, rollout = seconds(lambda: forecast(*arguments))
        engine_seconds.append(took)
        return rollout

    monkeypatch.setattr(rt.engine, "forecast", timed)
    took, rows = benchmark.pedantic(seconds, [lambda: rt.walk_forward(stocks, windows=1, **OPTIONS)], rounds=1)
    case = Case(LOOKBACK, HORIZON, PATHS, len(rows) // HORIZON)
    floor_seconds = sum(floor(rt.engine.model, case, *ceilings_of(rt.engine, case, None)()).values())
    ours = case.series / took
    theirs = max(n / time_reference(case._replace(series=n), str(small_folder), rt.context, "cpu") for n in (1, 3))
    figures = {
        "forecasts_a_second": ours,
        "reference": theirs,
        "ratio": ours / theirs,
        "over_floor": took / floor_seconds,
    }
    report(benchmark, capsys, forecasts=case.series, **figures, share_in_engine=sum(engine_seconds) / took)


def test_live_against_plain(benchmark, capsys, small):
    """One symbol of five-minute bars at 400 / 1 / 10, with a cutoff at every bar. Live should be 10 times as fast."""
    bars = synthetic_bars(3000, freq="5min", volatility=0.001)
    options = {"horizon": 1, "lookback": 400, "samples": 10, "step": 1, "progress": False}

    def rate(windows, live):
        took, _ = seconds(lambda: small.walk_forward(bars, windows=windows, live=live, **options))
        return windows / took

    for live in (False, True):
        rate(2, live)
    # Every plain forecast costs the same, so fewer of them are timed.
    plain = rate(64, live=False)
    live = benchmark.pedantic(rate, [512, True], rounds=1)
    report(benchmark, capsys, plain_forecasts_a_second=plain, live_forecasts_a_second=live, ratio=live / plain)


def test_ten_times_the_cutoffs(benchmark, capsys, stocks):
    """With the demo model, which is quick enough that any cost of ours beyond the linear would show."""
    rt = kronos_rt.load("demo")

    def walk(windows):
        return rt.walk_forward(stocks, windows=windows, step=1, **OPTIONS)

    def working_bytes(windows):
        """What NumPy and Python hold at the peak, besides the numbers of the result. The engine's memory is reused."""
        tracemalloc.start()
        rows = walk(windows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - rows.select_dtypes(["number", "datetime"]).memory_usage().sum()

    walk(1)
    one, _ = seconds(lambda: walk(1))
    ten, _ = benchmark.pedantic(seconds, [lambda: walk(10)], rounds=1)
    few, many = working_bytes(1), working_bytes(10)
    report(benchmark, capsys, time_ratio=ten / one, megabytes=few / 1e6, memory_ratio=many / few)
