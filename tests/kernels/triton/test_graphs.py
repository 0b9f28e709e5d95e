"""Launches, graphs, uploads and warm-up, on stand-ins for CUDA. The kernels themselves don't run here."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

import kronos_rt
from kronos_kernels.triton import GpuInfo, TritonKernels, cuda
from kronos_kernels.triton.launch import Launch
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.graph_cache import MAX_GRAPHS, GraphCache
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.model.checkpoint import random_checkpoint
from tests.engine.windows import uniforms, window
from tests.kernels.cases import CASES, recorded
from tests.kernels.triton.fake_cuda import FakeCuda
from tests.oracle import COLUMNS, synthetic_bars

EXPENSIVE = {"capture", "launch", "allocation"}


@pytest.fixture
def fake():
    with FakeCuda(lambda launch: None).installed() as fake:
        yield fake


def step(session, paths):
    one = np.ones(1, np.int32)
    session.step(one - 1, one, 1, np.zeros((1, 1, 5), np.int32), np.zeros((1, paths, 2), np.float32), np.ones(3, "f"))


def test_a_step_of_kronos_small_is_51_launches_on_the_same_memory():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(str(func))
            return func(*args, **kwargs or {})

    def note(launch):
        launches.append([value.data_ptr() if hasattr(value, "data_ptr") else value for value in launch.arguments])

    stages = Forward(random_checkpoint("small"), TritonKernels(gpu=GpuInfo.of(90, 132)))
    session = Session(stages, Capacity(1, 256, 64, 2))
    for paths in (10, 256):
        launches, calls = [], []
        with mock.patch.object(Launch, "__call__", note):
            step(session, paths)
            with Calls():
                step(session, paths)
        assert len(launches) == 2 * 51 and launches[:51] == launches[51:]
        assert [call for call in calls if "lift_fresh" not in call] == ["aten.copy_.default"], "all but the upload"


def test_a_pass_reuses_its_temporary_memory(tiny):
    kernels, outputs = TritonKernels(), []
    empty = kernels._empty

    def noting_address(*arguments):
        array = empty(*arguments)
        outputs.append(array.data_ptr())
        return array

    with mock.patch.object(Launch, "__call__"), mock.patch.object(kernels, "_empty", noting_address):
        step(Session(Forward(tiny, kernels), Capacity(1, 4, 8, 2)), 4)
    assert len(set(outputs)) < len(outputs) / 2


def test_nothing_waits_between_upload_and_result(tiny, fake):
    engine = Engine(Forward(tiny, fake.kernels()), "triton")
    engine.warmup(series=1, lookback=20, horizon=8, paths=3)
    fake.counts.clear()
    waits = []
    engine.forecast([window(20, 8)], uniforms(1, 3, 8), Sampling(), lambda _: waits.append(fake.counts["read"]))
    assert waits == [0] * 8
    assert +fake.counts == {"upload": 3 + 8 + 1, "replay": 3 + 8 + 1, "read": 3}


@pytest.mark.parametrize("budget", [1 << 30, 400_000])
def test_after_warmup_no_smaller_call_captures_or_allocates(tiny, fake, budget):
    kernels = fake.kernels()
    kernels.budget = kernels.budget._replace(bytes=budget, rows=100)
    engine = Engine(Forward(tiny, kernels), "triton")
    engine.warmup(series=5, lookback=70, horizon=19, paths=6)
    engine.forecast([window(200, 2)], uniforms(1, 1, 2), Sampling())  # a larger call doesn't undo it
    whole = window(70, 19)

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(st.integers(1, 70), min_size=1, max_size=5), st.integers(1, 6), st.integers(1, 19))
    def check(lengths, paths, horizon):
        fake.counts.clear()
        windows = [whole._replace(bars=whole.bars[:length]) for length in lengths]
        engine.forecast(windows, uniforms(len(lengths), paths, horizon), Sampling(0.5, 3))
        engine.embed(windows)
        assert not EXPENSIVE & set(+fake.counts)

    check()


def test_a_stream_captures_nothing_once_it_is_open(tiny, fake):
    bars = synthetic_bars(60)
    live = kronos_rt.Runtime(Engine(Forward(tiny, fake.kernels()), "triton")).stream(bars[:20], horizon=2, samples=3)
    fake.counts.clear()
    for bar in bars[20:50][["timestamp", *COLUMNS]].itertuples(index=False):
        live.update(*bar)
    live.update_many(bars[50:])
    live.refresh()
    assert fake.counts["replay"] > 150 and not EXPENSIVE & set(+fake.counts)


def test_graphs_are_bounded_and_freed_at_once(fake):
    kernels = fake.kernels()
    graphs, buffer = GraphCache(kernels), kernels.zeros((1, 1, 1, 1), np.int32)
    for key in range(MAX_GRAPHS + 20):
        graphs.run(key, lambda first: kernels.take(buffer, None, first, 1, 1), np.zeros(1, np.int32))
    assert fake.graphs_alive == MAX_GRAPHS
    del graphs
    assert fake.graphs_alive == 0


def test_a_graph_collected_during_a_capture_outlives_it(fake):
    queue = fake.kernels()._queue
    cycle = [queue.capture([])]
    cycle.append(cycle)
    del cycle
    kept = queue.capture([gc.collect])
    assert kept and fake.graphs_alive == 1 and not fake.counts["graph destroyed in a capture"]


def test_a_failed_capture_leaves_the_thread_as_it_was(fake):
    queue = fake.kernels()._queue
    with pytest.raises(KeyboardInterrupt):
        queue.capture([mock.Mock(side_effect=KeyboardInterrupt)])
    assert fake.current is fake.default and queue.capture([])


def test_blas_stays_outside_the_graphs(fake):
    replay = recorded(fake.kernels(GpuInfo(0, 1, blas_rows=1)), CASES["attention-no-prefix"])
    fake.counts.clear()
    replay()
    assert +fake.counts == {"blas": 2, "launch": 2, "replay": 2}


def test_uploads_from_many_threads_arrive_whole_though_the_gpu_lags(fake):
    with mock.patch.object(cuda, "STAGING_WORDS", 64):
        kernels = fake.kernels()

        def upload(seed):
            values = np.random.default_rng(seed).random((seed * 7 % 150 + 1, 1), np.float32)
            array = kernels.zeros(values.shape, np.float32)
            changing = values.copy()
            with torch.inference_mode():
                kernels.write(array, changing)
            changing[:] = 0
            return array, values

        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(upload, range(60)))
    assert fake.counts["event wait"] > 10
    for array, values in results:
        np.testing.assert_array_equal(kernels.read(array), values)


def test_a_view_is_read_as_it_is(fake):
    kernels, values = fake.kernels(), np.arange(120, dtype=np.int32).reshape(4, 5, 3, 2)
    array = kernels.constant(values)
    for index in (np.s_[1:3, :2, :2], np.s_[3:], np.s_[:0], np.s_[:, 4:, 2:]):
        np.testing.assert_array_equal(kernels.read(array[index]), values[index], strict=True)


def test_threads_capture_and_replay_side_by_side(tiny, fake):
    engine, together = Engine(Forward(tiny, fake.kernels()), "triton"), threading.Barrier(4)

    def forecast(paths):
        together.wait()
        shape = engine.forecast([window(9, 2)], uniforms(1, paths, 2), Sampling()).bars.shape
        return shape, fake.current

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(forecast, range(1, 5))) == [((1, paths, 2, 6), fake.default) for paths in range(1, 5)]
