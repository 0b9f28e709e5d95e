"""How many launches are recorded. The fused kernels' results are tested in interpreted/test_kernels.py."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest

pytest.importorskip("triton")

from kronos_kernels.triton import GpuInfo
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.session import Capacity, Session
from kronos_rt.model.checkpoint import random_checkpoint
from tests.kernels.cases import recorded
from tests.kernels.triton.cases import STEPS
from tests.kernels.triton.compiling import Collector

H100 = GpuInfo.of(90, 132)


@pytest.fixture(scope="module")
def small():
    return Forward(random_checkpoint("small"), Collector(H100))


@pytest.mark.parametrize(("series", "paths", "launches"), [(1, 10, 45), (2, 32, 45), (1, 256, 51)])
def test_the_launches_of_a_step_of_kronos_small(small, series, paths, launches):
    session = Session(small, Capacity(series, paths, 64, 2))
    small.kernels.launches.clear()
    stamps, uniforms = np.zeros((series, 1, 5), np.int32), np.zeros((series, paths, 2), np.float32)
    queue = session.queue()
    queue.step(np.arange(series), np.ones(series, int), 1, stamps, uniforms, np.ones(3, np.float32))
    session.run(queue)
    assert len(small.kernels.launches) == launches


@pytest.mark.parametrize(("wrong_operands", "launches"), [(False, 7), (True, 13)])
def test_only_operations_that_take_each_others_results_are_fused(wrong_operands, launches):
    kernels = Collector(H100)
    recorded(kernels, partial(STEPS["step"], wrong_operands=wrong_operands))
    assert len(kernels.launches) == launches


def test_no_array_is_held_once_a_pass_is_recorded():
    kernels = Collector(H100)
    x, gain = kernels.zeros((1, 2, 1, 8), np.float32), kernels.zeros((8,), np.float32)
    held = weakref.ref(x)
    kernels.recorder()(partial(kernels.norm, x, gain))
    del x
    gc.collect()
    assert held() is None
