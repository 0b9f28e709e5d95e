"""Backend "torch" as CUDA graphs, on a real GPU."""

import gc

import torch

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.compare import compare
from kronos_rt.engine.job import Sampling
from kronos_rt.model.checkpoint import random_checkpoint
from tests.engine.windows import uniforms, window
from tests.gpu.device import needs_gpu

pytestmark = needs_gpu


def test_graphs_equal_the_cpu_and_outlive_those_of_another_engine():
    """PyTorch may free the cuBLAS workspace of all graphs when one of them is destroyed."""
    checkpoint, job = random_checkpoint("mini"), ([window(200, 4)], uniforms(1, 5, 4), Sampling())
    dropped, kept = (open_engine(checkpoint, backend="torch", device="cuda") for _ in range(2))
    dropped.forecast(*job)
    before = kept.forecast(*job).bars
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    assert (kept.forecast(*job).bars == before).all()
    assert not compare(kept, open_engine(checkpoint, backend="torch", device="cpu"), job[0][0], horizon=4).failures
