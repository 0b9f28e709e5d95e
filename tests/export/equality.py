"""What it means for a bundle to equal the engine, on any device."""

import numpy as np

from kronos_rt.engine.compare import compare
from kronos_rt.engine.job import Sampling
from kronos_rt.runtime import Runtime
from tests.engine.windows import uniforms, window
from tests.oracle import COLUMNS, synthetic_bars

SAMPLINGS = [Sampling(0), Sampling(), Sampling(0.6, top_p=0.9), Sampling(1.3, top_k=12)]


def assert_same_paths(ours, theirs, atol=1e-4):
    """Of [..., horizon, 6]. Rounding tips about one draw in 4,000, and that path goes its own way."""
    assert ours.shape == theirs.shape
    same = (np.abs(ours - theirs) <= atol).all(axis=(-1, -2))
    assert (~same).sum() <= same.size // 10, f"{(~same).sum()} of {same.size} paths differ"


def assert_equal_engines(engine, oracle, lookbacks, horizon, paths=10, samplings=SAMPLINGS):
    windows = [window(lookback, horizon, seed) for seed, lookback in enumerate(lookbacks)]
    assert not compare(engine, oracle, windows[0], horizon=horizon, paths=2).failures
    for sampling in samplings:
        job = windows, uniforms(len(windows), paths, horizon), sampling
        ours, theirs = engine.forecast(*job), oracle.forecast(*job)
        assert_same_paths(ours.bars, theirs.bars)
        assert_same_paths(ours.tokens, theirs.tokens, atol=0)
        for mine, wanted in zip(ours.history, theirs.history, strict=True):
            np.testing.assert_allclose(mine, wanted, rtol=0, atol=1e-4)


def assert_equal_streams(engine, oracle):
    """Five symbols, some of which miss each bar, so the caches in use are scattered. The window fills and moves."""
    import pandas as pd

    bars = pd.concat(synthetic_bars(40, seed).assign(symbol=f"S{seed}") for seed in range(5))
    times, rng = bars["timestamp"].unique(), np.random.default_rng(0)
    history = bars[bars["timestamp"] < times[20]]
    streams = [Runtime(each).stream(history, horizon=3, samples=10, lookback=20) for each in (engine, oracle)]
    scale = bars[COLUMNS].mean().to_numpy()
    for time in times[20:]:
        arrived = bars[bars["timestamp"] == time].iloc[rng.permutation(5)[: rng.integers(1, 6)]]
        assert_same_paths(*(live.update_many(arrived).paths / scale for live in streams))
