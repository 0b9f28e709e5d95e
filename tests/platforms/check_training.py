"""A short training run ends cleanly, and its folder forecasts."""

from pathlib import Path

import numpy as np

import kronos_rt
from tests.platforms.commands import run_command


def test_fine_tuning(bars_file, tiny_folder):
    run_command("train", bars_file, "--from", tiny_folder, "--steps", 4, "--batch-tokens", 128, "--output", "tuned")
    assert not list(Path("tuned").glob(".*")), "a lock or a temporary file was left behind"
    assert np.isfinite(kronos_rt.load("tuned", threads=1).forecast(bars_file, horizon=2).paths).all()
