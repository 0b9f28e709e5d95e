"""forecast.onnx, from Python and from the C++ host."""

import io
import os
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kronos_export.onnx import scaling as nodes
from kronos_export.onnx.values import placeholder
from kronos_export.onnx.writer import to_model
from kronos_rt.backends.bundle.ort import open_session
from kronos_rt.data import scaling
from kronos_rt.data.stamps import calendar_fields
from kronos_rt.engine.job import Sampling, Window, draw_uniforms
from kronos_rt.runtime import Runtime
from tests.export.equality import ForecastJob, assert_same_paths
from tests.oracle import COLUMNS, synthetic_bars

EXAMPLES = Path(__file__).parents[2] / "export" / "examples" / "onnx"


@pytest.fixture(scope="module")
def session(bundle):
    return open_session(bundle / "forecast.onnx", 1)


def job(lookback, horizon, paths, series=1, sampling=(1, 0, 1)):
    """A frame of bars, and the graph's inputs for it."""
    frames = [synthetic_bars(lookback + horizon, seed, freq="5min").assign(symbol=f"S{seed}") for seed in range(series)]
    instants = frames[0]["timestamp"].to_numpy("M8[ns]").view(np.int64)
    inputs = {
        "bars": np.stack([frame[COLUMNS].to_numpy()[:lookback] for frame in frames]),
        "calendar": np.stack([calendar_fields(instants)] * series),
        "uniforms": np.stack(
            [draw_uniforms(0, f"S{i}", instants[lookback - 1], paths, horizon) for i in range(series)]
        ),
        "sampling": np.array(sampling, np.float32),
    }
    return pd.concat(frame[:lookback] for frame in frames), inputs


@pytest.mark.parametrize(("lookback", "horizon", "series"), [(16, 1, 1), (16, 16, 2), (25, 2, 5)])
@pytest.mark.parametrize("sampling", [(1, 0, 1), (0, 0, 1), (0.6, 0, 0.9), (1.2, 9, 0.1)], ids=str)
def test_equals_the_runtimes_forecast(session, cpu_engine, lookback, horizon, series, sampling):
    bars, inputs = job(lookback, horizon, 10, series, sampling)
    options = dict(zip(("temperature", "top_k", "top_p"), sampling, strict=True))
    expected = Runtime(cpu_engine).forecast(bars, horizon, samples=10, clean=False, **options).paths
    paths, clipped = session.run(None, inputs)
    scale = inputs["bars"].std(1)[:, None, None]
    normalised = [scaling.normalise(one, scaling.statistics(one)) for one in inputs["bars"]]
    windows = list(map(Window, normalised, inputs["calendar"]))
    same_job = ForecastJob(windows, inputs["uniforms"], Sampling(**options))
    assert_same_paths(paths / scale, expected / scale, cpu_engine, same_job)
    assert clipped.tolist() == [False] * series


def test_scaling_agrees_with_its_specification(tmp_path):
    rng = np.random.default_rng(0)
    bars = np.stack([synthetic_bars(60, seed)[COLUMNS].to_numpy() for seed in range(7)])
    bars[1] *= 1e-9  # a cheap coin
    bars[2, :, 4:] = 0  # no volume
    bars[3] = 7.1 + 1e-9 * rng.random((60, 6))  # flat but for rounding
    bars[4, -1, :4] *= 3  # a jump that is clipped
    bars[5, :, :4] -= 100  # a spread, on both sides of zero
    bars[6, :, :4] = np.geomspace(100, 1, 60)[:, None]  # a crash, which paths overshoot
    paths, rebuilt = rng.normal(0, 2, (7, 5, 4, 6)).astype(np.float32), rng.normal(0, 1, 7).astype(np.float32)
    feed = {"bars": bars, "paths": paths, "rebuilt": rebuilt[:, None, None]}
    inputs = x, y, z = [placeholder(name, value.dtype, value.shape) for name, value in feed.items()]
    stats = nodes.statistics(x)
    finished = nodes.finish_paths(y, stats, nodes.column(x.slice(1, -1), 3), z)
    results = {"normalised": nodes.normalise(x, stats), "clipped": nodes.last_close_clipped(x, stats), "out": finished}
    model = to_model("scaling", inputs, {name: (value, None) for name, value in results.items()}, None)
    (tmp_path / "scaling.onnx").write_bytes(model.SerializeToString())
    normalised, clipped, finished = open_session(tmp_path / "scaling.onnx", 1).run(None, feed)

    for i, one in enumerate(bars):
        stats = scaling.statistics(one)
        np.testing.assert_allclose(normalised[i], scaling.normalise(one, stats), rtol=0, atol=1e-6)
        assert clipped[i] == scaling.clipped(one, stats)[-1, 3] == (i == 4)
        expected = scaling.finish_paths(paths[i], stats, one[-1, 3], rebuilt[i])
        np.testing.assert_allclose(finished[i], expected, rtol=1e-11)
    assert 0 < finished[6, ..., :4].min() < 0.1 and finished[5, ..., :4].min() < 0


def changed(name, index, value):
    inputs = job(20, 3, 2)[1]
    inputs[name][index] = value
    return inputs


BAD = {
    "at most the context, 32": lambda: job(30, 3, 2)[1],
    "at least 16 bars": lambda: job(15, 3, 2)[1],
    "from 1 to 40 paths": lambda: job(20, 3, 41)[1],
    "horizon must be from 1": lambda: job(20, 0, 2)[1],
    "a row for each bar": lambda: job(20, 3, 2)[1] | {"calendar": job(20, 4, 2)[1]["calendar"]},
    "same number of series": lambda: job(20, 3, 2, 2)[1] | {"uniforms": job(20, 3, 2)[1]["uniforms"]},
    "bars must be finite": lambda: changed("bars", (0, 4, 2), np.nan),
    "month 1-12": lambda: changed("calendar", (0, 4, 4), 0),
    "weekday 0-6": lambda: changed("calendar", (0, 22, 2), 7),
    "below 1": lambda: changed("uniforms", (0, 1, 2, 1), 1),
    "temperature must be": lambda: changed("sampling", 0, -1),
    "top-k must be": lambda: changed("sampling", 1, 0.9),
    "top-p must be": lambda: changed("sampling", 2, 0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_fails_with_its_rule(session, message):
    with pytest.raises(Exception, match=f"kronos-rt: [^']*{message}"):
        session.run(None, BAD[message]())


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    prefix = os.environ.get("KRONOS_RT_ONNXRUNTIME_CPP")
    if not prefix:
        pytest.skip("KRONOS_RT_ONNXRUNTIME_CPP does not name a prefix that holds ONNX Runtime's C++ library")
    build = tmp_path_factory.mktemp("host")
    options = f"-DCMAKE_PREFIX_PATH={Path(prefix).resolve()}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    subprocess.run(["cmake", "-S", EXAMPLES, "-B", build, *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return lambda *arguments: subprocess.run([build / "forecast", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("columns", "temperature"), [(6, 1), (5, 0.7), (4, 0)])
def test_the_cpp_host_prints_pythons_forecast(host, bundle, onnx_engine, tmp_path, columns, temperature):
    bars = synthetic_bars(70, freq="15min", start="2024-02-29 06:00")[["timestamp", *COLUMNS[:columns]]]
    bars.to_csv(tmp_path / "bars.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    draw_uniforms(0, 0, bars["timestamp"].iloc[-1].value, 5, 7).tofile(tmp_path / "uniforms")
    future = pd.date_range(bars["timestamp"].iloc[-1], periods=8, freq="15min")[1:]
    options = {"samples": 5, "temperature": temperature, "future": future}
    expected = Runtime(onnx_engine).forecast(tmp_path / "bars.csv", **options).paths[0].mean(0)
    uniforms_file = [tmp_path / "uniforms"] if temperature else []
    run = host(bundle, tmp_path / "bars.csv", 7, 5, temperature, *uniforms_file)
    assert (run.returncode, run.stderr) == (0, "")
    printed = pd.read_csv(io.StringIO(run.stdout), parse_dates=["timestamp"])
    assert printed["timestamp"].tolist() == future.tolist()
    np.testing.assert_allclose(printed[COLUMNS], expected, rtol=1e-5)


@pytest.mark.exhaustive
def test_the_cpp_host_refuses_bad_input(host, bundle, tmp_path):
    bars, file = synthetic_bars(30), tmp_path / "bars.csv"
    cases = {"oldest first": bars[::-1], "must begin with": bars[bars.columns[::-1]], "at least 16 bars": bars[:9]}
    for message, frame in cases.items():
        frame.to_csv(file, index=False)
        run = host(bundle, file, 4)
        assert (run.returncode, run.stdout) == (2, "") and message in run.stderr
