"""However a queue's passes reach the device, joined or one by one, the results are the same to the bit."""

from unittest import mock

import numpy as np
import pytest

from kronos_kernels.cpu import CpuKernels
from kronos_rt.engine import session
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.pass_queue import PassQueue, input_layout
from kronos_rt.engine.prefix_cache import PrefixCache
from tests.engine.test_buckets import assert_same, cut, engine_of
from tests.engine.windows import uniforms


def test_inputs_lie_where_their_layout_says():
    queue, stamps, numbers = PassQueue(), np.arange(30).reshape(3, 2, 5), np.linspace(0, 1, 6).reshape(3, 1, 2)
    queue.step([4, 0, 2], [7, 8, 9], 5, stamps, numbers, Sampling(0.5).settings())
    fields, words = input_layout(*queue.keys[0])
    found = {name: np.ndarray(shape, dtype, queue.inputs[0], 4 * at) for name, (dtype, shape, at) in fields.items()}
    integers = {"slots": [4, 0, 2], "prefix_length": [7, 8, 9], "start": 3, "last": 1, "index": 5}
    for name, values in (integers | {"stamps": stamps, "uniforms": numbers, "settings": [0.5, 0, 1]}).items():
        np.testing.assert_allclose(found[name], values)
    assert len(queue.inputs[0]) == 4 * words and all(field.offset % 4 == 0 for field in fields.values())


@pytest.mark.parametrize("lengths", [[20], [32], [31, 9]], ids=str)
def test_joined_passes_are_one_job_for_the_threads_and_change_no_bit(tiny, lengths):
    joined, plain = (engine_of(tiny, CpuKernels(1), False) for _ in range(2))
    pool = joined.stages.memory.pool
    for seed in range(6):
        job = cut(lengths), uniforms(len(lengths), 3, 2, seed), Sampling()
        with mock.patch.object(pool, "run", wraps=pool.run) as run:
            result = joined.forecast(*job)
        assert_same(result, plain.forecast(*job, lambda tokens: None))
    assert run.call_count == 1


def test_progress_is_told_between_the_steps(tiny):
    engine, seen = engine_of(tiny, CpuKernels(1), False), []
    pool = engine.stages.memory.pool
    for _ in range(6):
        with mock.patch.object(pool, "run", wraps=pool.run) as run:
            engine.forecast(cut([20]), uniforms(1, 2, 3), Sampling(), lambda _, run=run: seen.append(run.call_count))
    assert seen == [4, 5, 6] * 6


@pytest.mark.parametrize("words", [0, 100, 700])
def test_inputs_that_overflow_the_staging_buffer_change_no_bit(tiny, monkeypatch, words):
    monkeypatch.setattr(session, "_MOST_STAGING_WORDS", words)
    job = cut([30, 9, 17]), uniforms(3, 3, 9), Sampling()
    assert_same(*(engine_of(tiny, CpuKernels(1), padded).forecast(*job) for padded in (True, False)))


@pytest.mark.parametrize("passes_done", range(6))
def test_a_run_that_stops_after_any_pass_leaves_the_cache_true(tiny, passes_done):
    engine = engine_of(tiny, CpuKernels(1), False)
    cache, job, pool = PrefixCache(engine, 29, 2, 2), (uniforms(1, 2, 2), Sampling()), engine.stages.memory.pool
    first, other = cut([20, 22])
    cache.keep(["A"])
    cache.forecast({"A": first}, {}, *job)
    outcomes = [mock.DEFAULT] * passes_done + [KeyboardInterrupt]
    with mock.patch.object(pool, "run", wraps=pool.run, side_effect=outcomes), pytest.raises(KeyboardInterrupt):
        cache.forecast({"A": other}, {}, *job)
    for window in (first, other):
        assert_same(cache.forecast({"A": window}, {}, *job), engine.forecast([window], *job))
