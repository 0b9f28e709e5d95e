"""The checks before and at the load of a GPU backend, and what a user is told when one fails."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from kronos_kernels.reference.memory import rounds_products
from kronos_rt.backends import driver, gpu
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.compare import compare, random_window
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.errors import KronosError
from tests.kernels.triton.gpus import host_setting

triton = pytest.importorskip("triton")


class NoCompiler:
    @property
    def active(self):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")


@pytest.fixture
def usable_gpu(monkeypatch):
    """PyTorch and Triton report two GPUs that can run the kernels."""
    monkeypatch.setattr("kronos_kernels.triton.INTERPRETED", False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(driver, "cuda_version", lambda: 13000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=object()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5)), "7.5, under 8.0"),
        (lambda patch: patch.setattr(torch.version, "hip", "7.0"), "no such NVIDIA GPU"),
        (lambda patch: patch.setattr(torch.cuda, "device_count", lambda: 1), "no such NVIDIA GPU"),
        (lambda patch: patch.setattr(driver, "cuda_version", lambda: 12020), "CUDA 12.2.*driver 580 or later"),
        (lambda patch: patch.setattr(torch.version, "cuda", None), "built without CUDA"),
        (lambda patch: patch.setitem(sys.modules, "triton", None), "not installed"),
        (lambda patch: patch.setattr(triton, "__version__", "3.5.1+git1"), "older than 3.6"),
        (lambda patch: patch.setattr(triton.runtime, "driver", NoCompiler()), "C compiler"),
        (lambda patch: patch.setattr("kronos_kernels.triton.INTERPRETED", True), "TRITON_INTERPRET is set"),
    ],
)
def test_an_obstacle_is_named(tiny, usable_gpu, monkeypatch, change, message):
    change(monkeypatch)
    with pytest.raises(KronosError, match=f'{message}.*backend="torch"'):
        open_engine(tiny, backend="triton", device="cuda:1")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cpu"}, "NVIDIA GPU"), ({"device": "abacus"}, "device must"), ({"precision": "int8"}, "precision")],
)
def test_a_bad_option_is_named(tiny, usable_gpu, options, message):
    with pytest.raises(KronosError, match=message):
        open_engine(tiny, backend="triton", **options)


@pytest.mark.parametrize(("major", "blas_rows"), [(9, None), (12, 1024)])
def test_the_gpu_is_read_from_its_properties(major, blas_rows):
    from kronos_kernels.triton import GpuInfo, memory

    chip = SimpleNamespace(major=major, minor=0, multi_processor_count=132, total_memory=16 << 30)
    assert all(hasattr(torch._C._CudaDeviceProperties, name) for name in vars(chip)) or not torch.version.cuda
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: 1, get_device_properties=lambda device: chip),
        mock.patch.object(memory, "CudaQueue") as queue,
    ):
        found = memory.TritonMemory("cuda")
    queue.assert_called_once_with(torch.device("cuda", 1))
    assert found.gpu == GpuInfo(10 * major, 132, blas_rows) and found.budget.bytes == 4 << 30 and found.budget.buckets


def test_the_check_at_load_tries_every_family_of_tiles_and_keeps_none(tiny):
    from kronos_kernels.triton import GpuInfo, TritonKernels, tiling
    from kronos_kernels.triton.launch import Launch

    real = GpuInfo.of(89, 128)
    kernels = TritonKernels(gpu=real)
    engine = Engine(Forward(tiny, kernels), "triton")

    def score_and_pass(engine, oracle, window, *, horizon, paths, precision):
        engine.score(window, np.zeros((paths, horizon, 2), np.int32))
        return SimpleNamespace(failures=[])

    with (
        mock.patch.object(Launch, "__call__"),
        mock.patch.object(gpu, "compare", score_and_pass),
        mock.patch.object(tiling, "product_tile", wraps=tiling.product_tile) as choose,
    ):
        gpu._check_against_torch(engine, kernels, tiny, "float32")
        assert {call.args[0] for call in choose.call_args_list} == set(real.variants())
        choose.reset_mock()
        score_and_pass(engine, None, random_window(30, 3), horizon=3, paths=3, precision="float32")
        assert {call.args[0] for call in choose.call_args_list} == {real}


def test_other_tiles_hold_for_one_thread_and_one_block():
    from kronos_kernels.triton import GpuInfo, TritonKernels

    real, smaller = GpuInfo(0, 8), GpuInfo(0, 1)
    kernels = TritonKernels(gpu=real)
    with pytest.raises(KeyboardInterrupt), kernels.tiled_for(smaller), ThreadPoolExecutor(1) as pool:
        assert (kernels.gpu, pool.submit(lambda: kernels.gpu).result()) == (smaller, real)
        raise KeyboardInterrupt
    assert kernels.gpu == real
    with pytest.raises(ValueError, match="counters for 8"), kernels.tiled_for(GpuInfo(0, 9)):
        pass


@pytest.mark.parametrize(("name", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_the_hosts_tf32_setting_is_seen(name, value):
    assert not rounds_products(torch.device("cuda"))
    with host_setting(torch.backends.cuda.matmul, name, value):
        assert rounds_products(torch.device("cuda"))


def test_backend_torch_keeps_float32_accuracy_whatever_the_host_has_set(tiny):
    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in str(func) or "attention" in str(func):
                kinds.add(args[1].dtype)
            return func(*args, **kwargs or {})

    engine, kinds = open_engine(tiny, backend="torch", device="cpu"), set()
    with host_setting(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"), Products():
        found = compare(engine, open_engine(tiny, backend="cpu", threads=1), random_window(20, 2), horizon=2)
    assert kinds == {torch.float64} and not found.failures


def test_a_comparison_fails_on_nan_and_survives_a_tipped_bit(tiny):
    engine, window = open_engine(tiny, backend="cpu", threads=1, max_context=128), random_window(100, 2)

    def tipped(history, tokens):
        """As if one latent of the window as given were within rounding of zero."""
        return engine.score(
            history._replace(bars=history.bars - 9 * np.eye(100, 6, -99, "f") * (history is window)), tokens
        )

    def broken(history, tokens):
        ids, coarse, fine, rollout = engine.score(history, tokens)
        return ids, coarse, fine * np.nan, rollout

    found = compare(SimpleNamespace(score=tipped), engine, window, horizon=2)
    assert found.figures.token_agreement == 0.99 and not found.failures
    assert len(compare(SimpleNamespace(score=broken), engine, window, horizon=2).failures) == 2
