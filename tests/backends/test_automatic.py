"""Which backend "auto" takes when a GPU's backends fail or are slow. Arrays lie on the CPU, with CUDA's stand-ins."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from kronos_kernels.cpu import CpuKernels
from kronos_kernels.triton.launch import Launch
from kronos_rt.backends import automatic, driver, gpu, opening
from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.errors import BackendError
from tests.kernels.triton.fake_cuda import FakeCuda


@pytest.fixture
def fake(monkeypatch):
    """A GPU whose Triton kernels compute nothing, and so fail the check at load. Backend "torch" works on it."""
    opening._warn_once.cache_clear()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(driver, "cuda_version", lambda: 13000)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(gpu, "_triton_obstacle", lambda device: None)
    monkeypatch.setattr(gpu, "_CHECK_HORIZON", 1)
    with FakeCuda(lambda launch: None).installed() as fake:

        def oracle(checkpoint, device):
            """The stand-in would delay the copies of plain PyTorch, and not its other operators."""
            return Engine(Forward(checkpoint, CpuKernels(1)), "cpu")

        monkeypatch.setattr("kronos_kernels.triton.TritonKernels", lambda device, half: fake.kernels())
        monkeypatch.setattr(gpu, "ReferenceKernels", lambda device, graphs: fake.torch_kernels())
        monkeypatch.setattr(gpu, "_oracle", oracle)
        monkeypatch.setattr(
            automatic, "forecast_seconds", lambda engine: {"torch": 0.001, "cpu": 0.002}[engine.backend]
        )
        yield fake


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "kronos_rt"]


def fail_to_compile(patch, fake):
    patch.setattr(Launch, "__call__", mock.Mock(side_effect=RuntimeError("PTX assembly aborted\nptxas ...")))


def fail_to_allocate(patch, fake):
    patch.setattr(fake, "kernels", mock.Mock(side_effect=MemoryError("CUDA out of memory")))


def fail_to_capture(patch, fake):
    patch.setattr(torch.cuda.CUDAGraph, "capture_begin", mock.Mock(side_effect=RuntimeError("no capture")))


@pytest.mark.parametrize(
    ("fault", "backend", "cause"),
    [
        (lambda patch, fake: None, "torch", "disagrees with plain PyTorch"),
        (fail_to_compile, "torch", "PTX assembly aborted"),
        (fail_to_allocate, "torch", "out of memory"),
        (fail_to_capture, "cpu", "no capture"),
    ],
)
def test_auto_falls_back_with_one_warning_and_a_named_backend_raises(
    tiny, fake, monkeypatch, caplog, fault, backend, cause
):
    fault(monkeypatch, fake)
    assert open_engine(tiny, threads=1, precision="float16").backend == backend
    (warning,) = warnings(caplog)
    assert f"backend {backend!r} in float32 instead of float16" in warning and cause in warning
    with pytest.raises(BackendError, match=f"backend 'triton' failed to start.*{cause}"):
        open_engine(tiny, backend="triton")


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"backend": "torch"}], ids=str)
def test_a_named_gpu_or_backend_never_ends_on_the_cpu(tiny, fake, monkeypatch, options):
    fail_to_capture(monkeypatch, fake)
    with pytest.raises(BackendError, match=r"backend 'torch' failed to start.*no capture"):
        open_engine(tiny, **options)


def test_torch_is_passed_over_where_it_is_slower_unless_the_gpu_is_named(tiny, fake, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "_triton_obstacle", lambda device: "its compute capability is 7.5")
    monkeypatch.setattr(automatic, "forecast_seconds", lambda engine: {"torch": 0.003, "cpu": 0.002}[engine.backend])
    assert open_engine(tiny, threads=1).backend == "cpu"
    (warning,) = warnings(caplog)
    assert "7.5" in warning and "took 3.0 ms for a forecast, and the CPU 2.0 ms" in warning
    assert open_engine(tiny, device="cuda").backend == "torch"


def test_a_gpu_that_works_gets_triton_and_no_warning(tiny, fake, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "_check_against_torch", lambda *arguments: None)
    assert open_engine(tiny).backend == "triton"
    assert open_engine(tiny, threads=1, precision="int8").backend == "cpu"
    assert not warnings(caplog)


def test_a_driver_gets_a_warning_if_it_is_old_and_none_if_it_has_no_gpu(tiny, fake, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert open_engine(tiny, threads=1).backend == "cpu" and not warnings(caplog)
    monkeypatch.setattr(driver, "cuda_version", lambda: 12020)
    assert open_engine(tiny, threads=1).backend == "cpu"
    (warning,) = warnings(caplog)
    assert "supports CUDA 12.2" in warning and "driver 580 or later" in warning


@pytest.mark.parametrize("context", [1, 32, 512])
def test_the_timed_forecast_fits_any_context_and_leaves_no_session(tiny, context):
    engine = open_engine(tiny, backend="cpu", threads=1, max_context=context)
    assert automatic.forecast_seconds(engine) > 0 and not engine.pool.capacities
