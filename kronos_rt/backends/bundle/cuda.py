"""The little of CUDA's runtime that running a TensorRT engine takes: memory, a stream and graphs."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kronos_rt.backends.bundle.stages import Buffer
from kronos_rt.errors import BackendError


def runtime() -> Any:
    try:
        from cuda.bindings import runtime
    except ImportError as error:
        raise BackendError("running TensorRT needs cuda-bindings: pip install 'kronos-rt[tensorrt]'") from error
    return runtime


def _call(name: str, *arguments: Any) -> Any:
    """The function's result, if it has one and did not fail."""
    api = runtime()
    try:
        status, *results = getattr(api, name)(*arguments)
    except RuntimeError as error:  # a library that can't be loaded
        raise BackendError(f"CUDA can't be used: {error}") from error
    if status != api.cudaError_t.cudaSuccess:
        api.cudaGetLastError()  # or the next library to ask would take it for its own
        raise BackendError(f"CUDA's {name} failed with {status.name}")
    return results[0] if results else None


def has_gpu() -> bool:
    try:
        return bool(_call("cudaGetDeviceCount"))
    except BackendError:
        return False


class _Owned:
    """A handle that is released when the last user drops it."""

    def __init__(self, handle: Any, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, getattr(runtime(), release), handle).atexit = False


class Gpu:
    """One device and a stream on it. Its methods are called inside `current`."""

    def __init__(self, index: int) -> None:
        self._index, self._api = index, runtime()
        if not has_gpu():
            raise BackendError("TensorRT needs an NVIDIA GPU and its driver, and CUDA finds none")
        if index >= (count := _call("cudaGetDeviceCount")):
            raise BackendError(f"there is no device cuda:{index}: CUDA finds {count}")
        with self.current():
            properties = _call("cudaGetDeviceProperties", index)
            stream = _call("cudaStreamCreateWithFlags", self._api.cudaStreamNonBlocking)
        name = properties.name.partition(b"\0")[0].decode(errors="replace")
        self.name = f"{name} sm{properties.major}{properties.minor}"
        self._stream, self.stream = _Owned(stream, "cudaStreamDestroy"), int(stream)

    @contextmanager
    def current(self) -> Iterator[None]:
        """The device is a setting of each thread, and the host's own is put back."""
        before = _call("cudaGetDevice")
        _call("cudaSetDevice", self._index)
        try:
            yield
        finally:
            if before != self._index:
                _call("cudaSetDevice", before)

    def zeros(self, size: int) -> Buffer:
        memory = _Owned(int(_call("cudaMalloc", size)), "cudaFree")
        _call("cudaMemsetAsync", memory.handle, 0, size, self.stream)
        return Buffer(memory.handle, memory)

    def pinned(self, size: int) -> np.ndarray:
        """Bytes on the host that a graph can copy to and from."""
        memory = _Owned(int(_call("cudaMallocHost", size)), "cudaFreeHost")
        block: Any = (ctypes.c_uint8 * size).from_address(memory.handle)
        block.owner = memory
        return np.frombuffer(block, np.uint8)

    def copy(self, target: int, source: int, size: int) -> None:
        _call("cudaMemcpyAsync", target, source, size, self._api.cudaMemcpyKind.cudaMemcpyDefault, self.stream)

    def wait(self) -> None:
        _call("cudaStreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A function that enqueues the same work as one graph. Capturing runs nothing."""
        # Thread-local, so that the host's other threads may go on using CUDA.
        _call("cudaStreamBeginCapture", self.stream, self._api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        try:
            enqueue()
        finally:
            graph = _Owned(_call("cudaStreamEndCapture", self.stream), "cudaGraphDestroy")
        ready = _Owned(_call("cudaGraphInstantiate", graph.handle, 0), "cudaGraphExecDestroy")
        return lambda: _call("cudaGraphLaunch", ready.handle, self.stream)
