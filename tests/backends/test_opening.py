"""What a user gets, and is told, when PyTorch is not installed or Numba is of the wrong version."""

import subprocess
import sys

import pytest

from kronos_rt.backends import driver, opening
from kronos_rt.backends.opening import open_engine
from kronos_rt.errors import MissingExtraError

INSTALL = 'pip install ".[torch]"'


@pytest.fixture
def no_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    opening._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"backend": "torch"}, "backend 'torch'"),
        ({"backend": "torch", "device": "cpu"}, "backend 'torch'"),
        ({"backend": "triton"}, "backend 'triton'"),
        ({"device": "cuda"}, "device 'cuda'"),
        ({"device": "cuda:1"}, "device 'cuda:1'"),
    ],
)
def test_what_needs_torch_gives_the_install_command_before_it_reads_the_model(no_torch, tmp_path, options, feature):
    with pytest.raises(MissingExtraError, match=f"{feature} needs torch") as caught:
        open_engine(tmp_path, **options)
    assert INSTALL in str(caught.value)


def test_a_driver_without_torch_gets_the_cpu_and_one_warning(tiny, no_torch, monkeypatch, caplog):
    monkeypatch.setattr(driver, "cuda_version", lambda: 13000)
    assert [open_engine(tiny, threads=1).backend for _ in range(2)] == ["cpu", "cpu"]
    (warning,) = [record for record in caplog.records if record.name == "kronos_rt"]
    assert warning.levelname == "WARNING" and "NVIDIA GPU" in warning.message and INSTALL in warning.message


@pytest.mark.parametrize(
    ("has_driver", "options"), [(False, {}), (True, {"device": "cpu"}), (True, {"backend": "cpu"})]
)
def test_no_warning_without_a_driver_or_when_the_cpu_is_asked_for(
    tiny, no_torch, monkeypatch, caplog, has_driver, options
):
    monkeypatch.setattr(driver, "cuda_version", lambda: 13000 if has_driver else None)
    assert open_engine(tiny, threads=1, **options).backend == "cpu"
    assert not [record for record in caplog.records if record.name == "kronos_rt"]


@pytest.mark.parametrize("library", ["numba", "llvmlite"])
def test_an_unsupported_compiler_is_a_backend_error(tiny_folder, library):
    script = f"""
import {library}
{library}.__version__ = "9.1.0"
from kronos_rt.backends.opening import open_engine
open_engine({str(tiny_folder)!r}, device="cpu")
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("kronos_rt.errors.BackendError") and f"{library} 9.1.0: run `pip install" in error
