"""On a real GPU, the Triton backend neither disturbs its host program nor is disturbed by it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.compare import compare
from kronos_rt.engine.job import Sampling
from kronos_rt.model.checkpoint import random_checkpoint
from tests.engine.windows import uniforms, window
from tests.gpu.device import needs_gpu
from tests.kernels.triton.gpus import host_setting

pytestmark = needs_gpu
JOBS = [([window(40 + 31 * seed, 6, seed)], uniforms(1, 1 + seed % 4, 6, seed), Sampling()) for seed in range(8)]


@pytest.fixture(scope="module")
def checkpoint():
    return random_checkpoint("mini")


@pytest.fixture
def engine(checkpoint):
    return open_engine(checkpoint)


def test_triton_is_the_default(engine):
    assert engine.backend == "triton"


def test_after_warmup_nothing_compiles_captures_or_allocates(engine):
    engine.warmup(series=3, lookback=300, horizon=6, paths=4)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    with (
        mock.patch("triton.runtime.jit.JITFunction._do_compile") as compiles,
        mock.patch("torch.cuda.CUDAGraph") as graphs,
    ):
        for job in JOBS:
            engine.forecast(*job)
        engine.forecast([job[0][0] for job in JOBS[:3]], uniforms(3, 2, 5), Sampling(0.5, top_k=3))
    assert not compiles.called and not graphs.called
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_the_host_waits_only_for_the_result(engine):
    """PyTorch raises on any call that waits, from the first step's end to the last's."""
    engine.warmup(series=1, lookback=300, horizon=6, paths=4)
    modes = ["error"] * 5 + ["default"]
    try:
        engine.forecast(*JOBS[3], lambda _: torch.cuda.set_sync_debug_mode(modes.pop(0)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not modes


def test_threads_on_their_own_streams_beside_other_work(engine):
    stop = threading.Event()

    def keep_busy():
        while not stop.is_set():
            (torch.ones(512, 512, device="cuda") * 2).sum().item()

    def forecast(job):
        with torch.cuda.stream(torch.cuda.Stream()):
            return engine.forecast(*job).bars

    with ThreadPoolExecutor(5) as pool:
        busy = pool.submit(keep_busy)
        try:
            results = list(pool.map(forecast, JOBS * 4))
        finally:
            stop.set()
        busy.result()
    expected = [engine.forecast(*job).bars for job in JOBS] * 4
    assert np.mean([np.allclose(*pair, atol=1e-3) for pair in zip(results, expected, strict=True)]) >= 0.8


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_global_settings_are_neither_changed_nor_felt(checkpoint, backend):
    oracle, state = open_engine(checkpoint, backend="torch", device="cpu"), torch.cuda.get_rng_state()
    with host_setting(torch.backends.cuda.matmul, "allow_tf32", True), torch.inference_mode(), torch.autocast("cuda"):
        engine = open_engine(checkpoint, backend=backend, device="cuda")
        found = compare(engine, oracle, window(1100, 3), horizon=3)
    assert found.figures.logit_error < 2e-4, "TF32 is ten times further off"
    assert torch.equal(state, torch.cuda.get_rng_state())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_full_gpu_shrinks_the_chunks(engine, caplog):
    """The cap is PyTorch's own, on this process alone."""
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (400 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        result = engine.forecast([window(500, 4)] * 80, uniforms(80, 8, 4), Sampling())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in caplog.text and np.isfinite(result.bars).all()
