"""Launches, graphs, uploads and warm-up, on stand-ins for CUDA. The kernels themselves don't run here."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

import kronos_rt
from kronos_kernels.reference import ReferenceKernels, cuda
from kronos_kernels.triton import GpuInfo, TritonKernels
from kronos_kernels.triton.launch import Launch
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.graph_cache import MAX_GRAPHS, GraphCache
from kronos_rt.engine.job import Sampling
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.errors import BackendError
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
    queue = session.queue()
    queue.step([0], [1], 1, np.zeros((1, 1, 5), np.int32), np.zeros((1, paths, 2), np.float32), np.ones(3, "f"))
    session.run(queue)


def test_a_step_of_kronos_small_is_the_same_launches_on_the_same_memory():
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
        assert launches and launches[: len(launches) // 2] == launches[len(launches) // 2 :]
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


@pytest.mark.parametrize("lengths", [[20], [32], [30, 3, 17, 24, 9]], ids=str)
def test_a_forecast_is_one_upload_and_one_read_even_if_it_slides(tiny, fake, lengths):
    engine = Engine(Forward(tiny, fake.kernels()), "triton")
    engine.warmup(series=len(lengths), lookback=max(lengths), horizon=8, paths=3)
    fake.counts.clear()
    seen = set()

    def note(tokens):
        seen.add((fake.counts["upload"], fake.counts["read"]))

    engine.forecast([window(length, 8) for length in lengths], uniforms(len(lengths), 3, 8), Sampling(), note)
    passes = fake.counts["replay"]
    assert seen == {(1, 0)} and passes >= 3 + 8 + 1
    assert +fake.counts == {"upload": 1, "copy": passes, "replay": passes, "read": 1}


def test_a_short_forecast_that_recurs_becomes_one_graph(tiny, fake):
    engine = Engine(Forward(tiny, fake.kernels()), "triton")
    for _ in range(5):
        fake.counts.clear()
        engine.forecast([window(20, 4)], uniforms(1, 3, 4), Sampling())
    assert +fake.counts == {"upload": 1, "replay": 1, "read": 1}


@pytest.mark.parametrize(("lookback", "horizon"), [(64, 1), (400, 3)])
def test_a_streams_update_is_one_graph_one_upload_and_one_read(tiny, fake, lookback, horizon):
    bars, model = synthetic_bars(lookback + 80), replace(tiny, context=512)
    runtime = kronos_rt.Runtime(Engine(Forward(model, fake.kernels()), "triton"))
    live = runtime.stream(bars[:-40], horizon=horizon, samples=3, lookback=lookback)
    for bar in bars[-40:][["timestamp", *COLUMNS]].itertuples(index=False):
        for call in (partial(live.update, *bar), live.forecast):
            fake.counts.clear()
            call()
            assert +fake.counts == {"upload": 1, "replay": 1, "read": 1}


@pytest.mark.parametrize("budget", [1 << 30, 400_000])
def test_after_warmup_no_smaller_call_captures_or_allocates(tiny, fake, budget):
    kernels = fake.kernels()
    kernels.budget = kernels.budget._replace(bytes=budget, rows=50)
    engine = Engine(Forward(tiny, kernels), "triton")
    engine.warmup(series=5, lookback=30, horizon=19, paths=6)
    engine.forecast([window(32, 2)], uniforms(1, 1, 2), Sampling())  # a larger call doesn't undo it
    whole = window(30, 19)

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.integers(1, 6), st.integers(1, 19))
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
    assert fake.counts["replay"] > 30 and not EXPENSIVE & set(+fake.counts)


def test_graphs_are_bounded_and_freed_at_once(fake):
    kernels = fake.kernels()
    buffer = kernels.zeros((1, 1, 1, 1), np.int32)
    graphs = GraphCache(kernels, lambda key, first: lambda: kernels.take(buffer, None, first, 1, 1), 0)
    for key in range(MAX_GRAPHS + 20):
        graphs.run([key], [bytes(4)])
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


def test_the_garbage_collector_is_paused_for_a_capture_alone(fake):
    """It could unload a Triton kernel."""
    queue, seen = fake.kernels()._queue, []
    queue.capture([lambda: seen.append(gc.isenabled())])
    assert seen == [False] and gc.isenabled()


def test_two_threads_never_compile_at_once(tiny):
    inside, most, together = [], [], threading.Barrier(3)

    def load(_):
        together.wait()
        step(Session(Forward(tiny, fake.kernels()), Capacity(1, 1, 8, 2)), 1)

    def compiling(launch):
        if not fake.current.graph:
            inside.append(launch)
            time.sleep(1e-3)
            most.append(len(inside))
            inside.pop()

    with FakeCuda(None).installed() as fake, mock.patch.object(Launch, "__call__", compiling):  # noqa: SIM117
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(load, range(3)))
    assert max(most) == 1


def test_a_failed_capture_is_our_error_with_the_first_cause(tiny, fake):
    def fail_in_a_capture(launch):
        if fake.current.graph:
            raise RuntimeError("operation not permitted\nadvice")

    def fail_to_end(graph):
        end(graph)
        raise RuntimeError("failed due to a previous error")

    engine, end = Engine(Forward(tiny, fake.kernels()), "triton"), torch.cuda.CUDAGraph.capture_end
    job = [window(9, 2)], uniforms(1, 1, 2), Sampling()
    with (
        mock.patch.object(Launch, "__call__", fail_in_a_capture),
        mock.patch.object(torch.cuda.CUDAGraph, "capture_end", fail_to_end),
        pytest.raises(BackendError, match=r"captured \(RuntimeError: operation not permitted\)$"),
    ):
        engine.forecast(*job)
    assert gc.isenabled() and engine.forecast(*job).bars.shape == (1, 1, 2, 6)


def test_backend_torch_gives_the_same_paths_from_its_graphs(tiny, fake):
    """The stand-in refuses any operator that CUDA can't capture, and replays the rest with no Python of ours."""
    graphed, eager = (Engine(Forward(tiny, kernels), "torch") for kernels in (fake.torch_kernels(), ReferenceKernels()))
    for seed, sampling in enumerate([Sampling(), Sampling(0), Sampling(0.7, top_p=0.8), Sampling(1, 5), Sampling()]):
        job = [window(31, 3, seed), window(12 + seed, 3, seed)], uniforms(2, 3, 3, seed), sampling
        fake.counts.clear()
        ours, theirs = graphed.forecast(*job), eager.forecast(*job)
        np.testing.assert_array_equal(ours.tokens, theirs.tokens)
        np.testing.assert_allclose(ours.bars, theirs.bars, atol=1e-4)
    assert (fake.counts["capture"], fake.counts["upload"], fake.counts["read"]) == (0, 1, 1)
    assert len(fake.pools) == 1
