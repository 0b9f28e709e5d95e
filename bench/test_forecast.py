"""Kronos-small's shape through each interface, beside the reference and the floor."""

import subprocess
import sys

import pytest

import kronos_rt
from kronos_rt import compat
from kronos_rt.benchmark import calls
from kronos_rt.benchmark.case import Case

HEADLINE = Case(400, 24, 10)


def test_forecast(benchmark, beside, small):
    benchmark.pedantic(calls.forecast_call(small, HEADLINE), rounds=30, warmup_rounds=1)
    beside(HEADLINE)


@pytest.mark.benchmark(group="two shapes")
@pytest.mark.parametrize("order", ["separately", "in turn"])
def test_two_shapes(benchmark, order):
    """Neither shape fits in the other's session. One runtime should serve both as fast as two runtimes do."""
    first = kronos_rt.load("demo", backend="cpu")
    second = first if order == "in turn" else kronos_rt.load("demo", backend="cpu")
    long_history = calls.forecast_call(first, Case(400, 2, 4))
    many_paths = calls.forecast_call(second, Case(60, 4, 16))
    benchmark.pedantic(lambda: (long_history(), many_paths()), rounds=100, warmup_rounds=2)


def test_compat(benchmark, beside, small_folder):
    modules = compat.Kronos.from_pretrained(small_folder), compat.KronosTokenizer.from_pretrained(small_folder)
    call = calls.predictor_call(compat.KronosPredictor(*modules, device="cpu"), HEADLINE)
    benchmark.pedantic(call, rounds=15, warmup_rounds=1)
    beside(HEADLINE, reference=False)


@pytest.mark.benchmark(group="precision")
@pytest.mark.parametrize("precision", ["float32", "int16", "int8"])
def test_precision(benchmark, small_folder, precision):
    runtime = kronos_rt.load(small_folder, backend="cpu", precision=precision)
    benchmark.pedantic(calls.forecast_call(runtime, HEADLINE), rounds=15, warmup_rounds=1)


@pytest.mark.benchmark(group="loading")
@pytest.mark.parametrize("precision", ["float32", "int16", "int8"])
def test_loading(benchmark, small_folder, precision):
    """A reduced precision is also rounded, and checked against float32."""
    benchmark.pedantic(kronos_rt.load, (small_folder,), {"backend": "cpu", "precision": precision}, rounds=3)


@pytest.mark.benchmark(group="whole process")
def test_command(benchmark, small_folder, tmp_path):
    calls.random_bars(1000).to_csv(tmp_path / "bars.csv", index=False)
    command = [sys.executable, "-m", "kronos_rt", "forecast", tmp_path / "bars.csv", "--model", small_folder]
    benchmark.pedantic(
        subprocess.check_output, ([*command, "--lookback=400", "--samples=10"],), rounds=7, warmup_rounds=1
    )
