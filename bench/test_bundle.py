"""A bundle of Kronos-small's shape on ONNX Runtime's CPU provider, beside the reference and the floor."""

import subprocess
import sys

import numpy as np
import pytest

import kronos_rt
from kronos_export import export
from kronos_rt.backends.bundle.ort import open_session
from kronos_rt.backends.opening import default_threads
from kronos_rt.benchmark import calls
from kronos_rt.benchmark.case import Case

pytest.importorskip("onnx")

HEADLINE = Case(400, 24, 10)


@pytest.fixture(scope="module")
def bundle(small_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles") / "small"
    export(small_folder, folder)
    return folder


@pytest.mark.benchmark(group="bundle")
def test_forecast(benchmark, beside, bundle):
    benchmark.pedantic(calls.forecast_call(kronos_rt.load(bundle, device="cpu"), HEADLINE), rounds=15, warmup_rounds=1)
    beside(HEADLINE)


@pytest.mark.benchmark(group="bundle")
def test_single_call(benchmark, beside, bundle):
    session = open_session(bundle / "forecast.onnx", default_threads())
    bars = calls.random_bars(HEADLINE.lookback).assign(amount=lambda bars: bars["volume"] * bars["close"])
    inputs = {
        "bars": bars.iloc[:, 1:].to_numpy(np.float64)[None].copy(),
        "calendar": np.ones((1, HEADLINE.lookback + HEADLINE.horizon, 5), np.int32),
        "uniforms": np.random.default_rng(0).random((1, HEADLINE.samples, HEADLINE.horizon, 2), np.float32),
        "sampling": np.array([1, 0, 1], np.float32),
    }
    benchmark.pedantic(session.run, (None, inputs), rounds=15, warmup_rounds=1)
    beside(HEADLINE, reference=False)


@pytest.mark.benchmark(group="bundle stream")
def test_stream(benchmark, bundle):
    update, between = calls.stream_calls(kronos_rt.load(bundle, device="cpu"), Case(400, 1, 10))
    benchmark.pedantic(update, setup=between, rounds=200, warmup_rounds=2)


@pytest.mark.benchmark(group="export")
def test_export_command(benchmark, small_folder, tmp_path):
    command = [sys.executable, "-m", "kronos_rt", "export", "--model", small_folder, "--output", tmp_path / "bundle"]
    benchmark.pedantic(subprocess.check_output, (command,), rounds=1)
