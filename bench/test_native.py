"""The C library beside the Python runtime and the floor. Python's call of it adds a few microseconds."""

import time

import numpy as np
import pytest

import kronos_export
import kronos_rt
from kronos_rt.backends.native.library import NativeModel, NativeStream, native_bars
from kronos_rt.benchmark import calls
from kronos_rt.io.readers.reading import to_series


@pytest.fixture(scope="module", params=["float32", "int8"])
def export(request, small_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native") / request.param
    kronos_export.export(small_folder, folder, format="native", precision=request.param)
    return NativeModel(folder), kronos_rt.load(small_folder, backend="cpu", precision=request.param), folder


def seconds(call, *arguments, **options):
    started = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - started


def test_opening(export, capsys):
    model, _, folder = export
    handle, times = np.zeros(1, np.int64), []
    for _ in range(5):
        times.append(seconds(model.library.kronos_model_open, bytes(folder), 0, handle.ctypes.data))
        model.library.kronos_model_close(int(handle[0]))
    with capsys.disabled():
        print(f"\nopening the model: {np.median(times):.3f} s")


def test_a_forecast(export, capsys):
    model, runtime, _ = export
    frame = calls.random_bars(424)
    bars, options = native_bars(to_series(frame)[0]), {"samples": 10, "lookback": 400}
    times = [
        (
            seconds(model.forecast, bars[:400], bars["time"][400:], **options),
            seconds(runtime.forecast, frame[:400], 24, clean=False, **options),
        )
        for _ in range(30)
    ]
    native, python = 1000 * np.median(times, axis=0)
    with capsys.disabled():
        print(f"\n400/24/10: {native:.1f} ms in C, {python:.1f} ms from Python, {native / python:.2f}x")


def test_updates_with_a_refresh_between_bars(export, capsys):
    """The two interfaces take turns, 500 bars at a time, so that both meet the same machine."""
    model, runtime, _ = export
    frame, options = calls.random_bars(6001), {"horizon": 1, "samples": 10, "lookback": 400}
    bars, rows = native_bars(to_series(frame)[0]), list(frame.itertuples(index=False))
    ours, theirs = NativeStream(model, bars[:1000], **options), runtime.stream(frame[:1000], **options)
    native, python = [], []
    for first in range(1000, 6000, 500):
        for row in range(first, first + 500):
            ours.refresh()
            native.append(seconds(ours.update, bars[row], bars["time"][row + 1]))
        for row in range(first, first + 500):
            theirs.refresh()
            python.append(seconds(theirs.update, *rows[row]))
    with capsys.disabled():
        for name, times in (("C", native), ("Python", python)):
            p50, p99, p999 = 1000 * np.percentile(times, [50, 99, 99.9])
            print(f"\n400/1/10 from {name}: p50 {p50:.2f} ms, p99 {p99:.2f} ms, p99.9 {p999:.2f} ms", end="")
