"""On the CPU a series' result is the same to the bit however the work is arranged."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.job import Sampling, Window
from kronos_rt.errors import KronosError
from tests.engine.counting import CountingKernels
from tests.engine.windows import uniforms, window


@pytest.fixture(scope="module")
def engines(tiny):
    return open_engine(tiny, backend="cpu", threads=1), open_engine(tiny, backend="cpu", threads=3)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 32), min_size=1, max_size=5),
    paths=st.integers(1, 14),
    horizon=st.integers(1, 32),
    budget=st.sampled_from([1, 300_000, 1_500_000, 1 << 30]),
)
def test_batch_chunks_and_threads_change_no_bit(engines, lengths, paths, horizon, budget):
    alone, batched = engines
    batched.budget = budget
    windows = [window(length, horizon, seed) for seed, length in enumerate(lengths)]
    numbers, sampling, drawn = uniforms(len(windows), paths, horizon), Sampling(0.9, top_p=0.95), []
    together = batched.forecast(windows, numbers, sampling, drawn.append)
    assert sum(drawn) == len(windows) * paths * horizon
    for i, one in enumerate(windows):
        single = alone.forecast([one], numbers[i : i + 1, -1:], sampling)
        np.testing.assert_array_equal(together.tokens[i, -1], single.tokens[0, 0])
        np.testing.assert_array_equal(together.bars[i, -1], single.bars[0, 0])
        np.testing.assert_array_equal(together.history[i], single.history[0])


def test_uneven_batch_on_the_reference_kernels(tiny, engines):
    windows, numbers = [window(length, 6, length) for length in (29, 3, 31, 32, 28)], uniforms(5, 2, 6)
    results = [e.forecast(windows, numbers, Sampling(0)) for e in (engines[0], open_engine(tiny, backend="torch"))]
    np.testing.assert_array_equal(results[0].tokens, results[1].tokens)
    np.testing.assert_allclose(results[0].bars, results[1].bars, atol=1e-4)


BUDGET = 4 << 20
# series, lookback, paths, horizon
LARGE_JOBS = {
    "many histories": (100, 16, 1, 1),
    "many series and paths": (12, 24, 32, 8),
    "many paths": (1, 16, 600, 8),
    "a sliding window": (8, 32, 32, 8),
}


@pytest.mark.parametrize("name", LARGE_JOBS)
def test_a_large_job_allocates_within_the_budget(tiny, name):
    series, lookback, paths, horizon = LARGE_JOBS[name]
    whole = window(lookback, horizon)
    uneven = [whole._replace(bars=whole.bars[: lookback - i % 8]) for i in range(series)]

    def peak_bytes(budget):
        kernels = CountingKernels(1)
        engine = Engine(Forward(tiny, kernels), "cpu")
        engine.budget, weights = budget, kernels.live_bytes
        engine.forecast(uneven, np.zeros((series, paths, horizon, 2), np.float32), Sampling())
        return kernels.peak_bytes - weights

    assert BUDGET / 3 < peak_bytes(BUDGET) <= BUDGET < peak_bytes(100 * BUDGET)


@pytest.mark.parametrize(
    ("change", "horizon", "message"),
    [
        (lambda w: w, 33, "context"),
        (lambda w: Window(w.bars[:0], w.stamps), 2, "lookback"),
        (lambda w: window(33, 2), 2, "lookback is from 1 to 32"),
        (lambda w: Window(w.bars * np.nan, w.stamps), 2, "finite"),
        (lambda w: Window(w.bars[:, :5], w.stamps), 2, "finite"),
        (lambda w: Window(w.bars, w.stamps[:11]), 2, "timestamps"),
        (lambda w: Window(w.bars, w.stamps + 60), 2, "calendar"),
        (lambda w: Window(w.bars, w.stamps - 60), 2, "calendar"),
    ],
)
def test_nothing_out_of_range_reaches_the_kernels(engines, change, horizon, message):
    with pytest.raises(KronosError, match=message):
        engines[0].forecast([change(window(10, 40))], uniforms(1, 1, horizon), Sampling())
