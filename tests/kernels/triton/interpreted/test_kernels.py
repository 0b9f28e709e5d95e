"""The shared table of cases, on GPUs that between them take every tile."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from kronos_kernels.reference import ReferenceKernels
from kronos_kernels.triton import GpuInfo, TritonKernels
from tests.kernels.cases import CASES, assert_matches, attention, evaluate, linear, recorded
from tests.kernels.triton.cases import HUGE_ACTIVATIONS, STEPS

LARGE_GPU = GpuInfo(capability=0, multiprocessors=132)
SMALL_GPU = GpuInfo(capability=0, multiprocessors=1)
WITH_BLAS = SMALL_GPU._replace(blas_rows=1)
PRODUCTS = [name for name in CASES if name.startswith("linear")]
ATTENTION = [name for name in CASES if name.startswith(("attention", "fine"))]
QUICK_ATTENTION = ["attention-long-paths", "attention-no-prefix", "attention-one-bar", "fine-18"]
SPLIT = partial(attention, heads=1, size=8, lengths=[150], paths=3, counts=[1])


def check(case, gpu, half=False):
    results = evaluate(TritonKernels("cpu", half, gpu), case)
    assert_matches(results, evaluate(ReferenceKernels(), case), 1e-2 if half else 2e-5)


def some(names, quick):
    """The names as parameters. Those that are not quick run only in `make exhaustive`."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.exhaustive) for name in names]


@pytest.mark.parametrize("name", some(CASES, set(CASES) - {"fine-208", "fine-416"}))
def test_with_large_tiles_and_no_splits(name):
    check(CASES[name], SMALL_GPU)


@pytest.mark.parametrize("name", some(PRODUCTS + ATTENTION, PRODUCTS + QUICK_ATTENTION))
def test_with_small_tiles_and_splits(name):
    check(CASES[name], LARGE_GPU)


@pytest.mark.parametrize("name", [*PRODUCTS, "attention-no-prefix"])
def test_after_a_product_by_blas(name):
    check(CASES[name], WITH_BLAS)


@pytest.mark.parametrize("name", some(PRODUCTS + ATTENTION, [*PRODUCTS, "attention-no-prefix", "fine-64"]))
def test_in_float16(name):
    check(CASES[name], GpuInfo(0, 12), half=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy reports the overflow that the kernel then repairs.
@pytest.mark.parametrize("name", HUGE_ACTIVATIONS)
def test_float16_takes_activations_beyond_its_range(name):
    check(HUGE_ACTIVATIONS[name], LARGE_GPU, half=True)


@pytest.mark.parametrize(("name", "half"), [("step", True), ("step-odd-sizes", False)])
def test_a_fused_step_gives_every_result(name, half):
    check(STEPS[name], SMALL_GPU, half)


def test_the_tiles_of_a_gpu_with_tensor_memory():
    for multiprocessors in (1, 148):
        with mock.patch.object(GpuInfo, "has_tensor_memory", True):
            check(CASES["linear-many-rows-swiglu"], GpuInfo(0, multiprocessors))


@pytest.mark.parametrize(("rows", "inputs"), [(3, 832), (3, 1664), (70, 832)])
def test_more_inputs_than_a_tile_takes_at_once(rows, inputs):
    case = partial(linear, rows=(1, rows, 1), inputs=inputs, outputs=17, norm=True, gated=True, residual=True)
    check(case, LARGE_GPU)


def test_more_blocks_of_keys_than_splits():
    check(partial(attention, heads=1, size=4, lengths=[330], paths=18, counts=[1], fine=True), GpuInfo(0, 8))


def test_splits_give_the_same_bits_in_any_order_and_at_every_replay():
    kernels, builder = TritonKernels(gpu=LARGE_GPU), interpreter.interpreter_builder
    replay, set_index = recorded(kernels, SPLIT), builder.set_grid_idx
    forwards = [kernels.read(result) for result in replay()]
    with mock.patch.object(builder, "set_grid_idx", lambda x, y, z: set_index(x, builder.grid_dim[1] - 1 - y, z)):
        assert_matches([kernels.read(result) for result in replay()], forwards, tolerance=0)


def test_blas_is_passed_over_while_it_would_round():
    kernels = TritonKernels(gpu=WITH_BLAS)
    replay = recorded(kernels, CASES["linear-residual"])
    with mock.patch("torch.mm", wraps=torch.mm) as product:
        expected = [kernels.read(result) for result in replay()]
        with mock.patch("kronos_kernels.triton.memory.rounds_products", return_value=True):
            assert_matches([kernels.read(result) for result in replay()], expected)
    assert product.call_count == 1


def test_large_activations_saturate():
    def case(k, rng):
        x = k.constant(np.array([-1e4, -100, -1, 0, 1, 100, 1e4], np.float32).reshape(1, 7, 1, 1))
        weights = k.matrix(np.ones((2, 1), np.float32), gated=True)
        return lambda: [k.linear(x, weights)]

    check(case, LARGE_GPU)


def test_the_bounds_check_can_fail():
    def case(k, rng):
        buffer, first = k.zeros((1, 1, 4, 2), np.int32), k.constant(np.array([3], np.int32))
        return lambda: [k.take(buffer, None, first, 1, 2)]

    with pytest.raises(Exception, match="out of bounds"):
        evaluate(TritonKernels(), case)
