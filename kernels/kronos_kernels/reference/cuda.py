"""Everything that needs a real GPU: a CUDA stream of our own, uploads that don't block, and graph capture."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kronos_kernels.api import Replay

STAGING_WORDS = 1 << 20  # in each of two pinned buffers

_capture_lock = threading.Lock()  # PyTorch allows one capture at a time.
_retired: list[torch.cuda.CUDAGraph] = []  # These graphs are destroyed when the current capture ends.
_pooled_queues: dict[torch.device, "CudaQueue"] = {}


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    """The stream on which graphs are captured on a device.

    PyTorch hands out the same 32 streams of each priority in turn. This one has another priority than the queues'
    streams, so it is never one of them, and their work can't end up in a capture.
    """
    return torch.cuda.Stream(index, priority=-1)


@contextlib.contextmanager
def _on_stream(index: int, stream: torch.cuda.Stream) -> Iterator[None]:
    """Like torch.cuda.stream, but it never touches another GPU, and it skips that function's slow device look-up."""
    with torch.cuda.device(index):
        before = torch.cuda.current_stream(index)
        torch.cuda.set_stream(stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(before)


def _retire(graph: torch.cuda.CUDAGraph) -> None:
    """Keep a graph that is garbage-collected during a capture, because destroying it would break that capture."""
    if _capture_lock.locked():
        _retired.append(graph)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pause the collector. It may destroy a Triton kernel of the host program, and unloading one breaks a capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaQueue:
    """The CUDA stream on `device` that orders all of an engine's work.

    It is the same whichever thread asks for the work, and whatever that thread's current stream is.

    Args:
        device: a CUDA device with its index.
        pooled: whether its graphs allocate memory. They then share one pool, which lasts as long as the queue.
    """

    def __init__(self, device: torch.device, pooled: bool = False) -> None:
        self._index, self._pooled = device.index, pooled
        self._pool_owner: torch.cuda.CUDAGraph | None = None  # A pool lasts only while one of its graphs does.
        self._stream = torch.cuda.Stream(device.index)
        # Uploads fill one pinned buffer while the GPU may still be reading the other.
        with self.entered(), torch.inference_mode(False):
            self._staging = torch.empty((2, STAGING_WORDS), dtype=torch.int32, device="cpu", pin_memory=True)
        self._staging_words = self._staging.numpy()
        self._drained = [torch.cuda.Event(), torch.cuda.Event()]  # Each fires once the GPU has read that buffer.
        self._current = 0
        self._used = 0
        self._upload_lock = threading.Lock()

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """A context inside which PyTorch's calls go to this device and stream."""
        return _on_stream(self._index, self._stream)

    def upload(self, target: Tensor, words: np.ndarray) -> None:
        """Copy flat int32 `words` to `target` through pinned memory. It blocks only if the GPU is a buffer behind."""
        with self._upload_lock, self.entered():
            for first in range(0, len(words), STAGING_WORDS):
                piece = words[first : first + STAGING_WORDS]
                if self._used + len(piece) > STAGING_WORDS:
                    self._drained[self._current].record(self._stream)
                    self._drained[1 - self._current].synchronize()
                    self._current = 1 - self._current
                    self._used = 0
                region = self._current, slice(self._used, self._used + len(piece))
                self._used += len(piece)
                self._staging_words[region] = piece
                target[first : first + len(piece)].copy_(self._staging[region], non_blocking=True)

    def capture(self, launches: Sequence[Callable[[], None]]) -> Replay:
        """Capture `launches` as a CUDA graph, and return a function that replays it when called inside `entered`.

        Each launch must have run before, so that its kernel is compiled and loaded. We don't use torch.cuda.graph,
        because it waits for the whole GPU and empties the host program's memory caches.
        """
        graph = torch.cuda.CUDAGraph()
        replay = functools.partial(graph.replay)  # A separate object, whose finalizer can still save the graph.
        weakref.finalize(replay, _retire, graph)
        stream = _capture_stream(self._index)
        with _capture_lock, _no_garbage_collection(), _on_stream(self._index, stream), torch.inference_mode(False):
            pool = self._pool_owner.pool() if self._pool_owner else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                for launch in launches:
                    launch()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # Ending a broken capture fails too, and would hide the cause.
                    graph.capture_end()
                raise
            graph.capture_end()
            if self._pooled:
                self._pool_owner = graph
            _retired.clear()
        return replay


@dataclass
class QueuedReplay:
    """A recorded pass: graphs and plain calls that go to a queue in order."""

    steps: Sequence[Replay]
    queue: CudaQueue
    kept_alive: object = None  # The temporary memory, of which a graph holds only addresses.

    def __call__(self) -> None:
        """Launch the steps, without waiting for them."""
        with self.queue.entered():
            for step in self.steps:
                step()


def pooled_queue(device: torch.device) -> CudaQueue:
    """Return the one queue on `device` for graphs of PyTorch's own operators, whichever engine they belong to.

    Such graphs share a cuBLAS workspace, which PyTorch allocates in the first capture and may free at any time. That
    is safe only if they run one after another, and the pool that the workspace came from is never released.
    """
    with _capture_lock:
        if device not in _pooled_queues:
            _pooled_queues[device] = CudaQueue(device, pooled=True)
        return _pooled_queues[device]
