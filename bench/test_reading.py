"""What happens around the engine: reading a large file, and the way from a frame to a forecast."""

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

import kronos_rt
from kronos_rt.engine.job import Sampling, draw_uniforms
from kronos_rt.io.readers.reading import read_table
from tests.oracle import synthetic_bars

pytestmark = pytest.mark.benchmark(warmup=True, warmup_iterations=2, max_time=2)


@pytest.fixture(scope="module")
def large_csv(tmp_path_factory):
    """Five million one-minute bars."""
    block = synthetic_bars(100_000, volatility=0.0005)
    block = block.round(dict.fromkeys(block.select_dtypes("number"), 4))
    bars = pd.concat([block] * 50, ignore_index=True)
    bars["timestamp"] = pd.date_range("2015-01-01", periods=len(bars), freq="min", unit="s")
    path = tmp_path_factory.mktemp("reading") / "bars.csv"
    pyarrow.csv.write_csv(pa.Table.from_pandas(bars, preserve_index=False), path)
    return path


@pytest.mark.benchmark(group="read 5 million rows of CSV")
@pytest.mark.parametrize("read", [pyarrow.csv.read_csv, kronos_rt.read_bars], ids=["pyarrow", "read_bars"])
def test_large_csv(benchmark, large_csv, read):
    assert benchmark.pedantic(lambda: len(read(large_csv)), rounds=4, warmup_rounds=1) == 5_000_000


FRAMES = {
    "standard names": lambda bars: bars,
    "other names": lambda bars: bars.rename(columns=str.title),
    "text": lambda bars: bars.astype(str),
}


@pytest.mark.benchmark(group="read a frame of 500 rows")
@pytest.mark.parametrize("form", FRAMES)
def test_small_frame(benchmark, form):
    assert len(benchmark(read_table, FRAMES[form](synthetic_bars(500))).instants) == 500


@pytest.fixture(scope="module")
def rt():
    return kronos_rt.load("demo")


@pytest.mark.benchmark(group="demo model, one series, 90/10/10")
@pytest.mark.parametrize("rows", [100, 10_000, 1_000_000])
def test_frame_to_forecast(benchmark, rt, rows):
    bars = synthetic_bars(rows, freq="5min", volatility=0.001)
    assert benchmark(rt.forecast, bars, 10, lookback=90, samples=10).paths.shape == (1, 10, 10, 6)


@pytest.mark.benchmark(group="demo model, one series, 90/10/10")
def test_engine_alone(benchmark, rt):
    (forecast_input,) = rt.forecast(synthetic_bars(100), 10, lookback=90).inputs
    rollout = benchmark(rt.engine.forecast, [forecast_input.window()], draw_uniforms(0, 0, 0, 10, 10)[None], Sampling())
    assert rollout.bars.shape == (1, 10, 10, 6)
