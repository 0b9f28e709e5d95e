"""Whole forecasts on a real GPU, against backend "torch" on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

import kronos_rt
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.compare import compare
from kronos_rt.engine.job import Sampling
from kronos_rt.model.checkpoint import random_checkpoint
from tests.engine.windows import uniforms, window
from tests.gpu.device import DEVICE, REHEARSAL, TOY, needs_triton
from tests.oracle import COLUMNS, synthetic_bars

pytestmark = needs_triton

# size, context, lookback, horizon, precision
CASES = [
    ("small", 512, 400, 24, "float32"),
    ("small", 128, 125, 20, "float32"),
    ("small", 512, 400, 8, "float16"),
    ("mini", 2048, 2040, 4, "float32"),
    ("base", 512, 200, 4, "float32"),
]


@pytest.mark.parametrize(
    ("size", "context", "lookback", "horizon", "precision"), [(TOY, 24, 9, 2, "float32")] if REHEARSAL else CASES
)
def test_logits_and_bars(size, context, lookback, horizon, precision):
    checkpoint = replace(random_checkpoint(size), context=context)
    engine = open_engine(checkpoint, backend="triton", device=DEVICE, precision=precision)
    oracle, history = open_engine(checkpoint, backend="torch", device="cpu"), window(lookback, horizon)
    assert (
        compare(engine, oracle, history, horizon=horizon, paths=2 if REHEARSAL else 10, precision=precision).failures
        == []
    )


@pytest.fixture(scope="module")
def runtimes():
    checkpoint = random_checkpoint(TOY if REHEARSAL else "small")
    return [kronos_rt.load(checkpoint, backend=b, device=d) for b, d in (("triton", DEVICE), ("torch", "cpu"))]


def assert_mostly_close(ours, theirs):
    """Rounding now and then changes which token is drawn, and that one path then differs."""
    assert np.isclose(ours, theirs, rtol=1e-3, atol=1e-3).all(axis=(-1, -2)).mean() >= 0.8


def test_an_uneven_batch(runtimes):
    lengths = [9, 3] if REHEARSAL else [400, 390, 385, 380, 371, 200, 33, 32, 31, 1, 511]
    job = [window(length, 3, length) for length in lengths], uniforms(len(lengths), 5, 3), Sampling(0.8, top_p=0.9)
    assert_mostly_close(*(rt.engine.forecast(*job).bars for rt in runtimes))


def test_a_stream(runtimes):
    known, new = (16, 1) if REHEARSAL else (100, 40)
    bars, paths = synthetic_bars(known + new), []
    for rt in runtimes:
        live = rt.stream(bars[:known], horizon=2, samples=3)
        paths.append([live.update(*bar).paths for bar in bars[known:][["timestamp", *COLUMNS]].itertuples(index=False)])
    assert_mostly_close(*paths)
