"""Each stored version of a bundle samples in its own order of the vocabulary."""

from pathlib import Path

import numpy as np
import pytest

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.job import Sampling, Window
from kronos_rt.runtime import Runtime
from tests.export.equality import ForecastJob, assert_same_paths
from tests.oracle import synthetic_bars

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", [1, 2])
def test_it_gives_the_stored_paths_follows_given_tokens_and_forecasts(version):
    engine = open_engine(STORED / f"format-{version}", device="cpu", threads=1)
    assert (engine.token_order.coarse == np.arange(16)).all() == (version == 1)
    stored = np.load(STORED / f"format-{version}.npz")
    window = Window(stored["bars"], stored["stamps"])
    job = ForecastJob([window], stored["uniforms"], Sampling())
    assert_same_paths(stored["forecast"], engine.forecast(*job).bars, engine, job)

    tokens = np.random.default_rng(0).integers(0, [16, 32], (5, 2, 2))
    np.testing.assert_array_equal(engine.score(window, tokens)[3].tokens[0], tokens)
    assert Runtime(engine).forecast(synthetic_bars(40), 3).to_frame().notna().all(axis=None)
