"""Everything that needs a real GPU: a CUDA stream of our own, uploads that don't block, and graph capture."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kronos_kernels.api import Replay

STAGING_WORDS = 1 << 20  # in each of two pinned buffers

_capture_lock = threading.Lock()  # PyTorch allows one capture at a time.
_retired: list[torch.cuda.CUDAGraph] = []  # These graphs are destroyed when the current capture ends.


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


class CudaQueue:
    """The CUDA stream on `device` that orders all of an engine's work.

    It is the same whichever thread asks for the work, and whatever that thread's current stream is.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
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
        with _capture_lock, _on_stream(self._index, _capture_stream(self._index)), torch.inference_mode(False):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for launch in launches:
                    launch()
            finally:
                graph.capture_end()
            _retired.clear()
        return replay
