"""A bundle's graphs on ONNX Runtime, on the CPU or on CUDA. Caches are bound as input and as output."""

import contextlib
import ctypes
import io
import logging
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from kronos_kernels.api import Budget
from kronos_rt.backends.bundle.layout import GRAPH_FILES, STAGES, Stage
from kronos_rt.backends.bundle.runner import Binding, Call, DeviceBuffer
from kronos_rt.backends.driver import too_old_for
from kronos_rt.errors import BackendError, needs_extra

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_LOG_ERRORS_ONLY = 3
_CUDA_MAJOR = 13  # of the builds that the extra "onnx-gpu" installs
_SESSIONS: weakref.WeakSet[Any] = weakref.WeakSet()

log = logging.getLogger("kronos_rt")


def _keep_sessions() -> None:
    """Keep a forked child from ever freeing its parent's sessions.

    The child can run them, on one thread. Freeing one would wait for ever for threads that exist only in the parent.
    """
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions)


def import_onnxruntime(*, for_gpu: bool = False) -> ModuleType:
    """Import and return ONNX Runtime, with its telemetry off unless the user has set ORT_DISABLE_TELEMETRY.

    Args:
        for_gpu: whether the error should name the extra for CUDA.

    Raises:
        MissingExtraError: if it is not installed.
    """
    is_unset = _TELEMETRY not in os.environ
    os.environ.setdefault(_TELEMETRY, "1")
    with needs_extra("onnx-gpu" if for_gpu else "onnx", "an ONNX bundle"):
        import onnxruntime
    if is_unset:
        onnxruntime.disable_telemetry_events()  # The variable has no effect if the library was imported before.
    return onnxruntime


def open_session(file: Path, threads: int, gpu_index: int | None = None) -> Any:
    """Return an `InferenceSession` of a graph.

    Args:
        file: the graph's file.
        threads: the number of threads on the CPU.
        gpu_index: the number of the GPU to run on, or None for the CPU.

    Raises:
        BackendError: if ONNX Runtime is missing, can't load the file, or can't use that GPU.
    """
    ort = import_onnxruntime(for_gpu=gpu_index is not None)
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_ERRORS_ONLY
    # Each session has its own threads, which would go on spinning on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = [CPU]
    old_driver = None
    if gpu_index is not None:
        old_driver = too_old_for("onnxruntime-gpu", _CUDA_MAJOR)
        if CUDA not in ort.get_available_providers():
            raise BackendError(
                "this ONNX Runtime has no CUDA: run `pip uninstall onnxruntime`, then "
                '`pip install ".[onnx-gpu]"` in your clone of kronos-rt'
            )
        # TF32 is on by default, and it changes tokens.
        providers.insert(0, (CUDA, {"device_id": gpu_index, "use_tf32": 0}))
    try:
        session = ort.InferenceSession(file, options, providers=providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        cause = old_driver or _reason(error)
        raise BackendError(f"ONNX Runtime {ort.__version__} can't load {file}: {cause}") from error
    if gpu_index is not None and CUDA not in session.get_providers():
        advice = old_driver or "check the driver and the CUDA and cuDNN libraries"
        raise BackendError(f"ONNX Runtime could not start CUDA on GPU {gpu_index}; {advice}. Or ask for device 'cpu'")
    _SESSIONS.add(session)
    return session


def _preload_cuda(ort: ModuleType) -> None:
    """Load CUDA and cuDNN from where pip installed them. What that prints is logged, since stdout may be a CSV."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    if printed.getvalue():
        log.info("ONNX Runtime: %s", printed.getvalue().strip())


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class OnnxRunner:
    """A `GraphRunner` on ONNX Runtime.

    Args:
        folder: the bundle.
        gpu_index: the number of the GPU to run on, or None for the CPU.
        threads: the number of threads on the CPU.

    Raises:
        BackendError: as `open_session` does.
    """

    def __init__(self, folder: Path, gpu_index: int | None, threads: int) -> None:
        self._ort = import_onnxruntime(for_gpu=gpu_index is not None)
        if gpu_index is None:
            self.device, self._ort_device = "cpu", ("cpu", 0)
            self.budget = Budget(bytes=256 << 20, rows=1024)
        else:
            self.device, self._ort_device = f"cuda:{gpu_index}", ("cuda", gpu_index)
            self.budget = Budget(bytes=1 << 30, rows=8192)
            if CUDA in self._ort.get_available_providers():
                _preload_cuda(self._ort)
        self._sessions = {graph: open_session(folder / GRAPH_FILES[graph], threads, gpu_index) for graph in STAGES}

    def capacity(self, stage: Stage, positions: int) -> int:
        """See `GraphRunner.capacity`. ONNX Runtime takes caches of any length."""
        return positions

    def zeros(self, size: int) -> DeviceBuffer:
        """See `GraphRunner.zeros`."""
        try:
            value = self._ort.OrtValue.ortvalue_from_numpy(np.zeros(size, np.uint8), *self._ort_device)
        except (RuntimeError, MemoryError) as error:
            raise BackendError(f"no memory for {size >> 20:,} MB of caches: {_reason(error)}") from error
        return DeviceBuffer(value.data_ptr(), value)

    def prepare(self, graph: str, inputs: list[Binding], outputs: list[Binding]) -> Call:
        """See `GraphRunner.prepare`."""
        session = self._sessions[graph]
        io_binding = session.io_binding()
        for bind, tensors in ((io_binding.bind_input, inputs), (io_binding.bind_output, outputs)):
            for name, dtype, shape, address in tensors:
                if address is not None:
                    bind(name, *self._ort_device, dtype, shape, address)
        host_inputs = [tensor.name for tensor in inputs if tensor.address is None]
        host_outputs = [tensor for tensor in outputs if tensor.address is None]

        def call(values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
            results = [np.empty(tensor.shape, tensor.dtype) for tensor in host_outputs]
            try:
                # Inputs are bound at every call, since binding is what copies them to a GPU.
                for name in host_inputs:
                    io_binding.bind_cpu_input(name, values[name])
                for tensor, result in zip(host_outputs, results, strict=True):
                    io_binding.bind_output(tensor.name, "cpu", 0, tensor.dtype, tensor.shape, result.ctypes.data)
                session.run_with_iobinding(io_binding)
            except Exception as error:
                raise BackendError(f"ONNX Runtime failed in {GRAPH_FILES[graph]}: {_reason(error)}") from error
            return results

        return call
