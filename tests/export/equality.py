"""What it means for a bundle to equal the engine, on any device.

Every path must agree. The one exception is a draw that rounding can change, which the oracle's logits must prove.
"""

from typing import NamedTuple
from unittest import mock

import numpy as np

from kronos_export.draws import possible_tokens, uncertain_steps
from kronos_rt.engine.compare import compare
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.prefix_cache import PrefixCache
from kronos_rt.runtime import Runtime
from tests.engine.windows import uniforms, window
from tests.oracle import synthetic_bars

SAMPLINGS = [Sampling(0), Sampling(), Sampling(0.6, top_p=0.9), Sampling(1.3, top_k=12)]
BAR_TOLERANCE = 1e-4  # in standard deviations of the history
LOGIT_TOLERANCE = 2e-5


class ForecastJob(NamedTuple):
    """The arguments of `Engine.forecast`."""

    windows: list
    uniforms: np.ndarray
    sampling: Sampling


def assert_same_paths(ours, theirs, oracle=None, job=None):
    """Compare bars [series, paths, horizon, 6] whose tokens are not known.

    Given the `oracle` and the `job` that `theirs` came from, a path may differ from a step at which rounding can
    change the draw. Without them, no path may differ.
    """
    assert ours.shape == theirs.shape
    assert np.isfinite(ours).all() and np.isfinite(theirs).all(), "a path is not finite"
    differs = (np.abs(ours - theirs) > BAR_TOLERANCE).any(axis=-1)
    for series, path in np.argwhere(differs.any(axis=-1)):
        step = differs[series, path].argmax()
        message = f"path {path} of series {series} differs from step {step}"
        assert oracle, message
        tokens = oracle.forecast(*job).tokens[series]
        _, coarse, fine, _ = oracle.score(job.windows[series], tokens)
        draws = job.uniforms[series], job.sampling, oracle.token_order
        assert uncertain_steps(coarse, fine, *draws, LOGIT_TOLERANCE)[path, step], message


def assert_same_rollouts(ours, theirs, oracle, job):
    """Compare two rollouts of a job. Where our tokens differ, the oracle follows them, so no step goes unchecked."""
    expected = theirs.bars.copy()
    for series in np.flatnonzero((ours.tokens != theirs.tokens).any(axis=(1, 2, 3))):
        tokens = ours.tokens[series]
        _, coarse, fine, followed = oracle.score(job.windows[series], tokens)
        for head, logits in enumerate((coarse, fine)):
            draws = job.uniforms[series, ..., head], job.sampling, oracle.token_order[head]
            possible = possible_tokens(logits, *draws, LOGIT_TOLERANCE)
            is_possible = np.take_along_axis(possible, tokens[..., head, None], axis=-1)
            assert is_possible.all(), f"series {series} has a token that rounding can't explain"
        expected[series] = followed.bars[0]
    assert_same_paths(ours.bars, expected)
    for mine, wanted in zip(ours.history, theirs.history, strict=True):
        np.testing.assert_allclose(mine, wanted, rtol=0, atol=BAR_TOLERANCE, equal_nan=False)


def assert_equal_engines(engine, oracle, lookbacks, horizon, paths=10, samplings=SAMPLINGS):
    windows = [window(lookback, horizon, seed) for seed, lookback in enumerate(lookbacks)]
    assert not compare(engine, oracle, windows[0], horizon=horizon, paths=2).failures
    for sampling in samplings:
        job = ForecastJob(windows, uniforms(len(windows), paths, horizon), sampling)
        assert_same_rollouts(engine.forecast(*job), oracle.forecast(*job), oracle, job)


def assert_equal_streams(engine, oracle):
    """Five symbols, some of which miss each bar, so the caches in use are scattered. The window fills and moves."""
    import pandas as pd

    bars = pd.concat(synthetic_bars(40, seed).assign(symbol=f"S{seed}") for seed in range(5))
    times, rng = bars["timestamp"].unique(), np.random.default_rng(0)
    history = bars[bars["timestamp"] < times[20]]
    streams = [Runtime(each).stream(history, horizon=3, samples=10, lookback=20) for each in (engine, oracle)]
    for time in times[20:]:
        arrived = bars[bars["timestamp"] == time].iloc[rng.permutation(5)[: rng.integers(1, 6)]]
        (ours, _), (theirs, job) = (rollout_of_update(live, arrived) for live in streams)
        assert_same_rollouts(ours, theirs, oracle, job)


def rollout_of_update(live, bars):
    """Update a stream, and return the rollout and the job behind its forecast."""
    calls, forecast = [], PrefixCache.forecast

    def recorded(cache, windows, next_windows, *job):
        rollout = forecast(cache, windows, next_windows, *job)
        calls.append((rollout, ForecastJob(list(windows.values()), *job)))
        return rollout

    with mock.patch.object(PrefixCache, "forecast", recorded):
        live.update_many(bars)
    (call,) = calls
    return call
