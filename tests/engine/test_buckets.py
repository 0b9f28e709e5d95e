"""Padding and a full device, on the CPU's kernels, whose results don't depend on how work is arranged."""

import gc
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kronos_kernels.cpu import CpuKernels
from kronos_kernels.reference import ReferenceKernels
from kronos_rt.engine import buckets
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.graph_cache import GraphCache
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.prefix_cache import PrefixCache
from kronos_rt.errors import BackendError
from tests.engine.windows import uniforms, window

WHOLE = [window(32, 32, seed) for seed in range(7)]


def engine_of(checkpoint, kernels, padded):
    kernels.budget = kernels.budget._replace(buckets=padded)
    return Engine(Forward(checkpoint, kernels), "test")


def cut(lengths):
    return [whole._replace(bars=whole.bars[:length]) for whole, length in zip(WHOLE, lengths, strict=False)]


def assert_same(ours, theirs):
    np.testing.assert_array_equal(ours.bars, theirs.bars)
    np.testing.assert_array_equal(ours.tokens, theirs.tokens)
    for mine, wanted in zip(ours.history, theirs.history, strict=True):
        np.testing.assert_array_equal(mine, wanted)


@pytest.fixture(scope="module")
def engines(tiny):
    padded = engine_of(tiny, CpuKernels(1), True)
    padded.warmup(series=6, lookback=30, horizon=20, paths=5)
    return padded, engine_of(tiny, CpuKernels(1), False)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 32), min_size=1, max_size=7), st.integers(1, 6), st.integers(1, 22))
def test_padding_changes_no_bit(engines, lengths, paths, horizon):
    job = cut(lengths), uniforms(len(lengths), paths, horizon), Sampling(0.9, top_p=0.95)
    assert_same(*(engine.forecast(*job) for engine in engines))


def test_padding_leaves_other_slots_alone(engines):
    padded, plain = engines
    cache, rng = PrefixCache(padded, 29, 2, 3), np.random.default_rng(0)
    cache.keep(range(7))
    lengths = rng.integers(1, 30, 7)
    for _ in range(25):
        keys = rng.permutation(7)[: rng.integers(1, 8)].tolist()
        lengths[keys] = np.clip(lengths[keys] + rng.integers(-4, 7, len(keys)), 1, 29)
        job = [cut(lengths)[key] for key in keys], uniforms(len(keys), 2, 3), Sampling()
        assert_same(cache.forecast(dict(zip(keys, job[0], strict=True)), {}, *job[1:]), plain.forecast(*job))


def test_padding_never_passes_the_end_of_a_cache(tiny):
    """PyTorch checks every index."""
    cache = PrefixCache(engine_of(tiny, ReferenceKernels(), True), 31, 2, 1)
    cache.keep([0])
    for length in (29, 31, 14, 31):
        assert np.isfinite(cache.forecast({0: cut([length])[0]}, {}, uniforms(1, 2, 1), Sampling()).bars).all()


@given(st.integers(1, 65_536), st.integers(1, 65_536))
@settings(derandomize=True, deadline=None)
def test_a_bucket_wastes_little(size, most):
    size, most = sorted((size, most))
    positions = buckets.position_buckets(most)
    assert size <= positions.round_up(size) <= min(size + positions.max_padding, max(size + 63, size * 1.25), most)
    assert size <= buckets.series_buckets(most).round_up(size) <= size * 1.5


def run_out_of_memory(*arguments, **options):
    """A Mock would keep the error in a reference cycle, and with its traceback the memory of the failed session."""
    raise torch.OutOfMemoryError("CUDA out of memory. Tried 2 GiB")


@pytest.fixture
def no_garbage_collection():
    """A failed session must be freed at once, and not whenever the collector next runs."""
    gc.disable()
    yield
    gc.enable()


class SmallDevice(ReferenceKernels):
    """Holds so many bytes of live arrays, and then fails as a GPU does."""

    limit, used = np.inf, 0

    def zeros(self, shape, dtype):
        size = 4 * int(np.prod(shape))
        if self.used + size > self.limit:
            with mock.patch("torch.zeros", run_out_of_memory):
                return super().zeros(shape, dtype)
        array, self.used = super().zeros(shape, dtype), self.used + size
        weakref.finalize(array, lambda: setattr(self, "used", self.used - size))
        return array


@pytest.mark.parametrize("warm", [False, True])
def test_a_full_device_shrinks_the_chunks(tiny, warm, caplog, no_garbage_collection):
    kernels = SmallDevice()
    engine, job = engine_of(tiny, kernels, warm), (cut([20, 9, 17, 25, 20]), uniforms(5, 12, 2), Sampling(0))
    expected = engine_of(tiny, CpuKernels(1), False).forecast(*job)
    kernels.limit = 250_000
    if warm:
        engine.warmup(series=5, lookback=25, horizon=2, paths=12)
    result = engine.forecast(*job)
    assert "out of memory with 5 series and 12 paths" in caplog.text
    np.testing.assert_array_equal(result.tokens, expected.tokens)
    np.testing.assert_allclose(result.bars, expected.bars, atol=1e-4)


def test_a_device_too_full_for_one_path_is_a_clear_error(tiny):
    kernels = SmallDevice()
    engine, job = engine_of(tiny, kernels, False), (cut([20, 9]), uniforms(2, 3, 2), Sampling())
    kernels.limit = 1000
    with pytest.raises(BackendError, match=r"CUDA out of memory.*fewer series") as caught:
        engine.forecast(*job)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    kernels.limit = np.inf
    assert engine.forecast(*job).bars.shape == (2, 3, 2, 6)


def test_memory_that_runs_out_in_mid_job_keeps_what_is_done(tiny):
    engine, job = engine_of(tiny, CpuKernels(1), False), (cut([20] * 6), uniforms(6, 2, 2), Sampling())
    expected, run, seen = engine.forecast(*job), engine._run, []
    engine.budget = 2_000_000

    def failing_once(session, windows, *rest):
        seen.append(len(windows))
        if len(seen) == 2:
            session.graphs = GraphCache(session.memory, mock.Mock(side_effect=MemoryError("full")), 0)
        return run(session, windows, *rest)

    with mock.patch.object(engine, "_run", failing_once):
        assert_same(engine.forecast(*job), expected)
    assert sum(seen) - seen[1] == 6 and seen[2] < seen[1]
