"""The parts of CUDA's runtime that a TensorRT engine needs: memory, a stream and graphs."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import numpy as np

from kronos_rt.backends.bundle.runner import DeviceBuffer
from kronos_rt.backends.driver import too_old_for
from kronos_rt.errors import BackendError


def runtime() -> Any:
    """Return the module `cuda.bindings.runtime`, or raise an ImportError if cuda-bindings is not installed."""
    from cuda.bindings import runtime

    return runtime


def driver() -> Any:
    """Return the module `cuda.bindings.driver`. It raises the same error as `runtime`."""
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> Any:
    """Call a function of CUDA's runtime, and return its result if it has one. A failure raises a BackendError."""
    api = runtime()
    try:
        status, *results = getattr(api, name)(*arguments)
    except RuntimeError as error:  # The bindings raise this when they can't load CUDA's library.
        raise BackendError(f"CUDA can't be used: {error}") from error
    if status != api.cudaError_t.cudaSuccess:
        api.cudaGetLastError()  # This clears the error, which another library would otherwise take for its own.
        raise BackendError(f"CUDA's {name} failed with {status.name}")
    return results[0] if results else None


def has_gpu() -> bool:
    """Return whether cuda-bindings is installed and finds a GPU."""
    try:
        return bool(_call("cudaGetDeviceCount"))
    except (BackendError, ImportError):
        return False


class _CudaContext:
    """The primary context of the GPU of this `index`. CUDA's runtime must have found that GPU before."""

    def __init__(self, index: int) -> None:
        self._driver = driver()
        self._handle = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", index))

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise BackendError(f"CUDA's {name} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current in this thread, and then put back what was current before, which may be nothing.

        Going back with cudaSetDevice would create a context on the earlier device, which is GPU 0 by default.
        """
        self._call("cuCtxPushCurrent", self._handle)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def release(self, function: Callable[[Any], object], handle: Any) -> None:
        """Call `function` on `handle` from any thread. With no current context, it would create one on GPU 0."""
        with suppress(BackendError), self.current():
            function(handle)


class _Owned:
    """A handle in a CUDA context. The function named `release` is called on it when this object is dropped."""

    def __init__(self, context: _CudaContext, handle: Any, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, context.release, getattr(runtime(), release), handle).atexit = False


class Gpu:
    """One GPU, and a CUDA stream on it.

    Call its methods inside `with gpu.current()`. They raise a BackendError if CUDA fails.

    Args:
        index: the GPU's number.

    Attributes:
        name: the GPU's model and compute capability.
        capability: that compute capability, as two numbers.
        stream: the stream's handle.

    Raises:
        BackendError: if there is no such GPU.
        ImportError: if cuda-bindings is not installed.
    """

    def __init__(self, index: int) -> None:
        self._api = runtime()
        if not has_gpu():
            cause = too_old_for("cuda-bindings", self._api.CUDART_VERSION // 1000) or "CUDA finds none"
            raise BackendError(f"TensorRT needs an NVIDIA GPU and its driver, and {cause}")
        count = _call("cudaGetDeviceCount")
        if index >= count:
            raise BackendError(f"there is no device cuda:{index}: CUDA finds {count}")
        self._context = _CudaContext(index)
        with self.current():
            properties = _call("cudaGetDeviceProperties", index)
            stream = _call("cudaStreamCreateWithFlags", self._api.cudaStreamNonBlocking)
        name = properties.name.partition(b"\0")[0].decode(errors="replace")
        self.name = f"{name} sm{properties.major}{properties.minor}"
        self.capability = (properties.major, properties.minor)
        self.stream = int(stream)
        self._stream_owner = _Owned(self._context, stream, "cudaStreamDestroy")

    def current(self) -> AbstractContextManager[None]:
        """Make this GPU the calling thread's current device inside the block. No other GPU is touched."""
        return self._context.current()

    def zeros(self, size: int) -> DeviceBuffer:
        """Return `size` bytes on the GPU, and enqueue setting them to zero."""
        memory = _Owned(self._context, int(_call("cudaMalloc", size)), "cudaFree")
        _call("cudaMemsetAsync", memory.handle, 0, size, self.stream)
        return DeviceBuffer(memory.handle, memory)

    def pinned(self, size: int) -> np.ndarray:
        """Return `size` bytes of page-locked host memory, which a CUDA graph can copy to and from."""
        memory = _Owned(self._context, int(_call("cudaMallocHost", size)), "cudaFreeHost")
        block: Any = (ctypes.c_uint8 * size).from_address(memory.handle)
        block.owner = memory  # The array holds the block, so the memory lasts as long as the array.
        return np.frombuffer(block, np.uint8)

    def copy(self, target: int, source: int, size: int) -> None:
        """Enqueue a copy of `size` bytes from address `source` to address `target`, on the host or the GPU."""
        _call("cudaMemcpyAsync", target, source, size, self._api.cudaMemcpyKind.cudaMemcpyDefault, self.stream)

    def wait(self) -> None:
        """Block until the stream has done all of its work."""
        _call("cudaStreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Return a function that launches the work of `enqueue` as one CUDA graph. Capturing runs nothing."""
        # The capture is thread-local, so that the program's other threads may go on using CUDA.
        _call("cudaStreamBeginCapture", self.stream, self._api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        try:
            enqueue()
        finally:
            graph = _Owned(self._context, _call("cudaStreamEndCapture", self.stream), "cudaGraphDestroy")
        executable = _Owned(self._context, _call("cudaGraphInstantiate", graph.handle, 0), "cudaGraphExecDestroy")
        return lambda: _call("cudaGraphLaunch", executable.handle, self.stream)
