"""A stored folder of shards is still read."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kronos_rt
from kronos_rt.errors import OptionError

TESTS = Path(__file__).parents[1]


def walk(folder):
    close = 100.0 + np.arange(30) % 7  # exact on every machine, since the folder holds a hash of the bars
    prices = {"open": close - 1, "high": close + 2, "low": close - 2, "close": close}
    bars = pd.DataFrame({"timestamp": pd.date_range("2024-01-01", periods=30, freq="h"), **prices})
    rt = kronos_rt.load(TESTS / "stream" / "fixtures" / "model", backend="cpu")
    return rt.walk_forward(bars, horizon=2, lookback=16, samples=2, windows=3, resume=folder)


def test_version_1_reads_as_one_table_and_is_not_mixed_with_this_release_s_numbers(tmp_path):
    folder, fresh = shutil.copytree(TESTS / "research" / "fixtures" / "shards-1", tmp_path / "run"), walk(None)
    outcomes = ["cutoff", "timestamp", "actual_open", "actual_close"]
    pd.testing.assert_frame_equal(pd.read_parquet(folder)[outcomes], fresh[outcomes])
    with pytest.raises(OptionError, match="release"):
        walk(folder)
