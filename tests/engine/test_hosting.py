"""An engine works among a host program's threads, forks and settings, and disturbs none of them."""

import gc
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kronos_rt.backends import opening as backends
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.job import Sampling
from kronos_rt.errors import KronosError
from tests.engine.windows import uniforms, window

JOBS = [([window(10 + 2 * seed, 6, seed)], uniforms(1, 1 + seed % 4, 6, seed), Sampling()) for seed in range(12)]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_many_threads_at_once(tiny, backend):
    engine = open_engine(tiny, backend=backend, device="cpu", threads=2)
    expected = [engine.forecast(*job).bars for job in JOBS]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: engine.forecast(*job).bars, JOBS * 4))
    for result, wanted in zip(results, expected * 4, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=0 if backend == "cpu" else 1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_fork_taken_while_another_thread_forecasts(tiny):
    engine, stop = open_engine(tiny, backend="cpu", threads=2), threading.Event()
    expected = engine.forecast(*JOBS[0]).bars

    def keep_busy():
        while not stop.is_set():
            engine.forecast(*JOBS[1])

    def in_child():
        sys.exit(not np.array_equal(engine.forecast(*JOBS[0]).bars, expected) or threading.active_count() != 2)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        children = [multiprocessing.get_context("fork").Process(target=in_child, daemon=True) for _ in range(4)]
        for child in children:
            child.start()
        stop.set()
        busy.result()
    for child in children:
        child.join(300)
        assert child.exitcode == 0


def test_threads_end_with_the_runtime(tiny):
    before = set(threading.enumerate())
    engine = open_engine(tiny, backend="cpu", threads=3)
    engine.forecast(*JOBS[0])
    workers = set(threading.enumerate()) - before
    del engine
    gc.collect()
    for worker in workers:
        worker.join(300)
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_global_settings_are_neither_changed_nor_felt(tiny, backend):
    def settings():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002
        return torch.get_num_threads(), torch.is_grad_enabled(), np.geterr(), generators

    before = settings()
    with torch.inference_mode(), torch.autocast("cpu"):
        engine = open_engine(tiny, backend=backend, device="cpu", threads=3)
        inside = engine.forecast(*JOBS[0]).bars
    np.testing.assert_array_equal(engine.forecast(*JOBS[0]).bars, inside)
    assert settings() == before


def test_an_interrupted_forecast_leaves_the_runtime_whole(tiny):
    def interrupt(count):
        raise KeyboardInterrupt

    engine = open_engine(tiny, backend="cpu")
    expected = engine.forecast(*JOBS[0]).bars
    with pytest.raises(KeyboardInterrupt):
        engine.forecast(*JOBS[0], interrupt)
    np.testing.assert_array_equal(engine.forecast(*JOBS[0]).bars, expected)


def test_the_cpu_backend_imports_no_torch(tiny_folder):
    script = f"""
import os, sys
import kronos_rt
assert not {{"torch", "numba"}} & set(sys.modules)
from tests.oracle import synthetic_bars
variables = dict(os.environ)
kronos_rt.load({str(tiny_folder)!r}, device="cpu").forecast(synthetic_bars(40), horizon=2)
assert "numba" in sys.modules and "torch" not in sys.modules and dict(os.environ) == variables
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "option",
    [
        {"backend": "jax"},
        {"threads": 0},
        {"threads": 1.5},
        {"max_context": -1},
        {"precision": "int4"},
        {"device": "abacus"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(tiny, option):
    with pytest.raises(KronosError, match=next(iter(option))):
        open_engine(tiny, **option)


@pytest.mark.parametrize(("quota", "threads"), [("max 100000", 16), ("250000 100000", 2), ("50000 100000", 1)])
def test_the_default_threads_keep_to_a_container_quota(monkeypatch, tmp_path, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(backends, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(backends.os, "sched_getaffinity", lambda process: range(64), raising=False)
    assert backends.default_threads() == threads
