"""A bundle's graphs on ONNX Runtime, on the CPU or on CUDA. Caches are bound as input and as output."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from kronos_kernels.api import Budget
from kronos_rt.backends.bundle.layout import GRAPH_FILES, STAGES, Stage
from kronos_rt.backends.bundle.stages import Buffer, Call, Placed
from kronos_rt.errors import BackendError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TELEMETRY = "ORT_DISABLE_TELEMETRY"
_SESSIONS: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_sessions() -> None:
    """A forked child can run its parent's sessions, on one thread. Freeing one would wait for ever for the others."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions)


def import_onnxruntime() -> ModuleType:
    """With its telemetry off, unless the user has set the variable that decides that."""
    undecided = _TELEMETRY not in os.environ
    os.environ.setdefault(_TELEMETRY, "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise BackendError(
            "bundles need ONNX Runtime: pip install 'kronos-rt[onnx]', or 'kronos-rt[onnx-gpu]' for CUDA"
        ) from error
    if undecided:
        onnxruntime.disable_telemetry_events()  # it may have been imported before
    return onnxruntime


def open_session(file: Path, threads: int, gpu: int | None = None) -> Any:
    """On the CPU, or on the GPU of that number and nowhere else."""
    ort = import_onnxruntime()
    options, providers = ort.SessionOptions(), list[Any]([CPU])
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Each session has its own threads, which would go on spinning on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if gpu is not None:
        if CUDA not in ort.get_available_providers():
            raise BackendError(
                "this ONNX Runtime has no CUDA: pip uninstall onnxruntime, then pip install 'kronos-rt[onnx-gpu]'"
            )
        providers.insert(0, (CUDA, {"device_id": gpu, "use_tf32": 0}))  # TF32 is the default, and changes tokens
    try:
        session = ort.InferenceSession(file, options, providers=providers, enable_fallback=False)
    except Exception as error:  # its errors share no base
        raise BackendError(f"ONNX Runtime {ort.__version__} can't load {file}: {_reason(error)}") from error
    if gpu is not None and CUDA not in session.get_providers():
        raise BackendError(
            f"ONNX Runtime could not start CUDA on GPU {gpu}, and would run on the CPU. Check the driver and the "
            "CUDA and cuDNN libraries, or ask for device 'cpu'"
        )
    _SESSIONS.add(session)
    return session


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class OnnxRunner:
    def __init__(self, folder: Path, gpu: int | None, threads: int) -> None:
        self._ort = import_onnxruntime()
        self._device = ("cpu", 0) if gpu is None else ("cuda", gpu)
        self.device = "cpu" if gpu is None else f"cuda:{gpu}"
        self.budget = Budget(256 << 20, 1024) if gpu is None else Budget(1 << 30, 8192)
        if gpu is not None and CUDA in self._ort.get_available_providers():
            self._ort.preload_dlls()  # CUDA and cuDNN, where pip installed them
        self._sessions = {graph: open_session(folder / GRAPH_FILES[graph], threads, gpu) for graph in STAGES}

    def capacity(self, stage: Stage, positions: int) -> int:
        return positions

    def zeros(self, size: int) -> Buffer:
        try:
            value = self._ort.OrtValue.ortvalue_from_numpy(np.zeros(size, np.uint8), *self._device)
        except (RuntimeError, MemoryError) as error:
            raise BackendError(f"no memory for {size >> 20:,} MB of caches: {_reason(error)}") from error
        return Buffer(value.data_ptr(), value)

    def prepare(self, graph: str, inputs: list[Placed], outputs: list[Placed]) -> Call:
        session = self._sessions[graph]
        binding = session.io_binding()
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, dtype, shape, address in tensors:
                if address is not None:
                    bind(name, *self._device, dtype, shape, address)
        fed = [tensor.name for tensor in inputs if tensor.address is None]
        fetched = [tensor for tensor in outputs if tensor.address is None]

        def call(values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
            results = [np.empty(tensor.shape, tensor.dtype) for tensor in fetched]
            try:
                for name in fed:  # at every call, since on a GPU binding is what copies
                    binding.bind_cpu_input(name, values[name])
                for tensor, result in zip(fetched, results, strict=True):
                    binding.bind_output(tensor.name, "cpu", 0, tensor.dtype, tensor.shape, result.ctypes.data)
                session.run_with_iobinding(binding)
            except Exception as error:
                raise BackendError(f"ONNX Runtime failed in {GRAPH_FILES[graph]}: {_reason(error)}") from error
            return results

        return call
