"""The commands that need no extra run from start to end."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from tests.platforms.commands import run_command

SMALL = ["--model", "demo", "--lookback", 64, "--horizon", 3, "--samples", 4]


def test_forecast(bars_file):
    run_command("forecast", bars_file, *SMALL, "--output", "forecast.csv", "--plot", "forecast.png")
    forecast = pd.read_csv("forecast.csv")
    assert list(pd.to_datetime(forecast["timestamp"])) == list(pd.date_range("2008-10-15", periods=3))
    assert forecast["close"].between(250, 500).all()  # the last close is 362.71
    assert Path("forecast.png").read_bytes().startswith(b"\x89PNG")


def test_stream_and_restore(bars_file):
    bar = {"timestamp": "2008-10-15", "open": 360, "high": 365, "low": 340, "close": 350, "volume": 7e6}
    first = run_command("stream", bars_file, *SMALL, "--snapshot", "live.stream", input=json.dumps(bar) + "\n")
    again = run_command("stream", "--model", "demo", "--restore", "live.stream", input='{"op": "forecast"}\n')
    (forecast,), (restored,) = (json.loads(process.stdout)["forecasts"] for process in (first, again))
    assert forecast["timestamp"][0].startswith("2008-10-16") and np.isfinite(forecast["close"]).all()
    assert restored == forecast


def test_evaluate(bars_file):
    printed = run_command("evaluate", bars_file, *SMALL, "--windows", 20, "--output", "report.json").stdout
    assert "CRPS" in printed and json.loads(Path("report.json").read_text(encoding="utf-8"))


def test_bench(tmp_path):
    results = tmp_path / "bench.json"
    printed = run_command("bench", "64/3/4", "--model", "demo", "--seconds", 0, "--output", results).stdout
    assert "64/3/4" in printed and json.loads(results.read_text(encoding="utf-8"))["results"][0]["p50"] > 0
